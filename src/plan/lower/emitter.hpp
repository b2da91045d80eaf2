#pragma once

#include "plan/program.hpp"

namespace millrace::planning {

/// One micro-batch on one stage of one replica.
struct Visit {
  int replica = 0;
  int stage = 0;
  int micro_batch = 0;
  Rows rows;
  SlotPair slot_pair;
};

constexpr std::int64_t kFloat = sizeof(float);
constexpr std::int64_t kDouble = sizeof(double);

inline Range range_at(int device, std::int64_t offset, std::int64_t bytes) {
  return {device, offset, offset + bytes};
}

/// Adds a range to the list, unless it is empty or the plan has no such buffer.
inline void touch(std::vector<Range>& ranges, int device, std::int64_t offset, std::int64_t bytes) {
  if (offset != kNone && bytes > 0) {
    ranges.push_back(range_at(device, offset, bytes));
  }
}

/// Appends commands to one segment, each with the ranges that it touches.
class Emitter {
 public:
  Emitter(Program& program, SegmentKind kind);

  /// Instructions from `first` up to `end`, or all of the phase. An empty run emits nothing.
  void compute(const Visit& visit, Phase phase, int first = 0, int end = kNone);
  void uploads(const Visit& visit);
  void downloads(const Visit& visit);
  /// `visit` is on the later of the two stages. `other_slots` are the micro-batch's on the earlier.
  void transfer(const Visit& visit, const Transfer& transfer, SlotPair other_slots);
  /// Every replica's part of a collective over a bucket's gradients or weights.
  void exchange(int stage, Payload payload, const Bucket& bucket);
  /// Likewise over the table that the first half of a pass wrote. All replicas have `visit`'s
  /// slots.
  void exchange(const Visit& visit, Phase phase, const Instruction& first_half);

  // Single commands and ranges, from which those above and the optimizer's segments are built.
  void collective(int stage, Payload payload, int node, std::int64_t offset, std::int64_t bytes);
  Command& append(CommandKind kind, int device, Lane lane, int stage);
  /// A copy on that device's lane or, between processes, a message. Returns its commands.
  std::span<Command> copy(int device, Lane lane, Payload payload, const Range& from,
                          const Range& to);
  Range host_block(std::int64_t bytes);
  [[nodiscard]] Range workspace(int device) const;

 private:
  /// What a run of instructions touches, apart from the space that it shares with all others.
  struct Footprint {
    std::vector<int> ports_read;
    std::vector<int> ports_written;
    std::int64_t gradients_begin = 0;
    std::int64_t gradients_end = 0;
  };

  [[nodiscard]] Footprint footprint(int stage, Phase phase, int first, int end) const;
  [[nodiscard]] Range port(const Visit& visit, int buffer) const;
  void copy(const Visit& visit, Lane lane, Payload payload, int node, const Range& from,
            const Range& to);

  const Program& program_;
  SegmentKind kind_;
  Segment& segment_;
  std::vector<std::array<Footprint, 3>> whole_phases_;  ///< Per stage.
};

}  // namespace millrace::planning
