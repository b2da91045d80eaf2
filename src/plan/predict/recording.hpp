#pragma once

// Runs of segments as a graph of timed commands. The simulator computes the times and the tracer
// measures them; both then get their timelines from the same code.

#include <functional>
#include <vector>

#include <millrace/timeline.hpp>

#include "plan/program.hpp"

namespace millrace::planning {

/// A command other than a record or a wait.
struct Timed {
  SegmentKind segment = SegmentKind::forward_backward;
  const Command* command = nullptr;
  std::int64_t step = 0;
  int previous = kNone;      ///< The entry before it on its stream.
  std::vector<int> awaited;  ///< Entries of other streams that it, or any of its parts, awaits.
  int events_before = 0;     ///< The records and waits issued since the command before.
  double begin = 0;
  double end = 0;
  double late_data = 0;  ///< For an upload, how long the caller took to bring the batch.
};

class Recording {
 public:
  explicit Recording(const Program& program) : Recording(program, 0, program.options.replicas) {}
  /// Records only some of the replicas. The timelines number those devices from 0.
  Recording(const Program& program, int first_replica, int replicas);

  /// Appends one run, and calls `time` on each new entry in the order of issue. The parts of a
  /// collective or a message then all begin when the last of them does.
  void play(SegmentKind segment, std::int64_t step, const std::function<void(Timed&)>& time);

  [[nodiscard]] const Program& program() const { return program_; }
  [[nodiscard]] int first_device() const { return first_device_; }
  [[nodiscard]] int device_count() const { return replicas_ * program_.devices_per_replica(); }
  [[nodiscard]] const std::vector<Timed>& entries() const { return entries_; }

 private:
  void join_parts(std::size_t first, const std::function<void(Timed&)>& time);

  const Program& program_;
  int first_device_;
  int replicas_;
  std::vector<Timed> entries_;
  std::vector<int> last_;                  ///< By stream.
  std::vector<std::vector<int>> awaited_;  ///< By stream: what its next command waits for.
  std::vector<int> recorded_;              ///< By event.
};

/// One timeline for each step from `first_step` to `last_step`. The steps around them give the
/// work that overlaps.
std::vector<Timeline> make_timelines(const Recording& recording, std::int64_t first_step,
                                     std::int64_t last_step);

}  // namespace millrace::planning
