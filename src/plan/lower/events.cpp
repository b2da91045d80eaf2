// Derives the events from the ranges that commands read and write.
//
// Within a segment a command waits for the latest earlier commands that conflict with it. Its first
// accesses also wait for the last conflicting ones of every segment's latest run, its own included.
// Older runs lie before those in the same streams, so segments may follow each other in any order.

#include <algorithm>
#include <map>
#include <tuple>

#include "plan/lower/lowering.hpp"

namespace millrace::planning {
namespace {

/// The arenas, divided at both ends of every range.
class Cells {
 public:
  explicit Cells(const Program& program) : ends_(program.device_count()) {
    for (const Segment& segment : program.segments) {
      for (const Command& command : segment.commands) {
        for (const auto* ranges : {&command.reads, &command.writes}) {
          for (const Range& range : *ranges) {
            if (range.device != kHost) {
              ends_[range.device].insert(ends_[range.device].end(), {range.begin, range.end});
            }
          }
        }
      }
    }
    for (std::vector<std::int64_t>& ends : ends_) {
      std::ranges::sort(ends);
      ends = {ends.begin(), std::unique(ends.begin(), ends.end())};
      first_cells_.push_back(first_cells_.back() + static_cast<int>(ends.size()));
    }
  }

  [[nodiscard]] std::size_t size() const { return first_cells_.back(); }

  /// Calls visit(cell, writes) for each cell that the command touches.
  template <typename Visit>
  void for_each(const Command& command, Visit visit) const {
    for (const bool writes : {false, true}) {
      for (const Range& range : writes ? command.writes : command.reads) {
        if (range.device != kHost) {
          const std::vector<std::int64_t>& ends = ends_[range.device];
          for (auto cell = std::ranges::lower_bound(ends, range.begin); *cell < range.end; ++cell) {
            visit(first_cells_[range.device] + static_cast<int>(cell - ends.begin()), writes);
          }
        }
      }
    }
  }

 private:
  std::vector<std::vector<std::int64_t>> ends_;  ///< By device, as is the next.
  std::vector<int> first_cells_{0};
};

/// The commands of one segment that last used a cell.
struct Users {
  int writer = kNone;
  std::vector<int> readers;  ///< Since the writer: the latest of each stream.

  void collect_conflicts(bool writes, std::vector<int>& conflicts) const {
    if (writer != kNone) {
      conflicts.push_back(writer);
    }
    if (writes) {
      conflicts.insert(conflicts.end(), readers.begin(), readers.end());
    }
  }
};

struct Dependency {
  int segment = 0;
  int command = 0;
  bool earlier_run = false;
};

struct FirstAccess {
  int cell = 0;
  bool writes = false;
};

class EventPlanner {
 public:
  explicit EventPlanner(Program& program) : program_(program), cells_(program) {
    for (int segment = 0; segment < kSegments; ++segment) {
      order_within(segment);
    }
    for (int segment = 0; segment < kSegments; ++segment) {
      for (int earlier = 0; earlier < kSegments; ++earlier) {
        order_after(segment, earlier);
      }
    }
  }

  void rewrite() {
    for (int segment = 0; segment < kSegments; ++segment) {
      std::vector<Command>& commands = program_.segments[segment].commands;
      std::vector<Command> result;
      result.reserve(3 * commands.size());
      // Parts that run as one stay adjacent: all their waits first, and their records last.
      for (std::size_t first = 0, end = 0; first < commands.size(); first = end) {
        end = first + program_.parts_of(commands[first]);
        for (std::size_t i = first; i < end; ++i) {
          for (const Dependency& on : waits_[segment][i]) {
            result.push_back({.kind = CommandKind::wait,
                              .stream = commands[i].stream,
                              .event = events_[on.segment][on.command],
                              .earlier_run = on.earlier_run});
          }
        }
        const std::size_t moved = result.size();
        std::move(commands.data() + first, commands.data() + end, std::back_inserter(result));
        for (std::size_t i = first; i < end; ++i) {
          if (events_[segment][i] != kNone) {
            result.push_back({.kind = CommandKind::record,
                              .stream = result[moved + i - first].stream,
                              .event = events_[segment][i]});
          }
        }
      }
      commands = std::move(result);
    }
  }

 private:
  void add_wait(int segment, int command, const Dependency& on) {
    int& event = events_[on.segment][on.command];
    event = event == kNone ? program_.event_count++ : event;
    waits_[segment][command].push_back(on);
  }

  void note_use(int segment, int index) {
    const std::vector<Command>& commands = program_.segments[segment].commands;
    cells_.for_each(commands[index], [&](int cell, bool writes) {
      Users& users = users_[segment][cell];
      std::erase_if(users.readers, [&](int reader) {
        return writes || commands[reader].stream == commands[index].stream;
      });
      if (writes) {
        users.writer = index;
      } else {
        users.readers.push_back(index);
      }
    });
  }

  /// A command's clock holds, for each stream of its replica, the latest command known to precede
  /// it. A conflict that the clock already covers needs no wait.
  void order_within(int segment) {
    const std::vector<Command>& commands = program_.segments[segment].commands;
    const std::size_t width = static_cast<std::size_t>(program_.devices_per_replica()) * kLanes;
    users_[segment].resize(cells_.size());
    waits_[segment].resize(commands.size());
    first_accesses_[segment].resize(commands.size());
    events_[segment].assign(commands.size(), kNone);
    std::vector<int> clocks(commands.size() * width, kNone);
    std::vector<int> latest(static_cast<std::size_t>(program_.device_count()) * kLanes, kNone);
    std::vector<int> conflicts;
    for (int index = 0; index < std::ssize(commands); ++index) {
      const int stream = commands[index].stream;
      conflicts.clear();
      cells_.for_each(commands[index], [&](int cell, bool writes) {
        const Users& users = users_[segment][cell];
        users.collect_conflicts(writes, conflicts);
        if (users.writer == kNone) {
          first_accesses_[segment][index].push_back({cell, writes});
        }
      });
      int* clock = &clocks[index * width];
      if (latest[stream] != kNone) {
        std::copy_n(&clocks[latest[stream] * width], width, clock);
      }
      std::sort(conflicts.rbegin(), conflicts.rend());
      for (const int other : conflicts) {
        if (clock[commands[other].stream % width] < other) {
          add_wait(segment, index, {segment, other, false});
          std::transform(clock, clock + width, &clocks[other * width], clock,
                         [](int a, int b) { return std::max(a, b); });
        }
      }
      clock[stream % width] = latest[stream] = index;
      note_use(segment, index);
    }
  }

  void order_after(int segment, int earlier) {
    const std::vector<Command>& commands = program_.segments[segment].commands;
    const std::vector<Command>& before = program_.segments[earlier].commands;
    std::map<std::pair<int, int>, int> awaited;  // By waiting and awaited stream.
    std::vector<int> conflicts;
    for (int index = 0; index < std::ssize(commands); ++index) {
      conflicts.clear();
      for (const FirstAccess& access : first_accesses_[segment][index]) {
        users_[earlier][access.cell].collect_conflicts(access.writes, conflicts);
      }
      std::sort(conflicts.rbegin(), conflicts.rend());
      for (const int other : conflicts) {
        const int stream = commands[index].stream;
        if (before[other].stream == stream || (earlier == segment && other < index)) {
          continue;
        }
        int& known = awaited.try_emplace({stream, before[other].stream}, kNone).first->second;
        if (known < other) {
          known = other;
          add_wait(segment, index, {earlier, other, true});
        }
      }
    }
  }

  template <typename T>
  using PerSegment = std::array<std::vector<T>, kSegments>;

  Program& program_;
  Cells cells_;
  PerSegment<Users> users_;  ///< Indexed by cell. The other tables are indexed by command.
  PerSegment<std::vector<FirstAccess>> first_accesses_;
  PerSegment<std::vector<Dependency>> waits_;
  PerSegment<int> events_;
};

}  // namespace

void insert_events(Program& program) {
  EventPlanner(program).rewrite();
}

}  // namespace millrace::planning
