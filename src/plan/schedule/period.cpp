#include "plan/schedule/period.hpp"

#include <algorithm>
#include <cmath>

namespace millrace::planning {

double StageTimes::of(ActionKind kind) const {
  return kind == ActionKind::forward           ? forward
         : kind == ActionKind::input_gradient  ? input_gradient
         : kind == ActionKind::weight_gradient ? weight_gradient
                                               : input_gradient + weight_gradient;
}

Arrivals::Arrivals(const std::vector<StageTimes>& times, int micro_batches)
    : times_(&times),
      micro_batches_(micro_batches),
      arrivals_(2 * times.size() * micro_batches, HUGE_VAL),
      links_free_(2 * times.size(), 0) {
  std::fill_n(arrivals_.begin(), micro_batches, 0);
}

std::size_t Arrivals::index(int stage, bool backward, int micro_batch) const {
  return (std::size_t{2} * stage + (backward ? 1 : 0)) * micro_batches_ + micro_batch;
}

double Arrivals::of(const Action& action) const {
  return action.kind == ActionKind::weight_gradient
             ? 0
             : arrivals_[index(action.stage, action.kind != ActionKind::forward,
                               action.micro_batch)];
}

double Arrivals::finish(const Action& action, double end) {
  const bool backward = action.kind != ActionKind::forward;
  const int to = action.stage + (backward ? -1 : 1);
  if (action.kind == ActionKind::weight_gradient || to < 0) {
    return end;
  }
  if (to == std::ssize(*times_)) {
    return arrivals_[index(action.stage, true, action.micro_batch)] = end;
  }
  const StageTimes& link = (*times_)[std::min(to, action.stage)];
  double& free = links_free_[2 * to + (backward ? 1 : 0)];
  free = std::max(free, end) + link.occupancy;
  return arrivals_[index(to, backward, action.micro_batch)] = free + link.latency;
}

double period(const std::vector<Action>& order, const std::vector<int>& placement,
              const std::vector<StageTimes>& times) {
  constexpr int kSteps = 3;
  Arrivals arrivals(times, order.back().micro_batch + 1);
  std::vector<double> free(std::ranges::max(placement) + 1, 0);
  std::vector<double> before;
  for (int step = 0; step < kSteps; ++step) {
    before = free;
    for (const Action& action : order) {
      double& clock = free[placement[action.stage]];
      clock = std::max(clock, arrivals.of(action)) + times[action.stage].of(action.kind);
      arrivals.finish(action, clock);
    }
    for (std::size_t stage = 0; stage < times.size(); ++stage) {
      free[placement[stage]] += times[stage].update;
    }
  }
  // From step to step the longest of these falls towards the period, and never below it.
  std::ranges::transform(free, before, free.begin(), std::minus<>());
  return std::ranges::max(free);
}

double least_period(const std::vector<int>& placement, int micro_batches,
                    const std::vector<StageTimes>& times, const std::vector<int>& slots) {
  const int stages = static_cast<int>(times.size());
  const double count = micro_batches;
  std::vector<double> busy(stages, 0);
  for (int stage = 0; stage < stages; ++stage) {
    const StageTimes& own = times[stage];
    busy[placement[stage]] += count * (own.forward + own.of(ActionKind::backward)) + own.update;
  }
  double least = std::ranges::max(busy);
  for (int first = 0; first < stages; ++first) {
    const StageTimes& own = times[first];
    const double tail = own.weight_gradient + own.update;
    // A stage's step starts with its first forward pass, and ends after its last gradient is back.
    // In between, a later stage does all its work but the weight gradients that it has slots to put
    // off.
    double way = 0;
    for (int stage = first; stage < stages; ++stage) {
      const StageTimes& other = times[stage];
      const double pair = other.forward + other.input_gradient;
      const double forced = std::max(0, micro_batches - slots[stage]) * other.weight_gradient;
      least = std::max({least, way + count * pair + forced + tail, count * other.occupancy});
      way += pair + (stage + 1 < stages ? other.both_transfers() : 0);
    }
    // A slot is taken for a whole way there and back.
    least = std::max(least, std::ceil(count / slots[first]) * (way + own.weight_gradient));
    // Until its first gradient is back, a lone stage can only fill its slots.
    if (std::ranges::count(placement, placement[first]) == 1) {
      const double filling = std::min(micro_batches, slots[first]) * own.forward;
      least = std::max(least, busy[placement[first]] + way - own.input_gradient - filling);
    }
  }
  return least;
}

}  // namespace millrace::planning
