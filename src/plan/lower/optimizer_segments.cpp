// The clip and update segments.

#include "plan/lower/emitter.hpp"
#include "plan/lower/lowering.hpp"

namespace millrace::planning {
namespace {

Range squared_norm_on(const Program& program, int device) {
  return range_at(device, program.layout_of(device).squared_norm, kDouble);
}

Range scalars_on(const Program& program, int device) {
  return range_at(device, program.layout_of(device).scalars, sizeof(core::UpdateScalars));
}

Range flag_on(const Program& program, int device) {
  return range_at(device, program.layout_of(device).not_finite, sizeof(std::int32_t));
}

/// Appends a command that walks a share's slices. Returns null if the share holds only padding.
Command* append_for_share(const Program& program, Emitter& emitter, CommandKind kind, int replica,
                          int stage, int index) {
  constexpr std::int64_t kSlice = sizeof(core::ParameterSlice);
  const Share& share = program.stages[stage].shares[replica][index];
  if (share.slice_count == 0) {
    return nullptr;
  }
  const int device = program.device_of(replica, stage);
  Command& command = emitter.append(kind, device, Lane::compute, stage);
  command.share = index;
  touch(command.reads, device, program.stages[stage].slices + share.first_slice * kSlice,
        share.slice_count * kSlice);
  return &command;
}

/// Brings the sums of squares of a stage's slices to the replica's first device.
void gather_squares(const Program& program, Emitter& emitter, int replica, int stage) {
  const StageLayout& layout = program.stages[stage];
  const int device = program.device_of(replica, stage);
  const int root = program.device_of(replica, 0);
  const auto squares_on = [&](int holder, std::int64_t first, std::int64_t count) {
    const std::int64_t offset = (layout.first_slice + first) * kDouble;
    return range_at(holder, program.layout_of(holder).squares + offset, count * kDouble);
  };
  for (int index = 0; index < std::ssize(layout.shares[replica]); ++index) {
    const Share& share = layout.shares[replica][index];
    if (Command* command =
            append_for_share(program, emitter, CommandKind::squares, replica, stage, index)) {
      touch(command->reads, device, layout.gradients + share.begin * kFloat,
            (share.end - share.begin) * kFloat);
      command->writes = {squares_on(device, share.first_slice, share.slice_count),
                         emitter.workspace(device)};
    }
  }
  if (device != root && layout.slice_count > 0) {
    for (Command& command : emitter.copy(device, Lane::send, Payload::squares,
                                         squares_on(device, 0, layout.slice_count),
                                         squares_on(root, 0, layout.slice_count))) {
      command.stage = stage;
    }
  }
}

void add_up(Emitter& emitter, const Range& values, const Range& total) {
  Command& command = emitter.append(CommandKind::norm, total.device, Lane::compute, kNone);
  command.reads = {values};
  command.writes = {total, emitter.workspace(total.device)};
}

void update_share(const Program& program, Emitter& emitter, int replica, int stage, int index) {
  Command* command = append_for_share(program, emitter, CommandKind::update, replica, stage, index);
  if (command == nullptr) {
    return;
  }
  const int device = command->device();
  const StageLayout& layout = program.stages[stage];
  const Share& share = layout.shares[replica][index];
  command->reads.push_back(scalars_on(program, device));
  command->reads.push_back(squared_norm_on(program, device));
  command->writes = {flag_on(program, device), emitter.workspace(device)};
  const auto write = [&](std::int64_t flat, std::int64_t first, std::int64_t element) {
    touch(command->writes, device, flat == kNone ? kNone : flat + first * element,
          (share.end - share.begin) * element);
  };
  write(layout.weights, share.begin, kFloat);
  write(layout.gradients, share.begin, kFloat);
  write(layout.moments[0], share.first_moment, kFloat);
  write(layout.moments[1], share.first_moment, kFloat);
  write(layout.rounded_weights, share.begin, size_of(DType::bfloat16));
}

void refresh(const Program& program, Emitter& emitter, int replica, int stage) {
  const StageLayout& layout = program.stages[stage];
  const int device = program.device_of(replica, stage);
  Command& command = emitter.append(CommandKind::refresh, device, Lane::compute, stage);
  touch(command.reads, device, layout.weights, layout.parameters * kFloat);
  touch(command.writes, device, layout.gradients, layout.parameters * kFloat);
  touch(command.writes, device, layout.rounded_weights,
        layout.parameters * size_of(DType::bfloat16));
}

}  // namespace

void emit_clip(Program& program) {
  Emitter emitter(program, SegmentKind::clip);
  const int replicas = program.options.replicas;
  const DeviceLayout& first = program.layout_of(program.device_of(0, 0));
  for (int replica = 0; replica < replicas; ++replica) {
    for (int stage = 0; stage < program.graph.stages(); ++stage) {
      gather_squares(program, emitter, replica, stage);
    }
    const int root = program.device_of(replica, 0);
    add_up(emitter, range_at(root, first.squares, program.slice_count * kDouble),
           program.sharded() ? range_at(root, first.replica_squares + replica * kDouble, kDouble)
                             : squared_norm_on(program, root));
  }
  if (program.sharded()) {
    emitter.collective(0, Payload::norm, kNone, first.replica_squares, replicas * kDouble);
  }
  for (int replica = 0; replica < replicas; ++replica) {
    const int root = program.device_of(replica, 0);
    const Range total = squared_norm_on(program, root);
    if (program.sharded()) {
      add_up(emitter, range_at(root, first.replica_squares, replicas * kDouble), total);
    }
    for (int index = 0; index < program.devices_per_replica(); ++index) {
      const int device = replica * program.devices_per_replica() + index;
      if (device != root) {
        emitter.copy(device, Lane::receive, Payload::norm, total, squared_norm_on(program, device));
      }
    }
    // Every replica downloads the flag, because each process holds only some of the replicas.
    emitter.copy(root, Lane::download, Payload::norm, total, emitter.host_block(kDouble));
  }
}

void emit_update(Program& program) {
  Emitter emitter(program, SegmentKind::update);
  for (int device = 0; device < program.device_count(); ++device) {
    const Range scalars = scalars_on(program, device);
    emitter.copy(device, Lane::upload, Payload::scalars, emitter.host_block(scalars.bytes()),
                 scalars);
  }
  // From the last stage, whose gradients are reduced first. A bucket's weights are gathered while
  // the next bucket is updated.
  for (int stage = program.graph.stages() - 1; stage >= 0; --stage) {
    const StageLayout& layout = program.stages[stage];
    for (int index = 0; index < std::ssize(layout.shares[0]); ++index) {
      for (int replica = 0; replica < program.options.replicas; ++replica) {
        update_share(program, emitter, replica, stage, index);
      }
      if (program.sharded()) {
        emitter.exchange(stage, Payload::weights, layout.buckets[index]);
      }
    }
  }
  for (int replica = 0; program.sharded() && replica < program.options.replicas; ++replica) {
    for (int stage = program.graph.stages() - 1; stage >= 0; --stage) {
      if (!program.stages[stage].buckets.empty()) {
        refresh(program, emitter, replica, stage);
      }
    }
  }
  for (int device = 0; device < program.device_count(); ++device) {
    const Range flag = flag_on(program, device);
    emitter.copy(device, Lane::download, Payload::not_finite, flag,
                 emitter.host_block(flag.bytes()));
  }
}

}  // namespace millrace::planning
