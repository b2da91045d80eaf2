// What a Trainer offers to a caller with an optimizer or streams of its own.

#include <algorithm>

#include "nn/optimizer.hpp"
#include "nn/state.hpp"
#include "support/text.hpp"
#include "train/trainer_impl.hpp"

namespace millrace {
namespace training {
namespace {

ParameterView parameter_view(const runtime::Resources& resources, int replica, int index,
                             std::size_t which) {
  const planning::Program& program = resources.program();
  const nn::Node& node = program.network.nodes[index];
  const nn::StateSpec& spec = node.signature().parameters[which];
  const planning::StageLayout& stage = program.stages[program.graph.stage_of[index]];
  const int device = program.device_of(replica, program.graph.stage_of[index]);
  const std::int64_t offset = program.nodes[index].parameters[which];
  const bool has_gradients =
      stage.gradients != planning::kNone && node.groups[which] != nn::kFrozen && !program.sharded();
  return {
      .name = nn::state_name(node, spec),
      .replica = replica,
      .device = device - resources.local().first_device,
      .gpu = resources.device(device).info().gpu,
      .shape = spec.shape,
      .strides = spec.strides,
      .extent = spec.stored,
      .values = resources.at<float>(device, stage.weights) + offset,
      .gradients = has_gradients ? resources.at<float>(device, stage.gradients) + offset : nullptr};
}

void require_gpus(const runtime::Resources& resources, const char* call) {
  if (resources.first_device().info().gpu < 0) {
    support::fail(
        "{} orders GPUs, but this trainer runs on the CPU; wait on the host instead, with "
        "Trainer::synchronize or cudaEventSynchronize",
        call);
  }
}

}  // namespace

}  // namespace training

void StepResult::wait_for_batch() const {
  if (outcome_->pending > 0) {
    outcome_->executor->after_uploads(outcome_->batch_ticket,
                                      [](core::Event& event) { event.synchronize(); });
  } else if (outcome_->failure) {
    std::rethrow_exception(outcome_->failure);
  }
}

void StepResult::wait_for_batch(CUstream_st* stream) const {
  if (outcome_->pending <= 0) {
    wait_for_batch();
    return;
  }
  training::require_gpus(outcome_->executor->resources(), "wait_for_batch with a stream");
  outcome_->executor->after_uploads(outcome_->batch_ticket,
                                    [&](core::Event& event) { event.hold(stream); });
}

void Trainer::set_learning_rate(double lr) {
  Optimizer changed = impl_->optimizer;
  std::visit([&](auto& settings) { settings.lr = lr; }, changed);
  nn::require_valid(changed, impl_->options.rate_schedule);
  impl_->optimizer = changed;
  if (impl_->accumulated.outcome) {
    impl_->accumulated.outcome->learning_rate =
        nn::learning_rate(impl_->optimizer, impl_->options.rate_schedule, impl_->steps + 1);
  }
}

std::vector<ParameterView> Trainer::parameters() {
  const runtime::Resources& resources = impl_->resources;
  const planning::Program& program = impl_->program;
  std::vector<ParameterView> views;
  for (int replica = resources.local().first_replica; replica < resources.local().end_replica;
       ++replica) {
    for (const int index : program.graph.layers) {
      const bool held =
          resources.local().owns(program.device_of(replica, program.graph.stage_of[index]));
      for (std::size_t i = 0; held && i < program.nodes[index].parameters.size(); ++i) {
        views.push_back(training::parameter_view(resources, replica, index, i));
      }
    }
  }
  return views;
}

double Trainer::gradient_scale() {
  impl_->require_gradients("gradient_scale");
  impl_->reduce();
  double scale = 1 / static_cast<double>(impl_->accumulated.rows);
  if (impl_->accumulated.max_norm > 0) {
    const double norm = StepResult(impl_->accumulated.outcome).gradient_norm().value_or(0);
    scale *= std::min(1.0, impl_->accumulated.max_norm / (norm + 1e-6));
  }
  return scale;
}

// This is no segment of the program, so it first joins each device's streams. Whatever touches the
// weights or the gradients later follows a command on the compute stream.
void Trainer::commit_parameters() {
  runtime::EagerLauncher eager(impl_->resources, nn::kind_of(impl_->optimizer),
                               state_count(impl_->optimizer));
  impl_->executor.enqueue([&] {
    impl_->resources.join_streams();
    for (const runtime::LocalPart::Stage& own : impl_->resources.local().stages) {
      eager.enqueue(planning::SegmentKind::update,
                    {.kind = planning::CommandKind::refresh,
                     .stream = planning::stream_of(own.device, planning::Lane::compute),
                     .stage = own.stage});
    }
  });
  impl_->steps += impl_->accumulated.rows > 0 ? 1 : 0;
  impl_->accumulated = {};
}

void Trainer::run_before(CUstream_st* stream) {
  training::require_gpus(impl_->resources, "run_before");
  impl_->executor.enqueue([&] { impl_->resources.hold(stream); });
}

void Trainer::run_after(CUevent_st* event) {
  training::require_gpus(impl_->resources, "run_after");
  if (event == nullptr) {
    support::fail("run_after was given no event; create one, and record it on your stream");
  }
  impl_->executor.enqueue([&] { impl_->resources.wait_for(event); });
}

}  // namespace millrace
