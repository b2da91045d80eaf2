#include "train/tracer.hpp"

#include <algorithm>

#include "plan/predict/recording.hpp"
#include "support/table.hpp"
#include "support/text.hpp"
#include "train/shared_times.hpp"

namespace millrace::training {

Tracer::Tracer(const runtime::Resources& resources, int steps)
    : resources_(resources),
      steps_(steps),
      clock_of_(resources.local().first_device),
      spare_(resources.local().end_device) {
  for (int device = resources.local().first_device; device < resources.local().end_device;
       ++device) {
    const auto shared = std::find_if(clocks_.begin(), clocks_.end(), [&](const Clock& clock) {
      // Devices that live in the host's memory also run on its clock.
      return resources.device(device).traits().host_memory ||
             &resources.device(clock.device) == &resources.device(device);
    });
    clock_of_.push_back(shared - clocks_.begin());
    if (shared == clocks_.end()) {
      clocks_.push_back({device, resources.device(device).create_stream(core::StreamRole::copy)});
    }
  }
}

Tracer::EventPointer Tracer::record(int device, core::Stream& stream) {
  EventPointer event;
  if (spare_[device].empty()) {
    event = resources_.device(device).create_event(core::EventKind::timing);
  } else {
    event = std::move(spare_[device].back());
    spare_[device].pop_back();
  }
  stream.record(*event);
  return event;
}

void Tracer::begin(planning::SegmentKind segment, std::int64_t step, double caller_seconds) {
  tracing_ = step > 0;
  if (!tracing_) {
    return;
  }
  harvest();
  runs_.push_back({segment, step, caller_seconds});
  closed_ = 0;
  for (const Clock& clock : clocks_) {
    runs_.back().anchors.push_back(record(clock.device, *clock.stream));
  }
}

void Tracer::before(planning::SegmentKind /*segment*/, const planning::Command& command) {
  if (tracing_) {
    runs_.back().brackets.push_back(
        {command.device(), record(command.device(), resources_.stream(command.stream))});
  }
}

void Tracer::after(planning::SegmentKind /*segment*/, const planning::Command& command) {
  if (tracing_) {
    runs_.back().brackets[closed_++].end =
        record(command.device(), resources_.stream(command.stream));
  }
}

void Tracer::read_times(Run& run) {
  // From anchor to anchor, because a GPU gives an interval as a float.
  if (last_anchor_) {
    last_anchor_time_ += run.anchors[0]->seconds_since(*last_anchor_);
  }
  for (Bracket& bracket : run.brackets) {
    core::Event& anchor = *run.anchors[clock_of_[bracket.device]];
    run.times.emplace_back(last_anchor_time_ + bracket.begin->seconds_since(anchor),
                           last_anchor_time_ + bracket.end->seconds_since(anchor));
    spare_[bracket.device].push_back(std::move(bracket.begin));
    spare_[bracket.device].push_back(std::move(bracket.end));
  }
  std::swap(last_anchor_, run.anchors[0]);
  for (std::size_t clock = 0; clock < clocks_.size(); ++clock) {
    if (run.anchors[clock]) {
      spare_[clocks_[clock].device].push_back(std::move(run.anchors[clock]));
    }
  }
  run.brackets = std::vector<Bracket>();
}

void Tracer::harvest() {
  const auto finished = [](const EventPointer& event) { return event->finished(); };
  for (; harvested_ < runs_.size(); ++harvested_) {
    Run& run = runs_[harvested_];
    // From the back, where a run that is still going shows at once.
    if (!std::all_of(run.brackets.rbegin(), run.brackets.rend(),
                     [&](const Bracket& bracket) { return finished(bracket.end); }) ||
        !std::all_of(run.anchors.begin(), run.anchors.end(), finished)) {
      break;
    }
    read_times(run);
  }
  // One step before the window says where that begins, and the latest may be incomplete.
  for (; harvested_ > 0 && runs_.front().step < runs_.back().step - steps_ - 1; --harvested_) {
    runs_.pop_front();
  }
}

double Tracer::now() {
  const EventPointer event = record(clocks_[0].device, *clocks_[0].stream);
  event->synchronize();
  return last_anchor_time_ + event->seconds_since(*last_anchor_);
}

std::vector<Timeline> Tracer::timelines(std::int64_t last_step, const Processes& processes) {
  for (const Clock& clock : clocks_) {
    clock.stream->synchronize();
  }
  harvest();
  if (runs_.empty()) {
    return {};
  }
  std::vector<double> own;
  for (const Run& run : runs_) {
    for (const auto& [begin, end] : run.times) {
      own.insert(own.end(), {begin, end, run.caller_seconds});
    }
  }
  const SharedTimes shared = share_times(processes, own, [&] { return now(); });
  const runtime::LocalPart& local = resources_.local();
  const bool joint = processes.size() > 1;
  planning::Recording recording(resources_.program(), joint ? 0 : local.first_replica,
                                joint ? resources_.program().options.replicas : local.replicas());
  std::vector<std::size_t> read(processes.size(), 0);
  for (const Run& run : runs_) {
    recording.play(run.segment, run.step, [&](planning::Timed& entry) {
      const int rank = joint ? local.ranks[entry.command->device()] : 0;
      const auto next = [&] { return shared.values[rank].at(read[rank]++); };
      entry.begin = next() + shared.offsets[rank];
      entry.end = next() + shared.offsets[rank];
      const double caller_seconds = next();
      const bool first_of_batch =
          entry.command->lane() == planning::Lane::upload && entry.command->micro_batch == 0;
      entry.late_data = first_of_batch ? caller_seconds : 0;
    });
  }
  std::vector<Timeline> timelines = planning::make_timelines(
      recording, std::max(runs_.front().step, last_step - steps_ + 1), last_step);
  for (Timeline& timeline : timelines) {
    timeline.measured = true;
    timeline.source =
        fmt::format("device events on {}", resources_.first_device().info().description);
    if (joint) {
      timeline.clock_error = shared.error_at(timeline.start);
      timeline.source += fmt::format(", on the clocks of {} processes, aligned to within {}",
                                     processes.size(), support::seconds_text(timeline.clock_error));
    }
  }
  return timelines;
}

}  // namespace millrace::training
