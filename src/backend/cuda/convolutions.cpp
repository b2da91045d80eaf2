#include "backend/cuda/convolutions.hpp"

#include <algorithm>

#include "backend/cuda/stream.hpp"
#include "support/text.hpp"

namespace millrace::cuda {

void Convolutions::prepare_epilogue(const core::ConvShape& shape, const core::Epilogue& epilogue) {
  // It saves two passes over the output, and folding moves the weights three times over.
  const bool gains = 2 * shape.output().elements() > 3 * shape.weight_elements();
  const ConvProblem problem{shape, core::PassKind::forward, options_.precision, 0, epilogue};
  const Engine* engine = nullptr;
  try {
    engine = gains ? &device_.conv_plans().favourite(problem) : nullptr;
  } catch (const InvalidArgument&) {
    engine = nullptr;  // cuDNN has none for the epilogue.
  }
  // The fallback list has the slow engines.
  if (engine != nullptr && !engine->from_fallback &&
      engine->workspace_bytes <= std::ssize(options_.workspace)) {
    try {
      prepare(shape, core::PassKind::forward, epilogue);
      return;
    } catch (const DeviceError& error) {
      device_.warn(fmt::format("a norm is not folded into its convolution: {}", error.what()));
    }
  }
  prepare(shape, core::PassKind::forward);
}

void Convolutions::prepare(const core::ConvShape& shape, core::PassKind pass,
                           const core::Epilogue& epilogue) {
  if (find(shape, pass, epilogue) != nullptr) {
    return;
  }
  const std::int64_t element = size_of(core::activation_dtype(options_.precision));
  const std::int64_t weight_bytes = shape.weight_elements() * element;
  const std::int64_t scratch =
      pass == core::PassKind::weight_gradient ? core::round_up(weight_bytes, core::kAlignment) : 0;
  const ConvProblem problem{shape, pass, options_.precision,
                            std::ssize(options_.workspace) - scratch, epilogue};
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
  Prepared prepared{shape, pass, epilogue, workspace};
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

Convolutions::Prepared* Convolutions::find(const core::ConvShape& shape, core::PassKind pass,
                                           const core::Epilogue& epilogue) {
  const auto found = std::find_if(prepared_.begin(), prepared_.end(), [&](const Prepared& entry) {
    return entry.pass == pass && entry.shape == shape && entry.epilogue == epilogue;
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
  ConvOperands operands =
      pass == core::PassKind::forward          ? ConvOperands{.x = first, .w = second, .y = result}
      : pass == core::PassKind::input_gradient ? ConvOperands{.x = result, .w = second, .y = first}
                                               : ConvOperands{.x = first, .w = part, .y = second};
  const Prepared& prepared = require(shape, pass);
  operands.workspace = elsewhere ? detour.workspace : prepared.workspace;
  for (const Piece& piece : prepared.pieces) {
    execute(piece, elsewhere ? detour.handle : handle_.get(), operands);
    if (pass == core::PassKind::weight_gradient) {
      add(operands.w);
    }
  }
}

void Convolutions::run(const core::NormalisedConvolution& args) {
  const Prepared& prepared = *find(args.shape, core::PassKind::forward, args.epilogue());
  for (const Piece& piece : prepared.pieces) {
    execute(piece, handle_.get(),
            {args.norm.x, args.folded_weights, args.y, prepared.workspace, args.folded_bias,
             args.residual});
  }
}

void Convolutions::execute(const Piece& piece, cudnnHandle_t handle, ConvOperands operands) const {
  const auto advance = [](const void*& tensor, std::int64_t bytes) {
    tensor = tensor == nullptr ? nullptr : static_cast<const std::byte*>(tensor) + bytes;
  };
  advance(operands.x, piece.x_offset);
  advance(operands.y, piece.y_offset);
  advance(operands.residual, piece.y_offset);
  device_.context().call("cudnnBackendExecute", [&] {
    return execute_conv(handle, device_.gpu().ordinal, piece.engine->plan, operands);
  });
}

Owned<cudnnHandle_t> open_cudnn(const CudaDevice& device, core::Stream& stream) {
  const Context& context = device.context();
  auto handle = context.create<cudnnHandle_t>("cudnnCreate", cudnnCreate, cudnnDestroy);
  context.call("cudnnSetStream", [&] { return cudnnSetStream(handle.get(), handle_of(stream)); });
  return handle;
}

}  // namespace millrace::cuda
