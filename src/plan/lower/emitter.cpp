#include "plan/lower/emitter.hpp"

#include <algorithm>

#include "plan/lower/lowering.hpp"
#include "plan/predict/work.hpp"

namespace millrace::planning {
namespace {

void locate(Command& command, const Visit& visit) {
  command.stage = visit.stage;
  command.micro_batch = visit.micro_batch;
  command.rows = visit.rows;
  command.slot_pair = visit.slot_pair;
}

}  // namespace

Emitter::Emitter(Program& program, SegmentKind kind)
    : program_(program), kind_(kind), segment_(program.segment(kind)) {
  for (int stage = 0; stage < program.graph.stages(); ++stage) {
    auto& phases = whole_phases_.emplace_back();
    for (std::size_t phase = 0; phase < phases.size(); ++phase) {
      const auto count = static_cast<int>(program.code(kind, stage).phases[phase].size());
      phases[phase] = footprint(stage, static_cast<Phase>(phase), 0, count);
    }
  }
}

Emitter::Footprint Emitter::footprint(int stage, Phase phase, int first, int end) const {
  const StageCode& code = program_.code(kind_, stage);
  Footprint result;
  const auto lists = [](const std::vector<int>& ports, int buffer) {
    return std::find(ports.begin(), ports.end(), buffer) != ports.end();
  };
  for (int index = first; index < end; ++index) {
    const Instruction& instruction = code.instructions(phase)[index];
    for (const int buffer : instruction.reads()) {
      if (code.buffers[buffer].port && !lists(result.ports_read, buffer) &&
          !lists(result.ports_written, buffer)) {
        result.ports_read.push_back(buffer);
      }
    }
    for (const int buffer : instruction.writes()) {
      if (code.buffers[buffer].port && !lists(result.ports_written, buffer)) {
        result.ports_written.push_back(buffer);
      }
    }
    for (const int node : trained_nodes(program_.network, instruction)) {
      const std::vector<std::int64_t>& offsets = program_.nodes[node].parameters;
      const nn::StateSpec& last = program_.network.nodes[node].signature().parameters.back();
      result.gradients_begin =
          result.gradients_end == 0 ? offsets[0] : std::min(result.gradients_begin, offsets[0]);
      result.gradients_end = std::max(result.gradients_end, offsets.back() + padded_elements(last));
    }
  }
  return result;
}

Range Emitter::port(const Visit& visit, int buffer) const {
  return range_at(program_.device_of(visit.replica, visit.stage),
                  program_.address(kind_, visit.stage, visit.slot_pair, buffer),
                  program_.code(kind_, visit.stage).buffers[buffer].bytes(visit.rows.count));
}

Range Emitter::workspace(int device) const {
  return range_at(device, program_.layout_of(device).workspace, program_.workspace_bytes());
}

Range Emitter::host_block(std::int64_t bytes) {
  const Range block = range_at(kHost, segment_.host_bytes, bytes);
  segment_.host_bytes = core::round_up(block.end, core::kAlignment);
  return block;
}

Command& Emitter::append(CommandKind kind, int device, Lane lane, int stage) {
  Command& command = segment_.commands.emplace_back();
  command.kind = kind;
  command.stream = stream_of(device, lane);
  command.stage = stage;
  return command;
}

std::span<Command> Emitter::copy(int device, Lane lane, Payload payload, const Range& from,
                                 const Range& to) {
  std::vector<Command>& commands = segment_.commands;
  if (from.device == kHost || to.device == kHost || !program_.apart(from.device, to.device)) {
    commands.push_back({CommandKind::copy, stream_of(device, lane), {from}, {to}});
    commands.back().payload = payload;
    return std::span(commands).last(1);
  }
  commands.push_back({.kind = CommandKind::send,
                      .stream = stream_of(from.device, Lane::communication),
                      .reads = {from},
                      .payload = payload,
                      .peer = to.device});
  commands.push_back({.kind = CommandKind::receive,
                      .stream = stream_of(to.device, Lane::communication),
                      .writes = {to},
                      .payload = payload,
                      .peer = from.device});
  return std::span(commands).last(2);
}

void Emitter::copy(const Visit& visit, Lane lane, Payload payload, int node, const Range& from,
                   const Range& to) {
  for (Command& command :
       copy(program_.device_of(visit.replica, visit.stage), lane, payload, from, to)) {
    command.node = node;
    locate(command, visit);
  }
}

void Emitter::compute(const Visit& visit, Phase phase, int first, int end) {
  const StageCode& code = program_.code(kind_, visit.stage);
  const auto count = static_cast<int>(code.instructions(phase).size());
  end = end == kNone ? count : end;
  if (first == end) {
    return;
  }
  const Footprint touched = end - first == count
                                ? whole_phases_[visit.stage][static_cast<std::size_t>(phase)]
                                : footprint(visit.stage, phase, first, end);
  const int device = program_.device_of(visit.replica, visit.stage);
  Command& command = append(CommandKind::compute, device, Lane::compute, visit.stage);
  locate(command, visit);
  command.phase = phase;
  command.first_instruction = first;
  command.end_instruction = end;
  for (const int buffer : touched.ports_read) {
    command.reads.push_back(port(visit, buffer));
  }
  for (const int buffer : touched.ports_written) {
    command.writes.push_back(port(visit, buffer));
  }

  const StageLayout& stage = program_.stages[visit.stage];
  const ActivationLayout& space = program_.activations(kind_, visit.stage);
  const std::int64_t packed =
      space.first_slot + visit.slot_pair.slot * code.slot_bytes + code.packed_offset;
  if (phase != Phase::forward) {
    touch(command.reads, device, packed, code.slot_bytes - code.packed_offset);
    touch(phase == Phase::backward ? command.writes : command.reads, device,
          space.first_hold + visit.slot_pair.hold * code.hold_bytes, code.hold_bytes);
  }
  touch(command.writes, device, packed, code.slot_bytes - code.packed_offset);
  touch(command.writes, device, space.scratch, code.scratch_bytes);
  command.writes.push_back(workspace(device));
  touch(command.reads, device, stage.weights, stage.parameters * kFloat);
  touch(command.reads, device, stage.rounded_weights, stage.parameters * kFloat / 2);
  const bool updates_statistics = phase == Phase::forward && kind_ != SegmentKind::evaluate;
  touch(updates_statistics ? command.writes : command.reads, device, stage.statistics,
        stage.statistic_elements * kFloat);
  touch(command.writes, device, stage.gradients + touched.gradients_begin * kFloat,
        (touched.gradients_end - touched.gradients_begin) * kFloat);
}

void Emitter::uploads(const Visit& visit) {
  for (const HostPort& upload : program_.code(kind_, visit.stage).uploads) {
    const Range to = port(visit, upload.buffer);
    copy(visit, Lane::upload, upload.node == kNone ? Payload::random_key : Payload::field,
         upload.node, host_block(to.bytes()), to);
  }
}

void Emitter::downloads(const Visit& visit) {
  for (const HostPort& download : program_.code(kind_, visit.stage).downloads) {
    const bool loss = program_.network.nodes[download.node].kind == nn::NodeKind::loss;
    const Range from = port(visit, download.buffer);
    copy(visit, Lane::download, loss ? Payload::scores : Payload::output, download.node, from,
         host_block(from.bytes()));
  }
}

void Emitter::transfer(const Visit& visit, const Transfer& transfer, SlotPair other_slots) {
  const bool inward = transfer.to_stage == visit.stage;
  Visit other = visit;
  other.stage = inward ? transfer.from_stage : transfer.to_stage;
  other.slot_pair = other_slots;
  copy(visit, inward ? Lane::receive : Lane::send, inward ? Payload::activation : Payload::gradient,
       transfer.node, port(inward ? other : visit, transfer.from_buffer),
       port(inward ? visit : other, transfer.to_buffer));
}

void Emitter::collective(int stage, Payload payload, int node, std::int64_t offset,
                         std::int64_t bytes) {
  for (int replica = 0; replica < program_.options.replicas; ++replica) {
    const int device = program_.device_of(replica, stage);
    Command& command = append(CommandKind::collective, device, Lane::communication, stage);
    command.payload = payload;
    command.node = node;
    command.writes = {range_at(device, offset, bytes)};
  }
}

void Emitter::exchange(int stage, Payload payload, const Bucket& bucket) {
  const StageLayout& layout = program_.stages[stage];
  const std::int64_t flat = payload == Payload::weights ? layout.weights : layout.gradients;
  collective(stage, payload, bucket.first_node, flat + bucket.begin * kFloat,
             (bucket.end - bucket.begin) * kFloat);
}

void Emitter::exchange(const Visit& visit, Phase phase, const Instruction& first_half) {
  const Range table = port(visit, first_half.table);
  collective(visit.stage, Payload::piece_sums, first_half.node, table.begin, table.bytes());
  for (Command& part : std::span(segment_.commands).last(program_.options.replicas)) {
    part.micro_batch = visit.micro_batch;
    part.phase = phase;
  }
}

}  // namespace millrace::planning
