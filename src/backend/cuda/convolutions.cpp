#include "backend/cuda/convolutions.hpp"

#include <algorithm>

#include "backend/cuda/stream.hpp"
#include "support/text.hpp"

namespace millrace::cuda {

void Convolutions::prepare(const core::ConvShape& shape, core::PassKind pass) {
  if (find(shape, pass) != nullptr) {
    return;
  }
  const std::int64_t element = size_of(core::activation_dtype(options_.precision));
  const std::int64_t weight_bytes = shape.weight_elements() * element;
  const std::int64_t scratch =
      pass == core::PassKind::weight_gradient ? core::round_up(weight_bytes, core::kAlignment) : 0;
  const ConvProblem problem{shape, pass, options_.precision,
                            std::ssize(options_.workspace) - scratch};
  if (problem.workspace_bytes <= 0) {
    support::fail("the {} needs more than {} of workspace for its result; raise the workspace",
                  name_of(problem), support::format_bytes(scratch));
  }
  if (!handle_) {
    handle_ = open_cudnn(device_, stream_);
  }
  std::byte* workspace = options_.workspace.data() + scratch;
  const TrialSite site{&stream_, handle_.get(), workspace};
  ConvPlans& plans = device_.conv_plans();
  const std::int64_t rows = plans.rows_at_once(problem);
  Prepared prepared{shape, pass, workspace};
  for (std::int64_t first = 0; first < shape.input.rows; first += rows) {
    ConvProblem part = problem;
    part.shape.input.rows = std::min(rows, shape.input.rows - first);
    core::ConvShape earlier = shape;
    earlier.input.rows = first;
    prepared.pieces.push_back({part, &plans.choose(part, site, options_),
                               earlier.input.elements() * element,
                               earlier.output().elements() * element});
  }
  prepared_.push_back(std::move(prepared));
}

std::optional<core::ConvEngine> Convolutions::next_engine(const core::ConvShape& shape,
                                                          core::PassKind pass) {
  Prepared& prepared = require(shape, pass);
  Piece& piece = prepared.pieces.front();
  const TrialSite site{&stream_, handle_.get(), prepared.workspace};
  const std::vector<Engine>& engines = device_.conv_plans().one_of_each(piece.problem, site);
  if (prepared.engines_tried < engines.size()) {
    piece.engine = &engines[prepared.engines_tried++];
    return core::ConvEngine{
        piece.engine->name(),
        std::ranges::count(piece.engine->notes, CUDNN_NUMERICAL_NOTE_WINOGRAD) > 0};
  }
  prepared.engines_tried = 0;
  piece.engine = &device_.conv_plans().choose(piece.problem, site, options_);
  return std::nullopt;
}

Convolutions::Prepared* Convolutions::find(const core::ConvShape& shape, core::PassKind pass) {
  const auto found = std::find_if(prepared_.begin(), prepared_.end(), [&](const Prepared& entry) {
    return entry.pass == pass && entry.shape == shape;
  });
  return found != prepared_.end() ? &*found : nullptr;
}

Convolutions::Prepared& Convolutions::require(const core::ConvShape& shape, core::PassKind pass) {
  Prepared* prepared = find(shape, pass);
  if (prepared == nullptr) {
    support::fail("the {} was not prepared; call prepare_conv first",
                  name_of({shape, pass, options_.precision}));
  }
  return *prepared;
}

const Engine* Convolutions::only_engine(const core::ConvShape& shape, core::PassKind pass) {
  const std::vector<Piece>& pieces = require(shape, pass).pieces;
  return pieces.size() == 1 ? pieces.front().engine : nullptr;
}

void Convolutions::run(const core::Convolution& args, const Detour& detour,
                       const std::function<void(const void*)>& add) {
  const auto& [shape, pass, first, second, result, folding] = args;
  const std::byte* part = detour.part != nullptr ? detour.part : options_.workspace.data();
  const bool elsewhere = detour.handle != nullptr;
  const ConvOperands operands =
      pass == core::PassKind::forward          ? ConvOperands{.x = first, .w = second, .y = result}
      : pass == core::PassKind::input_gradient ? ConvOperands{.x = result, .w = second, .y = first}
                                               : ConvOperands{.x = first, .w = part, .y = second};
  const Prepared& prepared = require(shape, pass);
  for (const Piece& piece : prepared.pieces) {
    device_.context().call("cudnnBackendExecute", [&] {
      return execute_conv(elsewhere ? detour.handle : handle_.get(), device_.gpu().ordinal,
                          piece.engine->plan,
                          {.x = static_cast<const std::byte*>(operands.x) + piece.x_offset,
                           .w = operands.w,
                           .y = static_cast<const std::byte*>(operands.y) + piece.y_offset,
                           .workspace = elsewhere ? detour.workspace : prepared.workspace});
    });
    if (pass == core::PassKind::weight_gradient) {
      add(operands.w);
    }
  }
}

Owned<cudnnHandle_t> open_cudnn(const CudaDevice& device, core::Stream& stream) {
  const Context& context = device.context();
  auto handle = context.create<cudnnHandle_t>("cudnnCreate", cudnnCreate, cudnnDestroy);
  context.call("cudnnSetStream", [&] { return cudnnSetStream(handle.get(), handle_of(stream)); });
  return handle;
}

}  // namespace millrace::cuda
