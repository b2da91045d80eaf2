#pragma once

#include <deque>

#include <millrace/timeline.hpp>

#include "runtime/executor.hpp"

namespace millrace::training {

/// Brackets every command of the training segments with timing events, and keeps the latest steps.
///
/// Events of different GPUs cannot be compared. So each run starts by recording an anchor on an
/// idle stream of every GPU; those are reached at once, and are taken to be simultaneous. The
/// clocks of different processes are aligned afterwards: see `share_times`.
class Tracer final : public runtime::Observer {
 public:
  Tracer(const runtime::Resources& resources, int steps);

  void begin(planning::SegmentKind segment, std::int64_t step, double caller_seconds) override;
  void before(planning::SegmentKind segment, const planning::Command& command) override;
  void after(planning::SegmentKind segment, const planning::Command& command) override;

  /// The steps up to `last_step`, on the devices of `processes`, which are the job's or this one
  /// alone. Joint among those. All that was issued has ended.
  [[nodiscard]] std::vector<Timeline> timelines(std::int64_t last_step, const Processes& processes);

 private:
  using EventPointer = std::unique_ptr<core::Event>;

  struct Bracket {
    int device = 0;
    EventPointer begin;
    EventPointer end;
  };

  struct Run {
    planning::SegmentKind segment;
    std::int64_t step = 0;
    double caller_seconds = 0;
    std::vector<EventPointer> anchors;  ///< By clock.
    std::vector<Bracket> brackets;
    std::vector<std::pair<double, double>> times;  ///< Replaces the events once they have ended.
  };

  struct Clock {
    int device = 0;
    std::unique_ptr<core::Stream> stream;
  };

  EventPointer record(int device, core::Stream& stream);
  /// Reads the times of the runs that have ended, and forgets the steps that are too old.
  void harvest();
  void read_times(Run& run);
  /// The present time, on the clock of the runs' times.
  double now();

  const runtime::Resources& resources_;
  int steps_;
  std::vector<Clock> clocks_;
  std::vector<std::size_t> clock_of_;             ///< By device.
  std::vector<std::vector<EventPointer>> spare_;  ///< By device.
  std::deque<Run> runs_;
  std::size_t harvested_ = 0;
  std::size_t closed_ = 0;  ///< The brackets of the latest run that have their end.
  bool tracing_ = false;
  EventPointer last_anchor_;
  double last_anchor_time_ = 0;
};

}  // namespace millrace::training
