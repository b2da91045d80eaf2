#include "check/layer/subject.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "support/text.hpp"

namespace millrace::training {
namespace {

using nn::PassKind;

Tensor gather_rows(const Tensor& tensor, const std::vector<std::int64_t>& rows) {
  Shape shape = tensor.shape();
  shape[0] = std::ssize(rows);
  Tensor gathered(tensor.dtype(), shape);
  auto next = gathered.bytes().begin();
  for (const std::int64_t row : rows) {
    const TensorView view = tensor.view().slice(row, 1);
    next = std::copy_n(static_cast<const std::byte*>(view.data), view.bytes(), next);
  }
  return gathered;
}

const char* name_of(const PassCall& call, bool is_loss) {
  if (call.kind != PassKind::forward) {
    return call.kind == PassKind::input_gradient ? "input_gradient" : "weight_gradient";
  }
  if (call.mode == Mode::evaluate) {
    return is_loss ? "score in Mode::evaluate" : "forward in Mode::evaluate";
  }
  return call.mode == Mode::recompute ? "forward in Mode::recompute"
         : is_loss                    ? "score"
                                      : "forward";
}

}  // namespace

std::string Subject::place() const {
  return fmt::format("{} in {}", device_.info().name, to_string(precision_));
}

double Subject::tolerance() const {
  return specimen_.options.tolerance * (precision_ == Precision::fp32 ? 1 : 16);
}

bool Subject::uses_graphs() const {
  return device_.traits().graphs && signature().support.graphs;
}

bool Subject::wants_gradient(std::size_t input) const {
  return std::ranges::count(specimen_.options.constant_inputs, static_cast<int>(input)) == 0;
}

std::vector<PassCall> Subject::training_calls() const {
  std::vector<PassCall> calls(1);
  bool has_gradient = !signature().has_weight_pass && !signature().parameters.empty();
  for (std::size_t input = 0; input < specimen_.inputs.size(); ++input) {
    has_gradient = has_gradient || wants_gradient(input);
  }
  if (has_gradient && !specimen_.is_loss) {
    calls.push_back({PassKind::input_gradient});
  }
  if (signature().has_weight_pass) {
    calls.push_back({PassKind::weight_gradient});
  }
  return calls;
}

Use Subject::use(const PassCall& call, const Cell& cell) const {
  if (cell.part == Part::workspace) {
    return Use::scratch;
  }
  if (call.kind != PassKind::forward) {
    return use_in_gradient_pass(call.kind, cell);
  }
  const bool training = call.mode != Mode::evaluate;
  switch (cell.part) {
    case Part::input:
    case Part::parameter:
      return Use::read;
    case Part::output:
    case Part::scores:
    case Part::saved:
      return Use::overwritten;
    case Part::statistic:
      return call.mode == Mode::train ? Use::updated : Use::read;
    case Part::input_gradient:
      return specimen_.is_loss && training ? Use::overwritten : Use::absent;
    default:
      return cell.part == Part::key && training ? Use::read : Use::absent;
  }
}

Use Subject::use_in_gradient_pass(PassKind kind, const Cell& cell) const {
  const bool weights = kind == PassKind::weight_gradient;
  const nn::Reads& reads =
      weights ? signature().weight_gradient_reads : signature().input_gradient_reads;
  const auto read_if = [](bool declared) { return declared ? Use::read : Use::undeclared; };
  switch (cell.part) {
    case Part::input:
      return read_if(cell.index < reads.inputs);
    case Part::output:
      return read_if(reads.output);
    case Part::saved:
      return read_if(reads.saved);
    case Part::input_gradient:
      return !weights && wants_gradient(cell.index) ? Use::overwritten : Use::absent;
    case Part::parameter_gradient:
      return weights || !signature().has_weight_pass ? Use::updated : Use::absent;
    default:
      return Use::read;
  }
}

Frame Subject::frame_of(const std::vector<std::int64_t>& rows) const {
  Frame frame{std::ssize(rows)};
  const auto activations = [&](const Tensor& all) {
    return to_activations(gather_rows(all, rows).view(), precision_);
  };
  const auto bytes = [&](const nn::SavedSpec& spec) {
    return Tensor(DType::uint8, {spec.in(precision_).bytes(frame.rows)});
  };
  std::vector<Cell>& cells = frame.cells;
  const std::vector<Tensor>& inputs = specimen_.inputs;
  if (specimen_.is_loss) {
    cells = {{Part::input, 0, "prediction", activations(inputs[0])},
             {Part::input, 1, "target", gather_rows(inputs[1], rows)},
             {Part::scores, 0, "scores", Tensor(DType::int32, {frame.rows, 2})},
             {Part::input_gradient, 0, "gradient", activations(inputs[0])}};
  } else {
    const Tensor like_output = activations(specimen_.output_gradient);
    cells = {{Part::output, 0, "output", like_output},
             {Part::output_gradient, 0, "output_gradient", like_output}};
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const Tensor input = activations(inputs[i]);
      cells.push_back({Part::input, i, fmt::format("inputs[{}]", i), input});
      cells.push_back({Part::input_gradient, i, fmt::format("input_gradients[{}]", i), input});
    }
  }
  for (std::size_t i = 0; i < signature().saved.size(); ++i) {
    cells.push_back({Part::saved, i, fmt::format("saved[{}]", i), bytes(signature().saved[i])});
  }
  cells.push_back({Part::workspace, 0, "workspace", bytes(signature().workspace)});
  if (signature().random) {
    const std::array<std::int64_t, 2> key{static_cast<std::int64_t>(specimen_.options.seed),
                                          rows[0]};
    cells.push_back({Part::key, 0, "the random key", Tensor({key.data(), DType::int64, {2}})});
  }
  add_state(frame);
  return frame;
}

void Subject::add_state(Frame& frame) const {
  const auto add = [&](Part part, const char* field, const std::vector<nn::StateSpec>& specs) {
    for (std::size_t i = 0; i < specs.size(); ++i) {
      frame.cells.push_back({part, i, fmt::format("{}[{}] ('{}')", field, i, specs[i].name),
                             part == Part::parameter_gradient
                                 ? Tensor(DType::float32, specs[i].shape)
                                 : specimen_.state.at(specs[i].name)});
    }
  };
  add(Part::parameter, "parameters", signature().parameters);
  add(Part::parameter_gradient, "parameter_gradients", signature().parameters);
  add(Part::statistic, "statistics", signature().statistics);
}

Frame Subject::whole_frame() const {
  std::vector<std::int64_t> rows(specimen_.options.rows);
  std::iota(rows.begin(), rows.end(), 0);
  return frame_of(rows);
}

Frame Subject::staged(const PassCall& call, Frame frame) const {
  for (Cell& cell : frame.cells) {
    const Use how = use(call, cell);
    cell.present = how != Use::absent;
    if (how == Use::overwritten || how == Use::scratch) {
      std::ranges::fill(cell.value.bytes(), std::byte{0xFF});
    }
  }
  return frame;
}

Frame Subject::run(const PassCall& call, const Frame& frame) {
  PassResult result;
  try {
    result = run_pass(rig_, precision_, *specimen_.layer, call, frame);
  } catch (const DeviceError& error) {
    reject(call, call.graph ? fmt::format("cannot be captured in a CUDA graph ({}); neither wait "
                                          "nor allocate in a pass, or clear support.graphs",
                                          error.what())
                            : fmt::format("does not run: {}", error.what()));
  }
  if (!result.stray_write.empty()) {
    reject(call, fmt::format("writes {}, with {} rows; keep each index below the operand's count",
                             result.stray_write, frame.rows));
  }
  for (std::size_t i = 0; i < frame.cells.size(); ++i) {
    const Cell& cell = frame.cells[i];
    if (use(call, cell) <= Use::read &&
        !std::ranges::equal(cell.value.bytes(), result.frame.cells[i].value.bytes())) {
      reject(call, fmt::format("changes {}; {}", cell.name,
                               cell.part == Part::statistic
                                   ? "update statistics only in forward, and only in Mode::train"
                                   : "others still need it, so work in a workspace"));
    }
  }
  return std::move(result.frame);
}

Frame Subject::trained(Frame frame) {
  for (const PassCall& call : training_calls()) {
    frame = stage_and_run(call, frame);
  }
  return frame;
}

void Subject::reject(const PassCall& call, const std::string& mistake) const {
  support::fail<CheckFailure>("on {}, {} {}", place(), name_of(call, specimen_.is_loss), mistake);
}

std::vector<float> numbers_of(const Cell& cell) {
  if (cell.part != Part::scores) {
    const Tensor wide = to_float32(cell.value.view());
    return {wide.values<float>().begin(), wide.values<float>().end()};
  }
  std::vector<float> losses(cell.value.shape()[0]);
  for (std::size_t row = 0; row < losses.size(); ++row) {
    std::memcpy(&losses[row], &cell.value.bytes()[row * sizeof(RowScore)], sizeof(float));
  }
  return losses;
}

bool nearly_equal(std::span<const float> values, std::span<const float> expected,
                  double tolerance) {
  // Where terms cancel, both sides are rounding errors. They are judged against this magnitude.
  constexpr double kLeastMagnitude = 1e-4;
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    error += std::pow(static_cast<double>(values[i]) - expected[i], 2);
    norm += std::pow(static_cast<double>(expected[i]), 2) + kLeastMagnitude * kLeastMagnitude;
  }
  return error <= tolerance * tolerance * norm;
}

}  // namespace millrace::training
