#include "train/single_pass.hpp"

#include <algorithm>

#include "core/float16.hpp"

namespace millrace::training {
namespace {

void bind_cell(nn::Pass& pass, Part part, void* data) {
  switch (part) {
    case Part::input:
      return pass.inputs.push_back(data);
    case Part::saved:
      return pass.saved.push_back(data);
    case Part::parameter:
      return pass.parameters.push_back(static_cast<float*>(data));
    case Part::statistic:
      return pass.statistics.push_back(static_cast<float*>(data));
    case Part::input_gradient:
      return pass.input_gradients.push_back(data);
    case Part::parameter_gradient:
      return pass.gradients.push_back(static_cast<float*>(data));
    case Part::output_gradient:
      pass.output_gradient.first = data;
      return;
    case Part::workspace:
      pass.workspace = data;
      return;
    case Part::key:
      pass.key = static_cast<const core::RandomKey*>(data);
      return;
    default:
      pass.output = data;
  }
}

}  // namespace

const Cell* Frame::find(Part part, std::size_t index) const {
  const auto found = std::find_if(cells.begin(), cells.end(), [&](const Cell& cell) {
    return cell.part == part && cell.index == index;
  });
  return found == cells.end() ? nullptr : &*found;
}

PassResult run_pass(core::Rig& rig, Precision precision, const nn::Layer& layer,
                    const PassCall& call, Frame frame) {
  std::vector<std::span<std::byte>> operands;
  operands.reserve(frame.cells.size());
  for (Cell& cell : frame.cells) {
    operands.push_back(cell.value.bytes());
  }
  const core::RigOptions options{
      .graph = call.graph, .nan_guards = call.nan_guards, .longest_guard = 1 << 20};
  const std::optional<core::StrayWrite> stray = rig.run(operands, options, [&] {
    nn::Pass pass{.mode = call.mode,
                  .rows = frame.rows,
                  .device = &rig.device().info(),
                  .stream = &rig.stream(),
                  .precision = precision};
    for (std::size_t i = 0; i < operands.size(); ++i) {
      bind_cell(pass, frame.cells[i].part, frame.cells[i].present ? rig.address(i) : nullptr);
    }
    layer.run(call.kind, pass);
  });
  std::string where;
  if (stray) {
    where = (stray->before ? "before the start of " : "past the end of ") +
            frame.cells[stray->operand].name;
  }
  return {std::move(frame), where};
}

Tensor to_activations(const TensorView& values, Precision precision) {
  Tensor wide = to_float32(values);
  if (precision != Precision::bf16) {
    return wide;
  }
  Tensor narrow(DType::bfloat16, values.shape);
  std::ranges::transform(wide.values<float>(),
                         reinterpret_cast<std::uint16_t*>(narrow.bytes().data()),
                         core::to_bfloat16);
  return narrow;
}

std::vector<RowScore> score_on(core::Device& device, Precision precision, const nn::Layer& loss,
                               const TensorView& prediction, const TensorView& target,
                               std::int64_t rows) {
  core::Rig rig(device);
  std::vector<RowScore> scores(prediction.shape[0]);
  for (std::int64_t first = 0; first < std::ssize(scores); first += rows) {
    const std::int64_t count = std::min(rows, std::ssize(scores) - first);
    const std::int64_t workspace = loss.signature().workspace.in(precision).bytes(count);
    const PassResult result =
        run_pass(rig, precision, loss, {.mode = Mode::evaluate},
                 {count,
                  {{.value = to_activations(prediction.slice(first, count), precision)},
                   {.index = 1, .value = Tensor(target.slice(first, count))},
                   {.part = Part::scores, .value = Tensor(DType::int32, {count, 2})},
                   {.part = Part::input_gradient, .present = false},
                   {.part = Part::workspace, .value = Tensor(DType::uint8, {workspace})}}});
    std::ranges::copy(result.frame.find(Part::scores)->value.bytes(),
                      reinterpret_cast<std::byte*>(&scores[first]));
  }
  return scores;
}

}  // namespace millrace::training
