#pragma once

// A training step as plain data: all that the executor runs and the verifier checks.

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <millrace/plan.hpp>

#include "core/device.hpp"
#include "plan/lower/code.hpp"
#include "plan/rows.hpp"
#include "plan/schedule/built_in.hpp"

namespace millrace::planning {

/// The streams of one entry of the device list. Both directions of a hand-over between stages use
/// the later stage's streams, so each stream's order is that device's own and no copy queues behind
/// one that is needed later. All that passes between processes takes the communication stream.
enum class Lane : std::uint8_t { compute, upload, download, receive, send, communication };
constexpr int kLanes = 6;

constexpr int stream_of(int device, Lane lane) {
  return device * kLanes + static_cast<int>(lane);
}

/// In place of a device: the pinned block that each run of a segment has to itself.
constexpr int kHost = -1;

struct Range {
  int device = 0;
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t bytes() const { return end - begin; }
};

enum class CommandKind : std::uint8_t {
  compute,  ///< A run of a stage's instructions.
  squares,  ///< The sums of squares of the gradient slices in a share.
  norm,     ///< Adds those sums over the whole model, for clipping.
  refresh,  ///< After a sharded update: clears the stage's gradients, and rounds its weights.
  update,   ///< The optimizer, on a share.
  copy,     ///< From reads[0] to writes[0], of which one may be on the host.
  /// One rank's part of a collective (see `exchange_of`), in place on writes[0]. The ranks' parts
  /// are adjacent, in rank order.
  collective,
  /// The two ends of a message, which is a copy between processes: from reads[0] of the send to
  /// writes[0] of the receive. The receive follows the send directly.
  send,
  receive,
  record,
  wait,
};

/// What a copy, a message or a collective carries.
enum class Payload : std::uint8_t {
  none,
  field,
  random_key,
  activation,
  gradient,
  scores,
  output,
  bucket,
  weights,
  squares,
  norm,
  scalars,
  not_finite,
  piece_sums,  ///< Of a batch norm whose runs span replicas.
  running_statistics,
};

/// Which of its stage's slots and holds a micro-batch has.
struct SlotPair {
  int slot = 0;
  int hold = 0;
};

struct Command {
  CommandKind kind = CommandKind::compute;
  int stream = 0;
  std::vector<Range> reads;
  std::vector<Range> writes;

  int stage = kNone;
  int micro_batch = kNone;
  Rows rows;
  SlotPair slot_pair;

  Phase phase = Phase::forward;
  int first_instruction = 0;
  int end_instruction = 0;
  int share = 0;  ///< Among those of its stage and replica.

  Payload payload = Payload::none;
  int node = kNone;  ///< Whose value or gradient is copied.
  int peer = kNone;  ///< The device at a message's other end.

  int event = kNone;
  /// The wait is for an earlier run of the event's segment, and is left out if there was none.
  bool earlier_run = false;

  [[nodiscard]] int device() const { return stream / kLanes; }
  [[nodiscard]] Lane lane() const { return static_cast<Lane>(stream % kLanes); }
  [[nodiscard]] bool runs_kernels() const { return kind <= CommandKind::update; }
  /// Whether it can end only together with commands of other devices.
  [[nodiscard]] bool meets() const {
    return kind >= CommandKind::collective && kind <= CommandKind::receive;
  }
  /// On its own device, of a collective or one end of a message.
  [[nodiscard]] const Range& buffer() const {
    return kind == CommandKind::send ? reads[0] : writes[0];
  }
};

/// Segments may follow each other in any order. Those that a plan does not need are empty.
enum class SegmentKind : std::uint8_t {
  forward_backward,  ///< All passes of a step, with the all-reduce overlapping them.
  accumulate,        ///< The same passes without the all-reduce.
  reduce,
  clip,
  update,
  evaluate,  ///< One micro-batch on each replica.
};
constexpr int kSegments = 6;

struct Segment {
  std::vector<Command> commands;  ///< In the order of issue, which is a valid serial order.
  std::int64_t host_bytes = 0;
};

/// Where one kind of run keeps a stage's tensors in the device's arena.
struct ActivationLayout {
  std::int64_t first_slot = 0;
  std::int64_t first_hold = 0;
  std::int64_t scratch = 0;
};

/// Part of a stage's flat gradients, final once the instructions before `end_instruction` have run.
struct Bucket {
  int end_instruction = 0;
  int first_node = 0;
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

/// Elements of a stage's flat buffers that one replica updates with one launch: all of them, or
/// with a sharded optimizer its part of one bucket.
struct Share {
  std::int64_t begin = 0;
  std::int64_t end = 0;
  std::int64_t first_moment = 0;  ///< Where its elements start among the moments.
  std::int64_t first_slice = 0;   ///< In the stage's table. Their offsets count from `begin`.
  std::int64_t slice_count = 0;
};

/// Byte offsets in the device's arena, or kNone. The flat buffers have `parameters` elements, but
/// for the moments, which hold the replica's shares alone.
struct StageLayout {
  int device = 0;  ///< Within the replica.
  int slots = 1;
  int holds = 1;
  std::int64_t parameters = 0;
  std::int64_t weights = kNone;
  std::int64_t rounded_weights = kNone;
  std::int64_t gradients = kNone;
  std::array<std::int64_t, 2> moments{kNone, kNone};
  std::int64_t statistic_elements = 0;
  /// Those of the layers that take statistics, which come first.
  std::int64_t tracked_elements = 0;
  std::int64_t statistics = kNone;
  std::int64_t first_slice = 0;  ///< Among the whole model's.
  std::int64_t slice_count = 0;  ///< The most that any replica has.
  std::int64_t slices = kNone;
  std::vector<Bucket> buckets;  ///< In the order in which the last backward pass completes them.
  std::vector<std::vector<Share>> shares;  ///< By replica.
  ActivationLayout training;
  ActivationLayout evaluation;  ///< Reuses the space of `training`.
};

/// Element offsets in its stage's flat buffers.
struct NodeLayout {
  std::vector<std::int64_t> parameters;
  std::vector<std::int64_t> statistics;
};

/// Byte offsets. The arena holds the lasting state, then the workspace, then the activations.
struct DeviceLayout {
  std::int64_t scalars = 0;
  std::int64_t not_finite = 0;
  std::int64_t squared_norm = 0;
  std::int64_t squares = 0;          ///< One double for each of the whole model's slices.
  std::int64_t replica_squares = 0;  ///< One double for each replica's shares.
  std::int64_t workspace = 0;
  std::int64_t activations = 0;
  DeviceMemory memory;
};

struct Program {
  PlanOptions options;
  nn::Network network;
  StageGraph graph;
  std::vector<std::vector<Rows>> rows;  ///< By replica, as are the schedules.
  std::vector<Schedule> schedules;
  std::vector<StageCode> training;  ///< Per stage. Empty in a plan for inference.
  std::vector<StageCode> evaluation;

  // Every replica has the same layout.
  std::vector<StageLayout> stages;
  std::vector<NodeLayout> nodes;
  std::vector<DeviceLayout> devices;
  std::int64_t slice_count = 0;
  std::int64_t branch_bytes = 0;  ///< See core::OpsOptions. It follows each device's workspace.

  std::array<Segment, kSegments> segments;
  int event_count = 0;

  [[nodiscard]] int devices_per_replica() const { return static_cast<int>(devices.size()); }
  [[nodiscard]] int device_count() const { return options.replicas * devices_per_replica(); }
  [[nodiscard]] std::int64_t workspace_bytes() const {
    return options.workspace_bytes + branch_bytes;
  }
  [[nodiscard]] bool sharded() const { return options.shard_optimizer && options.replicas > 1; }
  [[nodiscard]] bool splits_replicas() const { return options.processes_per_replica > 1; }
  /// How many of a replica's devices one process holds.
  [[nodiscard]] int part_width() const {
    return devices_per_replica() / options.processes_per_replica;
  }
  /// Whether two devices of one replica are in different processes.
  [[nodiscard]] bool apart(int one, int other) const {
    return one / part_width() != other / part_width();
  }
  /// A device's place when the processes' device lists are joined in the order of their ranks.
  [[nodiscard]] int seat_of(int device) const;
  /// The number of commands from this one on that run as one: all the parts of a collective, both
  /// ends of a message, or else 1.
  [[nodiscard]] int parts_of(const Command& first) const {
    return first.kind == CommandKind::collective ? options.replicas
           : first.kind == CommandKind::send     ? 2
                                                 : 1;
  }
  /// Whether batch norm's runs span replicas.
  [[nodiscard]] bool shares_runs() const { return rows[0][0].runs.ranks > 1; }
  /// Whether replicas that hold whole runs add up their running statistics after each batch.
  [[nodiscard]] bool adds_statistics() const { return rows[0].back().runs.later_runs > 0; }
  /// How many runs replica 0's running statistics take in from each batch.
  [[nodiscard]] std::int64_t runs_per_batch() const;
  /// The entry of the device list that runs a stage.
  [[nodiscard]] int device_of(int replica, int stage) const {
    return replica * devices_per_replica() + stages[stage].device;
  }
  [[nodiscard]] const DeviceLayout& layout_of(int device) const {
    return devices[device % devices_per_replica()];
  }
  [[nodiscard]] const Share& share_of(const Command& command) const {
    return stages[command.stage].shares[command.device() / devices_per_replica()][command.share];
  }
  [[nodiscard]] std::int64_t largest_rows() const { return rows[0][0].count; }
  [[nodiscard]] Segment& segment(SegmentKind kind) {
    return segments[static_cast<std::size_t>(kind)];
  }
  [[nodiscard]] const Segment& segment(SegmentKind kind) const {
    return segments[static_cast<std::size_t>(kind)];
  }
  [[nodiscard]] const StageCode& code(SegmentKind kind, int stage) const {
    return (kind == SegmentKind::evaluate ? evaluation : training)[stage];
  }
  /// What a compute command runs. Other commands have no instructions.
  [[nodiscard]] std::span<const Instruction> instructions(SegmentKind kind,
                                                          const Command& command) const;
  [[nodiscard]] const ActivationLayout& activations(SegmentKind kind, int stage) const {
    return kind == SegmentKind::evaluate ? stages[stage].evaluation : stages[stage].training;
  }
  /// Where a stage's buffer lies in the arena.
  [[nodiscard]] std::int64_t address(SegmentKind kind, int stage, SlotPair slot_pair,
                                     int buffer) const;
};

core::Exchange exchange_of(const Program& program, const Command& collective);

/// The schedule's action that a compute command belongs to. Where a stage runs its weight gradients
/// apart, a whole backward action shows as an input gradient and then a weight gradient.
Action action_of(const Program& program, SegmentKind segment, const Command& command);

/// "gradient of layer2.3.bn3": what a copy or a collective carries.
std::string describe_payload(const Program& program, const Command& command);
/// "2F7", "images [3]": for messages and profilers.
std::string describe(const Program& program, SegmentKind segment, const Command& command);
std::string segment_name(SegmentKind kind);

}  // namespace millrace::planning
