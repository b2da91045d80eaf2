#include "plan/program.hpp"

#include "support/text.hpp"

namespace millrace::planning {
std::span<const Instruction> Program::instructions(SegmentKind kind, const Command& command) const {
  if (command.kind != CommandKind::compute) {
    return {};
  }
  const std::vector<Instruction>& phase = code(kind, command.stage).instructions(command.phase);
  return {phase.begin() + command.first_instruction, phase.begin() + command.end_instruction};
}

int Program::seat_of(int device) const {
  if (options.neighbours == Neighbours::stages || !splits_replicas()) {
    return device;
  }
  const int part = device % devices_per_replica() / part_width();
  return (part * options.replicas + device / devices_per_replica()) * part_width() +
         device % part_width();
}

std::int64_t Program::runs_per_batch() const {
  std::int64_t count = 0;
  for (const Rows& micro_batch : rows[0]) {
    count += micro_batch.runs.count() + micro_batch.runs.later_runs;
  }
  return count;
}

core::Exchange exchange_of(const Program& program, const Command& collective) {
  if (collective.payload == Payload::running_statistics) {
    return core::Exchange::all_reduce;
  }
  if (collective.payload != Payload::bucket) {
    return core::Exchange::all_gather;
  }
  return program.sharded() ? core::Exchange::reduce_scatter : core::Exchange::all_reduce;
}

Action action_of(const Program& program, SegmentKind segment, const Command& command) {
  const StageCode& code = program.code(segment, command.stage);
  ActionKind kind = ActionKind::weight_gradient;
  if (command.phase == Phase::forward) {
    kind = ActionKind::forward;
  } else if (command.phase == Phase::backward) {
    kind = code.instructions(Phase::weights).empty() ? ActionKind::backward
                                                     : ActionKind::input_gradient;
  }
  return {command.stage, kind, command.micro_batch};
}

std::string describe_payload(const Program& program, const Command& command) {
  std::string name = command.node == kNone ? "" : program.network.nodes[command.node].name;
  switch (command.payload) {
    case Payload::random_key:
      return "random key";
    case Payload::gradient:
      return "gradient of " + name;
    case Payload::bucket:
      return fmt::format("gradients of stage {} from {}", command.stage, name);
    case Payload::weights:
      return fmt::format("weights of stage {} from {}", command.stage, name);
    case Payload::squares:
      return fmt::format("gradient squares of stage {}", command.stage);
    case Payload::piece_sums:
      return (command.phase == Phase::forward ? "statistics of " : "backward sums of ") + name;
    case Payload::running_statistics:
      return fmt::format("running statistics of stage {}", command.stage);
    case Payload::norm:
      return "gradient norm";
    case Payload::scalars:
      return "optimizer settings";
    case Payload::not_finite:
      return "finiteness flag";
    default:
      return name;
  }
}

std::int64_t Program::address(SegmentKind kind, int stage, SlotPair slot_pair, int buffer) const {
  const StageCode& stage_code = code(kind, stage);
  const ActivationLayout& layout = activations(kind, stage);
  const Buffer& placed = stage_code.buffers[buffer];
  const std::array by_region{layout.first_slot + slot_pair.slot * stage_code.slot_bytes,
                             layout.first_hold + slot_pair.hold * stage_code.hold_bytes,
                             layout.scratch};
  return by_region[static_cast<std::size_t>(placed.region)] + placed.offset;
}

std::string describe(const Program& program, SegmentKind segment, const Command& command) {
  switch (command.kind) {
    case CommandKind::compute:
      return to_string(action_of(program, segment, command));
    case CommandKind::squares:
      return fmt::format("squares {}", command.stage);
    case CommandKind::norm:
      return "norm";
    case CommandKind::refresh:
      return fmt::format("refresh {}", command.stage);
    case CommandKind::update:
      return fmt::format("update {}", command.stage);
    case CommandKind::record:
      return fmt::format("record of event {}", command.event);
    case CommandKind::wait:
      return fmt::format("wait for event {}", command.event);
    default:
      return describe_payload(program, command) +
             (command.micro_batch == kNone ? "" : fmt::format(" [{}]", command.micro_batch));
  }
}

std::string segment_name(SegmentKind kind) {
  constexpr std::array kNames{"forward-backward", "accumulate", "reduce", "clip",
                              "update",           "evaluate"};
  return kNames[static_cast<std::size_t>(kind)];
}

}  // namespace millrace::planning
