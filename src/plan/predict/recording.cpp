#include "plan/predict/recording.hpp"

#include <algorithm>
#include <span>
#include <utility>

namespace millrace::planning {

Recording::Recording(const Program& program, int first_replica, int replicas)
    : program_(program),
      first_device_(first_replica * program.devices_per_replica()),
      replicas_(replicas),
      last_(static_cast<std::size_t>(program.device_count()) * kLanes, kNone),
      awaited_(last_.size()),
      recorded_(program.event_count, kNone) {}

void Recording::play(SegmentKind segment, std::int64_t step,
                     const std::function<void(Timed&)>& time) {
  int events = 0;
  int parts = 0;
  for (const Command& command : program_.segment(segment).commands) {
    if (command.device() < first_device_ || command.device() >= first_device_ + device_count()) {
      continue;
    }
    if (command.kind == CommandKind::record || command.kind == CommandKind::wait) {
      ++events;
      if (command.kind == CommandKind::record) {
        recorded_[command.event] = last_[command.stream];
      } else if (recorded_[command.event] != kNone) {
        awaited_[command.stream].push_back(recorded_[command.event]);
      }
      continue;
    }
    entries_.push_back({segment, &command, step, last_[command.stream],
                        std::exchange(awaited_[command.stream], {}), std::exchange(events, 0)});
    last_[command.stream] = static_cast<int>(entries_.size()) - 1;
    if (!command.meets()) {
      time(entries_.back());
    } else if (++parts == (command.kind == CommandKind::collective ? replicas_ : 2)) {
      join_parts(entries_.size() - std::exchange(parts, 0), time);
    }
  }
}

void Recording::join_parts(std::size_t first, const std::function<void(Timed&)>& time) {
  const std::span<Timed> parts = std::span(entries_).subspan(first);
  // Only the entry that ends last can delay them, so every part awaits just that one.
  int latest = kNone;
  const auto consider = [&](int other) {
    if (other != kNone && (latest == kNone || entries_[other].end > entries_[latest].end)) {
      latest = other;
    }
  };
  for (const Timed& part : parts) {
    std::ranges::for_each(part.awaited, consider);
    consider(part.previous);
  }
  for (Timed& part : parts) {
    if (latest != kNone && latest != part.previous &&
        std::count(part.awaited.begin(), part.awaited.end(), latest) == 0) {
      part.awaited.push_back(latest);
    }
    time(part);
  }
  const auto earlier = [](const Timed& a, const Timed& b) { return a.begin < b.begin; };
  const double begin = std::max_element(parts.begin(), parts.end(), earlier)->begin;
  for (Timed& part : parts) {
    part.begin = std::min(begin, part.end);
  }
}

}  // namespace millrace::planning
