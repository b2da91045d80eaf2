#include "runtime/eager_launcher.hpp"

#include <algorithm>

namespace millrace::runtime {

using planning::Command;
using planning::CommandKind;
using planning::Instruction;
using planning::InstructionKind;
using planning::kNone;
using planning::SegmentKind;

bool EagerLauncher::can_capture(SegmentKind segment, const Command& command) const {
  return std::ranges::all_of(program_.instructions(segment, command), [&](const Instruction& each) {
    return !each.layer || each.layer->signature().support.graphs;
  });
}

void EagerLauncher::enqueue(SegmentKind segment, const Command& command) {
  const int device = command.device();
  core::Ops& ops = resources_.ops(device);
  if (command.kind == CommandKind::compute) {
    const auto enqueue_all = [&] {
      for (const Instruction& instruction : program_.instructions(segment, command)) {
        enqueue_instruction(segment, command, instruction);
      }
    };
    ops.overlap(std::cref(enqueue_all));
  } else if (command.kind == CommandKind::squares) {
    const planning::StageLayout& stage = program_.stages[command.stage];
    const planning::Share& share = program_.share_of(command);
    ops.run(core::SliceSquares{
        share.slice_count,
        resources_.at<core::ParameterSlice>(device, stage.slices) + share.first_slice,
        resources_.at<float>(device, stage.gradients) + share.begin,
        resources_.at<double>(device, command.writes[0].begin)});
  } else if (command.kind == CommandKind::norm) {
    ops.run(core::Sum{command.reads[0].bytes() / size_of(DType::float64),
                      resources_.at<double>(device, command.reads[0].begin),
                      resources_.at<double>(device, command.writes[0].begin)});
  } else if (command.kind == CommandKind::refresh) {
    enqueue_refresh(command);
  } else {
    enqueue_update(command);
  }
}

void EagerLauncher::enqueue_instruction(SegmentKind segment, const Command& command,
                                        const Instruction& instruction) {
  const auto address = [&](int buffer) -> void* {
    return buffer == kNone
               ? nullptr
               : resources_.at(command.device(),
                               program_.address(segment, command.stage, command.slot_pair, buffer));
  };
  const auto bind = [&](auto& addresses, const std::vector<int>& buffers) {
    addresses.clear();
    for (const int buffer : buffers) {
      addresses.push_back(address(buffer));
    }
  };
  const nn::Node& node = program_.network.nodes[instruction.node];
  pass_.ops = &resources_.ops(command.device());
  pass_.rows = command.rows.count;
  pass_.output = address(instruction.output);
  pass_.output_gradient = {address(instruction.terms[0]), address(instruction.terms[1])};
  if (instruction.kind == InstructionKind::sum) {
    pass_.ops->run(core::Add{pass_.rows * element_count(node.shape()), pass_.output_gradient, false,
                             pass_.output});
    return;
  }
  pass_.mode = segment == SegmentKind::evaluate                 ? Mode::evaluate
               : instruction.kind == InstructionKind::recompute ? Mode::recompute
                                                                : Mode::train;
  pass_.key = static_cast<const core::RandomKey*>(address(instruction.key));
  pass_.runs = command.rows.runs;
  pass_.half = instruction.half;
  pass_.table = static_cast<core::PieceSums*>(address(instruction.table));
  bind(pass_.inputs, instruction.inputs);
  bind(pass_.saved, instruction.saved);
  bind(pass_.input_gradients, instruction.input_gradients);
  bind_state(command, instruction);
  pass_.device = &resources_.device(command.device()).info();
  pass_.stream = &resources_.stream(command.stream);
  pass_.precision = program_.options.precision;
  pass_.workspace = resources_.at(command.device(), program_.layout_of(command.device()).workspace);
  instruction.layer->run(instruction.pass(), pass_);
}

void EagerLauncher::bind_state(const Command& command, const Instruction& instruction) {
  const int device = command.device();
  const planning::StageLayout& stage = program_.stages[command.stage];
  using planning::NodeLayout;
  const auto bind = [&](auto& addresses, std::int64_t flat,
                        std::vector<std::int64_t> NodeLayout::*offsets) {
    addresses.clear();
    for (const int node : {instruction.node, instruction.inner}) {
      if (flat == kNone || node == kNone) {
        return;
      }
      for (const std::int64_t offset : program_.nodes[node].*offsets) {
        addresses.push_back(resources_.at<float>(device, flat) + offset);
      }
    }
  };
  bind(pass_.parameters, stage.weights, &NodeLayout::parameters);
  bind(pass_.gradients, stage.gradients, &NodeLayout::parameters);
  bind(pass_.statistics, stage.statistics, &NodeLayout::statistics);
  const NodeLayout& layout =
      program_.nodes[instruction.inner != kNone ? instruction.inner : instruction.node];
  if (layout.parameters.empty()) {
    pass_.weight = nullptr;
  } else if (stage.rounded_weights == kNone) {
    pass_.weight = resources_.at<float>(device, stage.weights) + layout.parameters[0];
  } else {
    pass_.weight =
        resources_.at<std::uint16_t>(device, stage.rounded_weights) + layout.parameters[0];
  }
}

void EagerLauncher::enqueue_update(const Command& command) const {
  const int device = command.device();
  const planning::StageLayout& stage = program_.stages[command.stage];
  const planning::DeviceLayout& layout = program_.layout_of(device);
  const planning::Share& share = program_.share_of(command);
  const auto moment = [&](int index) {
    return index < optimizer_states_
               ? resources_.at<float>(device, stage.moments[index]) + share.first_moment
               : nullptr;
  };
  auto* rounded = resources_.at<std::uint16_t>(device, stage.rounded_weights);
  resources_.ops(device).run(core::Update{
      .kind = optimizer_,
      .slice_count = share.slice_count,
      .slices = resources_.at<core::ParameterSlice>(device, stage.slices) + share.first_slice,
      .scalars = resources_.at<core::UpdateScalars>(device, layout.scalars),
      .squared_norm = resources_.at<double>(device, layout.squared_norm),
      .weights = resources_.at<float>(device, stage.weights) + share.begin,
      .gradients = resources_.at<float>(device, stage.gradients) + share.begin,
      .first_moment = moment(0),
      .second_moment = moment(1),
      .rounded_weights = rounded == nullptr ? nullptr : rounded + share.begin,
      .not_finite = resources_.at<std::int32_t>(device, layout.not_finite)});
}

void EagerLauncher::enqueue_refresh(const Command& command) const {
  const int device = command.device();
  const planning::StageLayout& stage = program_.stages[command.stage];
  if (stage.gradients != kNone) {
    resources_.stream(command.stream)
        .fill_zero(resources_.at(device, stage.gradients),
                   stage.parameters * size_of(DType::float32));
  }
  if (stage.rounded_weights != kNone && stage.parameters > 0) {
    resources_.ops(device).run(
        core::InputConversion{.positions = stage.parameters / core::kParameterAlignment,
                              .channels = core::kParameterAlignment,
                              .padded_channels = core::kParameterAlignment,
                              .x = resources_.at(device, stage.weights),
                              .y = resources_.at(device, stage.rounded_weights)});
  }
}

}  // namespace millrace::runtime
