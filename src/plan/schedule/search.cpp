// Schedules come from playing a step, in which each device that falls free picks its next pass by a
// Policy. The search starts from a grid of policies, and then changes the best one at random.

#include "plan/schedule/search.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <optional>
#include <queue>

#include "core/random.hpp"

namespace millrace::planning {
namespace {

constexpr std::size_t kSchedulesKept = 4;
constexpr std::array kPatiences{0.0, 0.4, 0.999, 1e9};

struct Policy {
  /// By stage: how many micro-batches its forward passes may be ahead of its input gradients.
  std::vector<int> lead;
  /// By stage: a weight gradient fills a wait only if that is at least this share of its length.
  std::vector<double> patience;
  bool frees_slots_first = false;  ///< Before a gradient that is ready.
  bool gradients_first = false;    ///< Before a forward pass that is ready.
};

class Play {
 public:
  Play(const ScheduleProblem& problem, const Policy& policy)
      : problem_(problem),
        policy_(policy),
        arrivals_(problem.times, problem.micro_batches),
        done_(problem.times.size()),
        stages_on_(std::ranges::max(problem.placement) + 1) {
    for (int stage = static_cast<int>(done_.size()) - 1; stage >= 0; --stage) {
      stages_on_[problem.placement[stage]].push_back(stage);
    }
  }

  /// All actions, in the order in which they start.
  std::vector<Action> run() {
    std::vector<Action> order;
    std::vector<double> free(stages_on_.size(), 0);
    std::vector<double> wakes(free.size(), HUGE_VAL);
    // The devices by the time of their next choice. An entry that `wakes` contradicts is stale.
    using Wake = std::pair<double, int>;
    std::priority_queue<Wake, std::vector<Wake>, std::greater<>> queue;
    const auto wake_at = [&](int device, double time) {
      wakes[device] = time;
      if (time < HUGE_VAL) {
        queue.emplace(time, device);
      }
    };
    wake_at(problem_.placement[0], 0);
    while (!queue.empty()) {
      const auto [now, device] = queue.top();
      queue.pop();
      if (now != wakes[device]) {
        continue;
      }
      double later = HUGE_VAL;
      const std::optional<Action> action = choose(stages_on_[device], now, later);
      if (!action) {
        wake_at(device, later);
        continue;
      }
      order.push_back(*action);
      ++done_[action->stage][static_cast<std::size_t>(action->kind)];
      wake_at(device, free[device] = now + problem_.times[action->stage].of(action->kind));
      const double arrival = arrivals_.finish(*action, free[device]);
      const int to = action->stage + (action->kind == ActionKind::forward ? 1 : -1);
      if (action->kind != ActionKind::weight_gradient && to >= 0 && to < std::ssize(done_)) {
        const int other = problem_.placement[to];
        if (const double time = std::max(free[other], arrival); time < wakes[other]) {
          wake_at(other, time);
        }
      }
    }
    return order;
  }

 private:
  [[nodiscard]] Action next(int stage, ActionKind kind) const {
    return {stage, kind, done_[stage][static_cast<std::size_t>(kind)]};
  }

  /// If it picks none, `wake` is when the next input that it knows of arrives.
  std::optional<Action> choose(const std::vector<int>& stages, double now, double& wake) const {
    std::optional<Action> best;
    int best_rank = 0;
    const auto offer = [&](const Action& action, double arrival, int rank) {
      if (arrival > now) {
        wake = std::min(wake, arrival);
      } else if (rank > best_rank) {
        best = action;
        best_rank = rank;
      }
    };
    for (const int stage : stages) {
      const Action f = next(stage, ActionKind::forward);
      const Action i = next(stage, ActionKind::input_gradient);
      const Action w = next(stage, ActionKind::weight_gradient);
      if (i.micro_batch < f.micro_batch) {
        offer(i, arrivals_.of(i), policy_.gradients_first ? 5 : 3);
      }
      if (f.micro_batch == problem_.micro_batches ||
          f.micro_batch - i.micro_batch >= policy_.lead[stage]) {
        continue;
      }
      if (f.micro_batch - w.micro_batch < problem_.slots[stage]) {
        offer(f, arrivals_.of(f), 4);
      } else if (w.micro_batch <
                 i.micro_batch) {  // It must be done before that forward pass anyway.
        offer(w, now, policy_.frees_slots_first && arrivals_.of(f) <= now ? 4 : 2);
      }
    }
    for (const int stage : stages) {
      const Action w = next(stage, ActionKind::weight_gradient);
      if (w.micro_batch < next(stage, ActionKind::input_gradient).micro_batch &&
          wake - now >= policy_.patience[stage] * problem_.times[stage].weight_gradient) {
        offer(w, now, 1);
      }
    }
    return best;
  }

  const ScheduleProblem& problem_;
  const Policy& policy_;
  Arrivals arrivals_;
  std::vector<std::array<int, 4>> done_;  ///< By stage and kind of action.
  std::vector<std::vector<int>> stages_on_;
};

/// Each stage leads by `depth` times the micro-batches that the later stages keep busy.
std::vector<int> leads_for(const ScheduleProblem& problem, double depth) {
  std::vector<double> cycles(problem.times.size(), 0);
  for (std::size_t stage = 0; stage < cycles.size(); ++stage) {
    const StageTimes& own = problem.times[stage];
    cycles[problem.placement[stage]] += own.forward + own.input_gradient;
  }
  const double cycle = std::max(std::ranges::max(cycles), 1e-300);
  std::vector<int> leads(cycles.size());
  double way = 0;
  for (std::size_t stage = leads.size(); stage-- > 0;) {
    const StageTimes& own = problem.times[stage];
    way += stage + 1 < leads.size() ? own.both_transfers() : 0;
    leads[stage] = static_cast<int>(
        std::min<double>(1 + std::round(depth * way / cycle), problem.slots[stage]));
    way += own.forward + own.input_gradient;
  }
  return leads;
}

Policy changed(Policy policy, const ScheduleProblem& problem, std::uint64_t trial) {
  std::uint64_t draws = 0;
  const auto below = [&](std::size_t limit) { return core::random_bits(trial, draws++) % limit; };
  const std::size_t first = below(policy.lead.size());
  const std::size_t end = first + 1 + (below(2) == 0 ? 0 : below(policy.lead.size() - first));
  const std::size_t kind = below(8);
  const double patience = kPatiences[below(kPatiences.size())];
  policy.frees_slots_first ^= kind == 0;
  policy.gradients_first ^= kind == 1;
  for (std::size_t stage = first; stage < end; ++stage) {
    if (kind < 4) {
      policy.patience[stage] = patience;
    } else {
      policy.lead[stage] =
          std::clamp(policy.lead[stage] + (kind < 6 ? 1 : -1), 1, problem.slots[stage]);
    }
  }
  return policy;
}

}  // namespace

std::vector<Schedule> search_schedules(const ScheduleProblem& problem, std::int64_t effort) {
  const int stages = static_cast<int>(problem.times.size());
  const double goal = (1 + 1e-9) * least_period(problem.placement, problem.micro_batches,
                                                problem.times, problem.slots);
  std::int64_t trials =
      std::clamp<std::int64_t>(effort / 3 / stages / problem.micro_batches, 8, 4000);
  std::map<double, std::vector<Action>> found;
  Policy best;
  const auto attempt = [&](const Policy& policy) {
    if (--trials < 0 || (!found.empty() && found.begin()->first <= goal)) {
      return;
    }
    std::vector<Action> order = Play(problem, policy).run();
    const double seconds = period(order, problem.placement, problem.times);
    best = found.empty() || seconds <= found.begin()->first ? policy : best;
    found.try_emplace(seconds, std::move(order));
    if (found.size() > kSchedulesKept) {
      found.erase(std::prev(found.end()));
    }
  };
  for (int flags = 0; flags < 4; ++flags) {
    for (const double patience : {kPatiences[2], kPatiences[0]}) {
      for (const double depth : {2.0, 1.0, 1.5, 0.67, 3.0, 1e3}) {
        attempt(
            {leads_for(problem, depth), std::vector(stages, patience), flags % 2 == 0, flags > 1});
      }
    }
  }
  while (trials > 0) {
    attempt(changed(best, problem, trials));
  }
  std::vector<Schedule> schedules;
  for (const auto& [seconds, order] : found) {
    Schedule& schedule = schedules.emplace_back(Schedule{stages, problem.micro_batches});
    schedule.devices.resize(std::ranges::max(problem.placement) + 1);
    for (const Action& action : order) {
      schedule.devices[problem.placement[action.stage]].push_back(action);
    }
  }
  return schedules;
}

}  // namespace millrace::planning
