// Plays every ordered pair of segments with vector clocks. Pairs suffice: a segment that runs in
// between records only its own events, so the later one's waits still bind to the earlier one, or
// to a newer run of it that follows it in the same streams. Collectives and messages are not
// counted as order.

#include <algorithm>
#include <map>
#include <memory>

#include "plan/verify/verify.hpp"
#include "support/text.hpp"

namespace millrace::planning {
namespace {

struct Access {
  const Command* command = nullptr;
  SegmentKind segment = SegmentKind::forward_backward;
  int tick = 0;  ///< Counts the commands played.
};

/// The latest accesses to a run of bytes, which reaches from its key in the map to the next key.
struct History {
  Access write;
  std::vector<Access> reads;
};

using Clock = std::vector<int>;

class Playback {
 public:
  explicit Playback(const Program& program)
      : program_(&program),
        width_(static_cast<std::size_t>(program.devices_per_replica()) * kLanes),
        streams_(static_cast<std::size_t>(program.device_count()) * kLanes, Clock(width_, 0)),
        events_(program.event_count),
        memories_(program.device_count(), {{0, History{}}}) {}

  void play(SegmentKind segment) {
    run_start_ = tick_;
    for (const Command& command : program_->segment(segment).commands) {
      Clock& clock = streams_[command.stream];
      if (command.kind == CommandKind::record) {
        events_[command.event] = std::make_shared<const Clock>(clock);
      } else if (command.kind == CommandKind::wait) {
        if (const std::shared_ptr<const Clock>& recorded = events_[command.event]) {
          std::transform(clock.begin(), clock.end(), recorded->begin(), clock.begin(),
                         [](int own, int other) { return std::max(own, other); });
        }
      } else {
        const Access access{&command, segment, ++tick_};
        clock[command.stream % width_] = tick_;
        for (const Range& range : command.reads) {
          touch(access, range, false);
        }
        for (const Range& range : command.writes) {
          touch(access, range, true);
        }
      }
    }
  }

 private:
  using Memory = std::map<std::int64_t, History>;

  static Memory::iterator split(Memory& memory, std::int64_t offset) {
    const auto holder = std::prev(memory.upper_bound(offset));
    return holder->first == offset ? holder
                                   : memory.emplace_hint(std::next(holder), offset, holder->second);
  }

  void require_after(const Access& now, const Access& before) const {
    if (before.command != nullptr &&
        streams_[now.command->stream][before.command->stream % width_] < before.tick) {
      reject(*program_, now.segment, *now.command,
             fmt::format("races with '{}' of the {} segment",
                         describe(*program_, before.segment, *before.command),
                         segment_name(before.segment)));
    }
  }

  void require_own_tensor(const Access& now, const Access& write) const {
    if (write.tick <= run_start_ || write.command->micro_batch != now.command->micro_batch) {
      reject(*program_, now.segment, *now.command,
             "reads a tensor that its own micro-batch did not write last");
    }
  }

  void touch(const Access& access, const Range& range, bool writes) {
    if (range.device == kHost) {
      return;
    }
    Memory& memory = memories_[range.device];
    const bool activation = range.begin >= program_->layout_of(range.device).activations;
    const auto end = split(memory, range.end);
    for (auto piece = split(memory, range.begin); piece != end; ++piece) {
      History& history = piece->second;
      require_after(access, history.write);
      if (writes) {
        for (const Access& read : history.reads) {
          require_after(access, read);
        }
        history.reads.clear();
        history.write = access;
        continue;
      }
      if (activation) {
        require_own_tensor(access, history.write);
      }
      std::erase_if(history.reads, [&](const Access& read) {
        return read.command->stream == access.command->stream;
      });
      history.reads.push_back(access);
    }
  }

  const Program* program_;
  std::size_t width_;  ///< A clock covers the streams of one replica.
  std::vector<Clock> streams_;
  std::vector<std::shared_ptr<const Clock>> events_;
  std::vector<Memory> memories_;
  int tick_ = 0;
  int run_start_ = 0;
};

void check_host_ranges(const Program& program, SegmentKind kind) {
  std::map<std::int64_t, std::int64_t> begin_by_end;
  for (const Command& command : program.segment(kind).commands) {
    for (const auto* ranges : {&command.reads, &command.writes}) {
      for (const Range& range : *ranges) {
        if (range.device != kHost) {
          continue;
        }
        const auto next = begin_by_end.upper_bound(range.begin);
        if (next != begin_by_end.end() && next->second < range.end) {
          reject(program, kind, command, "shares host memory with another copy");
        }
        begin_by_end[range.end] = range.begin;
      }
    }
  }
}

}  // namespace

void verify_order(const Program& program) {
  for (int first = 0; first < kSegments; ++first) {
    if (program.segments[first].commands.empty()) {
      continue;
    }
    check_host_ranges(program, static_cast<SegmentKind>(first));
    Playback after_first(program);
    after_first.play(static_cast<SegmentKind>(first));
    for (int second = 0; second < kSegments; ++second) {
      if (!program.segments[second].commands.empty()) {
        Playback(after_first).play(static_cast<SegmentKind>(second));
      }
    }
  }
}

}  // namespace millrace::planning
