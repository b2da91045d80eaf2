#include "backend/cuda/weight_gradients.hpp"

#include <utility>

namespace millrace::cuda {

WeightGradients::WeightGradients(CudaDevice& device, core::Stream& stream,
                                 const kernels::Queue& queue, Convolutions& convolutions,
                                 std::span<std::byte> branch_workspace)
    : device_(device),
      stream_(stream),
      queue_(queue),
      convolutions_(convolutions),
      parts_(branch_workspace.first(core::waiting_room(std::ssize(branch_workspace)))),
      engine_workspace_(branch_workspace.subspan(parts_.size())) {}

std::int64_t WeightGradients::part_bytes(const core::ConvShape& shape) const {
  return core::round_up(shape.weight_elements() * size_of(queue_.dtype), core::kAlignment);
}

bool WeightGradients::can_wait(const core::ConvShape& shape) {
  return part_bytes(shape) <= std::ssize(parts_) &&
         convolutions_.only_engine(shape, core::PassKind::weight_gradient) != nullptr;
}

// A larger one fills the GPU by itself, and would only push its neighbour out of the cache.
bool WeightGradients::takes_branch(const core::ConvShape& shape) {
  const std::int64_t elements = shape.input.elements() + shape.output().elements();
  return can_wait(shape) && elements * size_of(queue_.dtype) <= queue_.cache_bytes &&
         convolutions_.only_engine(shape, core::PassKind::weight_gradient)->workspace_bytes <=
             std::ssize(engine_workspace_);
}

void WeightGradients::prepare(const core::ConvShape& shape) {
  if (!handle_ && takes_branch(shape)) {
    branch_ = device_.create_stream(core::StreamRole::compute);
    fork_ = device_.create_event(core::EventKind::ordering);
    join_ = device_.create_event(core::EventKind::ordering);
    handle_ = open_cudnn(device_, *branch_);
  }
}

void WeightGradients::run(const core::Convolution& args) {
  const auto addition = [&](const void* part) {
    return kernels::Addition{args.shape.weight_elements(), part, static_cast<float*>(args.result)};
  };
  join();
  if (!overlapping_ || args.folding.height > 0 || !can_wait(args.shape)) {
    convolutions_.run(args, {}, [&](const void* part) {
      device_.context().call("conv_weight_gradient", [&] {
        const kernels::Addition one = addition(part);
        return args.folding.height > 0 ? kernels::accumulate(queue_, one, args.folding)
                                       : kernels::accumulate(queue_, {&one, 1});
      });
    });
    return;
  }
  if (used_bytes_ + part_bytes(args.shape) > std::ssize(parts_) ||
      waiting_.size() == core::kMostWaitingGradients) {
    add_waiting();
  }
  Convolutions::Detour detour{.part = parts_.data() + used_bytes_};
  used_bytes_ += part_bytes(args.shape);
  if (handle_ && takes_branch(args.shape)) {
    stream_.record(*fork_);
    branch_->wait(*fork_);
    forked_ = true;
    detour.handle = handle_.get();
    detour.workspace = engine_workspace_.data();
  }
  convolutions_.run(args, detour, [&](const void* part) { waiting_.push_back(addition(part)); });
}

void WeightGradients::overlap(const std::function<void()>& enqueue) {
  overlapping_ = true;
  try {
    enqueue();
    join();
    add_waiting();
  } catch (...) {
    // A capture that fails is repeated without a graph, and must leave nothing behind.
    overlapping_ = false;
    forked_ = false;
    waiting_.clear();
    used_bytes_ = 0;
    throw;
  }
  overlapping_ = false;
}

void WeightGradients::join() {
  if (std::exchange(forked_, false)) {
    branch_->record(*join_);
    stream_.wait(*join_);
  }
}

void WeightGradients::add_waiting() {
  if (!waiting_.empty()) {
    device_.context().call("conv_weight_gradient",
                           [&] { return kernels::accumulate(queue_, waiting_); });
  }
  waiting_.clear();
  used_bytes_ = 0;
}

}  // namespace millrace::cuda
