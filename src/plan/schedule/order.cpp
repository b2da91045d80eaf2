// Follows the dependencies between a schedule's actions, to find an order of issue or a deadlock.

#include <algorithm>
#include <array>

#include "plan/schedule/built_in.hpp"
#include "plan/schedule/check.hpp"
#include "support/text.hpp"

namespace millrace::planning {
namespace {

/// How far each micro-batch has come on each stage.
class Progress {
 public:
  explicit Progress(const Schedule& schedule)
      : stages_(schedule.stages),
        done_(static_cast<std::size_t>(schedule.stages) * schedule.micro_batches, 0) {}

  void finish(const Action& action) { ++done_[index(action.stage, action.micro_batch)]; }

  /// The stage on which something must happen first, if any.
  [[nodiscard]] std::optional<int> blocker(const Action& action) const {
    const auto done = [&](int stage) { return done_[index(stage, action.micro_batch)]; };
    const int stage = action.stage;
    if (action.kind == ActionKind::forward) {
      return stage > 0 && done(stage - 1) < 1 ? std::optional(stage - 1) : std::nullopt;
    }
    if (done(stage) < (action.kind == ActionKind::weight_gradient ? 2 : 1)) {
      return stage;
    }
    return stage + 1 < stages_ && done(stage + 1) < 2 ? std::optional(stage + 1) : std::nullopt;
  }

  /// Whether `action` is the next that its micro-batch needs on its stage.
  [[nodiscard]] bool is_next(const Action& action) const {
    constexpr std::array kEarlier{0, 1, 1, 2};
    return done_[index(action.stage, action.micro_batch)] ==
           kEarlier[static_cast<std::size_t>(action.kind)];
  }

 private:
  [[nodiscard]] std::size_t index(int stage, int micro_batch) const {
    return static_cast<std::size_t>(micro_batch) * stages_ + stage;
  }

  int stages_;
  std::vector<int> done_;  ///< The actions finished: 1 after F, 2 after B or I, and 3 after W.
};

/// Follows who waits for whom from one stuck device until a device comes up again.
ScheduleFault trace_cycle(const Schedule& schedule, const Progress& progress,
                          const std::vector<std::size_t>& next) {
  const std::vector<int> placement = schedule.placement();
  std::vector<int> visited;
  std::vector<std::string> links;
  int device = 0;
  while (next[device] == schedule.devices[device].size()) {
    ++device;
  }
  while (std::find(visited.begin(), visited.end(), device) == visited.end()) {
    visited.push_back(device);
    const Action& stuck = schedule.devices[device][next[device]];
    const int stage = progress.blocker(stuck).value_or(stuck.stage);
    device = placement[stage];
    const std::vector<Action>& actions = schedule.devices[device];
    const Action& needed = *std::find_if(actions.begin(), actions.end(), [&](const Action& other) {
      return other.stage == stage && other.micro_batch == stuck.micro_batch &&
             progress.is_next(other);
    });
    const Action& front = actions[next[device]];
    links.push_back(fmt::format("{} needs {}", to_string(stuck), to_string(needed)));
    if (needed != front) {
      links.back() += fmt::format(", which device {} runs after {}", device, to_string(front));
    }
  }
  std::string cycle;
  const auto start = std::find(visited.begin(), visited.end(), device) - visited.begin();
  for (auto link = links.begin() + start; link != links.end(); ++link) {
    cycle += *link + "; ";
  }
  return {device, next[device],
          fmt::format("the schedule deadlocks: {}move one of the needed actions earlier", cycle)};
}

/// Fills `order` as far as the devices get.
std::optional<ScheduleFault> run_in_rounds(const Schedule& schedule, std::vector<Action>& order) {
  std::size_t total = 0;
  for (const std::vector<Action>& actions : schedule.devices) {
    total += actions.size();
  }
  Progress progress(schedule);
  std::vector<std::size_t> next(schedule.devices.size(), 0);
  order.reserve(total);
  while (order.size() < total) {
    const std::size_t round = order.size();
    for (std::size_t device = 0; device < next.size(); ++device) {
      const std::vector<Action>& actions = schedule.devices[device];
      if (next[device] < actions.size() && !progress.blocker(actions[next[device]])) {
        order.push_back(actions[next[device]++]);
      }
    }
    if (order.size() == round) {
      return trace_cycle(schedule, progress, next);
    }
    for (std::size_t i = round; i < order.size(); ++i) {
      progress.finish(order[i]);
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<ScheduleFault> find_deadlock(const Schedule& schedule) {
  std::vector<Action> order;
  return run_in_rounds(schedule, order);
}

std::vector<Action> issue_order(const Schedule& schedule) {
  std::vector<Action> order;
  if (const std::optional<ScheduleFault> fault = run_in_rounds(schedule, order)) {
    throw InvalidArgument(fault->cause);
  }
  return order;
}

}  // namespace millrace::planning
