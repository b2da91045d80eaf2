// Explains every moment of every compute stream.
//
// A gap before a command is explained by walking back along what that command waited for: while a
// copy or a collective on that path ran, it was exposed; while another device computed, there was a
// bubble; and where a command could have begun but had not, the host was late.

#include <algorithm>
#include <limits>
#include <map>

#include "plan/predict/recording.hpp"

namespace millrace {

double Timeline::bubble_fraction() const {
  double busy = 0;
  for (const Breakdown& device : devices) {
    busy += device.busy();
  }
  const double all = step_seconds * static_cast<double>(devices.size());
  return all > 0 ? std::max(0.0, 1 - busy / all) : 0;
}

namespace planning {
namespace {

using Part = double Breakdown::*;

struct Interval {
  double begin = 0;
  double end = 0;
  Part part = nullptr;
};

Activity activity_of(const Program& program, const Timed& entry) {
  const Command& command = *entry.command;
  if (command.kind == CommandKind::compute) {
    constexpr std::array kByAction{Activity::forward, Activity::backward, Activity::input_gradient,
                                   Activity::weight_gradient};
    return kByAction[static_cast<std::size_t>(action_of(program, entry.segment, command).kind)];
  }
  if (command.runs_kernels()) {
    return Activity::optimizer;
  }
  if (command.kind == CommandKind::collective) {
    return Activity::all_reduce;
  }
  return command.meets()                     ? Activity::transfer
         : command.reads[0].device == kHost  ? Activity::upload
         : command.writes[0].device == kHost ? Activity::download
                                             : Activity::transfer;
}

bool feeds(const Command& producer, const Command& consumer) {
  const std::vector<Range>& inputs =
      consumer.kind == CommandKind::collective || producer.kind == CommandKind::collective
          ? consumer.writes
          : consumer.reads;
  return std::any_of(producer.writes.begin(), producer.writes.end(), [&](const Range& written) {
    return std::any_of(inputs.begin(), inputs.end(), [&](const Range& read) {
      return read.device == written.device && read.begin < written.end && written.begin < read.end;
    });
  });
}

class Explanation {
 public:
  explicit Explanation(const Recording& recording)
      : program_(recording.program()),
        entries_(recording.entries()),
        first_device_(recording.first_device()),
        intervals_(recording.device_count()),
        exposed_(entries_.size(), 0) {
    for (const Timed& entry : entries_) {
      origin_ = std::min(origin_, entry.begin);
      if (entry.command->runs_kernels()) {
        double& end = step_ends_.try_emplace(entry.step, entry.end).first->second;
        end = std::max(end, entry.end);
      }
    }
    std::vector<double> free(intervals_.size(), origin_);
    for (const Timed& entry : entries_) {
      if (entry.command->runs_kernels()) {
        const int device = listed(entry.command->device());
        explain_gap(device, free[device], entry);
        const double begin = std::max(entry.begin, free[device]);
        free[device] = std::max(entry.end, begin);
        add(device, begin, free[device],
            entry.command->kind != CommandKind::compute ? &Breakdown::optimizer
            : entry.command->phase == Phase::forward    ? &Breakdown::forward
                                                        : &Breakdown::backward);
      }
    }
    for (std::size_t device = 0; device < free.size(); ++device) {
      add(static_cast<int>(device), free[device], kNever, &Breakdown::bubble);
    }
  }

  [[nodiscard]] Timeline timeline(std::int64_t step) const {
    const auto own = step_ends_.find(step);
    Timeline result{.step = step};
    result.start = own == step_ends_.begin() ? origin_ : std::prev(own)->second;
    result.step_seconds = own->second - result.start;
    for (const std::vector<Interval>& intervals : intervals_) {
      Breakdown& parts = result.devices.emplace_back();
      for (const Interval& interval : intervals) {
        parts.*interval.part += std::max(
            0.0, std::min(interval.end, own->second) - std::max(interval.begin, result.start));
      }
    }
    // A step's entries are adjacent.
    const auto in_step = [&](const Timed& entry) { return entry.step == step; };
    const auto first = std::find_if(entries_.begin(), entries_.end(), in_step) - entries_.begin();
    // A message is one span, on the stream that receives it.
    std::vector<int> span_of;
    for (auto index = first; index < std::ssize(entries_) && in_step(entries_[index]); ++index) {
      span_of.push_back(static_cast<int>(result.spans.size()));
      if (entries_[index].command->kind != CommandKind::send) {
        Span& added = result.spans.emplace_back(span(static_cast<int>(index), result.start));
        std::erase_if(added.producers, [&](int entry) { return entry < first; });
        for (int& producer : added.producers) {
          producer = span_of[producer - first];
        }
      }
    }
    return result;
  }

 private:
  static constexpr double kNever = std::numeric_limits<double>::infinity();

  /// A device's place among the recorded ones.
  [[nodiscard]] int listed(int device) const {
    return device == kHost ? kHost : device - first_device_;
  }

  void add(int device, double begin, double end, Part part) {
    if (end > begin) {
      intervals_[device].push_back({begin, end, part});
    }
  }

  [[nodiscard]] int last_to_end(const Timed& entry) const {
    int latest = entry.previous;
    for (const int other : entry.awaited) {
      latest = latest == kNone || entries_[other].end > entries_[latest].end ? other : latest;
    }
    return latest;
  }

  void explain_gap(int device, double from, const Timed& waiting) {
    double cursor = waiting.begin;
    for (const Timed* entry = &waiting; cursor > from;) {
      const int blocker = last_to_end(*entry);
      const double ready =
          blocker == kNone ? from : std::clamp(entries_[blocker].end, from, cursor);
      const double data_came = std::min(cursor, ready + entry->late_data);
      add(device, ready, data_came, &Breakdown::waiting_for_data);
      add(device, data_came, cursor, &Breakdown::waiting_for_host);
      if (blocker == kNone) {
        return;
      }
      entry = &entries_[blocker];
      cursor = std::clamp(entry->begin, from, ready);
      const Command& command = *entry->command;
      add(device, cursor, ready,
          command.runs_kernels()                    ? &Breakdown::bubble
          : command.kind == CommandKind::collective ? &Breakdown::exposed_all_reduce
                                                    : &Breakdown::exposed_transfer);
      exposed_[blocker] = std::max(exposed_[blocker], ready - cursor);
    }
  }

  /// Its producers are entries.
  [[nodiscard]] Span span(int index, double start) const {
    constexpr std::array kLaneNames{"compute", "upload", "download",
                                    "receive", "send",   "communication"};
    const Timed& entry = entries_[index];
    const Command& command = *entry.command;
    Span result{.name = command.runs_kernels() ? describe(program_, entry.segment, command)
                                               : describe_payload(program_, command),
                .activity = activity_of(program_, entry),
                .device = listed(command.device()),
                .stream = kLaneNames[static_cast<std::size_t>(command.lane())],
                .stage = command.stage,
                .micro_batch = command.micro_batch,
                .begin = entry.begin - start,
                .end = entry.end - start,
                .from = listed(command.device()),
                .to = listed(command.device())};
    const int reader = command.kind == CommandKind::receive ? index - 1 : index;
    for (const int other : entries_[reader].awaited) {
      if (feeds(*entries_[other].command, *entries_[reader].command)) {
        result.producers.push_back(other);
      }
    }
    if (!command.runs_kernels()) {
      static_assert(kHost == kHostDevice);
      result.bytes = command.writes[0].bytes();
      const std::vector<Range>& reads = entries_[reader].command->reads;
      result.from = listed(reads.empty() ? command.device() : reads[0].device);
      result.to = listed(command.writes[0].device);
      result.exposed = std::max(exposed_[index], exposed_[reader]);
    }
    return result;
  }

  const Program& program_;
  const std::vector<Timed>& entries_;
  int first_device_;
  std::vector<std::vector<Interval>> intervals_;  ///< By device.
  std::vector<double> exposed_;                   ///< By entry.
  std::map<std::int64_t, double> step_ends_;
  double origin_ = kNever;
};

}  // namespace

std::vector<Timeline> make_timelines(const Recording& recording, std::int64_t first_step,
                                     std::int64_t last_step) {
  const Explanation explanation(recording);
  std::vector<Timeline> timelines;
  for (std::int64_t step = first_step; step <= last_step; ++step) {
    timelines.push_back(explanation.timeline(step));
  }
  return timelines;
}

}  // namespace planning
}  // namespace millrace
