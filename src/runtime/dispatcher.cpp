#include "runtime/dispatcher.hpp"

namespace millrace::runtime {

using planning::Command;
using planning::CommandKind;
using planning::kNone;
using planning::SegmentKind;
using planning::Step;
using planning::StepKind;

bool Dispatcher::can_capture(SegmentKind segment, const Command& command) const {
  for (int index = command.first_step; index < command.end_step; ++index) {
    const Step& step = program_.code(segment, command.stage).steps(command.phase)[index];
    if (step.kind != StepKind::sum &&
        !program_.network.nodes[step.node].signature().runs.in_graphs) {
      return false;
    }
  }
  return true;
}

void Dispatcher::enqueue(SegmentKind segment, const Command& command) {
  const int device = command.device();
  core::Ops& ops = machine_.ops(device);
  if (command.kind == CommandKind::compute) {
    const std::vector<Step>& steps = program_.code(segment, command.stage).steps(command.phase);
    for (int index = command.first_step; index < command.end_step; ++index) {
      enqueue_step(segment, command, steps[index]);
    }
  } else if (command.kind == CommandKind::squares) {
    const planning::StageLayout& stage = program_.stages[command.stage];
    const planning::Share& share = program_.share_of(command);
    ops.chunk_squares(share.chunk_count,
                      machine_.at<core::Chunk>(device, stage.chunks) + share.first_chunk,
                      machine_.at<float>(device, stage.gradients) + share.begin,
                      machine_.at<double>(device, command.writes[0].begin));
  } else if (command.kind == CommandKind::norm) {
    ops.sum(command.reads[0].bytes() / size_of(DType::float64),
            machine_.at<double>(device, command.reads[0].begin),
            machine_.at<double>(device, command.writes[0].begin));
  } else if (command.kind == CommandKind::refresh) {
    enqueue_refresh(command);
  } else {
    enqueue_update(command);
  }
}

void Dispatcher::enqueue_step(SegmentKind segment, const Command& command, const Step& step) {
  const auto address = [&](int buffer) -> void* {
    return buffer == kNone ? nullptr
                           : machine_.at(command.device(), program_.address(segment, command.stage,
                                                                            command.seat, buffer));
  };
  const auto bind = [&](auto& addresses, const std::vector<int>& buffers) {
    addresses.clear();
    for (const int buffer : buffers) {
      addresses.push_back(address(buffer));
    }
  };
  const nn::Node& node = program_.network.nodes[step.node];
  pass_.ops = &machine_.ops(command.device());
  pass_.rows = command.rows.count;
  pass_.output = address(step.output);
  pass_.output_gradient = {address(step.terms[0]), address(step.terms[1])};
  if (step.kind == StepKind::sum) {
    pass_.ops->add(pass_.rows * element_count(node.shape()), pass_.output_gradient, false,
                   pass_.output);
    return;
  }
  pass_.mode = segment == SegmentKind::evaluate   ? core::Mode::evaluate
               : step.kind == StepKind::recompute ? core::Mode::recompute
                                                  : core::Mode::train;
  pass_.key = static_cast<const core::RandomKey*>(address(step.key));
  bind(pass_.inputs, step.inputs);
  bind(pass_.saved, step.saved);
  bind(pass_.input_gradients, step.input_gradients);
  bind_state(command, step.node);
  pass_.device = &machine_.device(command.device()).info();
  pass_.stream = &machine_.stream(command.stream);
  pass_.precision = program_.options.precision;
  pass_.workspace = machine_.at(command.device(), program_.layout_of(command.device()).workspace);
  node.layer->run(step.pass(), pass_);
}

void Dispatcher::bind_state(const Command& command, int node) {
  const int device = command.device();
  const planning::StageLayout& stage = program_.stages[command.stage];
  const planning::NodeLayout& layout = program_.nodes[node];
  const auto bind = [&](auto& addresses, std::int64_t flat,
                        const std::vector<std::int64_t>& offsets) {
    addresses.clear();
    for (std::size_t i = 0; flat != kNone && i < offsets.size(); ++i) {
      addresses.push_back(machine_.at<float>(device, flat) + offsets[i]);
    }
  };
  bind(pass_.parameters, stage.weights, layout.parameters);
  bind(pass_.gradients, stage.gradients, layout.parameters);
  bind(pass_.statistics, stage.statistics, layout.statistics);
  if (layout.parameters.empty()) {
    pass_.weight = nullptr;
  } else if (stage.rounded_weights == kNone) {
    pass_.weight = pass_.parameters[0];
  } else {
    pass_.weight = machine_.at<std::uint16_t>(device, stage.rounded_weights) + layout.parameters[0];
  }
}

void Dispatcher::enqueue_update(const Command& command) const {
  const int device = command.device();
  const planning::StageLayout& stage = program_.stages[command.stage];
  const planning::DeviceLayout& layout = program_.layout_of(device);
  const planning::Share& share = program_.share_of(command);
  const auto moment = [&](int index) {
    return index < optimizer_states_
               ? machine_.at<float>(device, stage.moments[index]) + share.first_moment
               : nullptr;
  };
  auto* rounded = machine_.at<std::uint16_t>(device, stage.rounded_weights);
  machine_.ops(device).update(
      {.kind = optimizer_,
       .chunk_count = share.chunk_count,
       .chunks = machine_.at<core::Chunk>(device, stage.chunks) + share.first_chunk,
       .scalars = machine_.at<core::UpdateScalars>(device, layout.scalars),
       .squared_norm = machine_.at<double>(device, layout.squared_norm),
       .weights = machine_.at<float>(device, stage.weights) + share.begin,
       .gradients = machine_.at<float>(device, stage.gradients) + share.begin,
       .first_moment = moment(0),
       .second_moment = moment(1),
       .rounded_weights = rounded == nullptr ? nullptr : rounded + share.begin,
       .not_finite = machine_.at<std::int32_t>(device, layout.not_finite)});
}

void Dispatcher::enqueue_refresh(const Command& command) const {
  const int device = command.device();
  const planning::StageLayout& stage = program_.stages[command.stage];
  if (stage.gradients != kNone) {
    machine_.stream(command.stream)
        .fill_zero(machine_.at(device, stage.gradients),
                   stage.parameters * size_of(DType::float32));
  }
  if (stage.rounded_weights != kNone && stage.parameters > 0) {
    machine_.ops(device).convert_input({.positions = stage.parameters / core::kParameterAlignment,
                                        .channels = core::kParameterAlignment,
                                        .padded_channels = core::kParameterAlignment,
                                        .x = machine_.at(device, stage.weights),
                                        .y = machine_.at(device, stage.rounded_weights)});
  }
}

}  // namespace millrace::runtime
