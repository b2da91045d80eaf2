#include "plan/predict/simulator.hpp"

#include <algorithm>

#include "plan/predict/recording.hpp"

namespace millrace::planning {

Timeline simulate(const Program& program, const CostModel& costs, int warm_up) {
  Recording recording(program);
  std::vector<double> free(static_cast<std::size_t>(program.device_count()) * kLanes, 0);
  std::vector<double> threads(program.device_count(), 0);
  const auto time = [&](Timed& entry) {
    double& host = threads[entry.command->device() / costs.devices_per_thread];
    host += costs.launch * (1 + entry.events_before / 3.0);
    entry.begin = std::max(host, free[entry.command->stream]);
    for (const int other : entry.awaited) {
      entry.begin = std::max(entry.begin, recording.entries()[other].end);
    }
    const Cost cost = costs.of(*entry.command);
    free[entry.command->stream] = entry.begin + cost.occupancy;
    entry.end = entry.begin + cost.occupancy + cost.latency;
    if (entry.previous != kNone) {  // What is in flight on one stream arrives in order.
      entry.end = std::max(entry.end, recording.entries()[entry.previous].end);
    }
  };
  const std::int64_t wanted = warm_up + 1;
  for (std::int64_t step = 1; step <= wanted + 1; ++step) {
    recording.play(SegmentKind::forward_backward, step, time);
    recording.play(SegmentKind::update, step, time);
  }
  Timeline timeline = std::move(make_timelines(recording, wanted, wanted).front());
  timeline.step = 0;
  timeline.start = 0;
  return timeline;
}

}  // namespace millrace::planning
