// Gives the search for a schedule its problem, and judges what it finds by the real simulator.

#include <algorithm>
#include <cmath>
#include <utility>

#include "plan/predict/tuning.hpp"
#include "plan/program.hpp"
#include "plan/schedule/search.hpp"
#include "support/text.hpp"

namespace millrace::planning {
namespace {

/// All forward passes, then all input gradients, then all weight gradients. A plan joins the two
/// gradients of a stage that never parts them, so only such a schedule shows all the times.
Schedule in_three_parts(const Schedule& like) {
  const std::vector<int> placement = like.placement();
  Schedule schedule{like.stages, like.micro_batches,
                    std::vector<std::vector<Action>>(like.devices.size())};
  for (const ActionKind kind :
       {ActionKind::forward, ActionKind::input_gradient, ActionKind::weight_gradient}) {
    for (int turn = 0; turn < like.stages; ++turn) {
      const int stage = kind == ActionKind::forward ? turn : like.stages - 1 - turn;
      for (int micro_batch = 0; micro_batch < like.micro_batches; ++micro_batch) {
        schedule.devices[placement[stage]].push_back({stage, kind, micro_batch});
      }
    }
  }
  return schedule;
}

/// Of the first replica's last micro-batch, which is the smallest.
std::vector<StageTimes> times_in(const Prediction& step, double latency) {
  const Schedule& schedule = step.plan.schedule();
  const std::vector<int> placement = schedule.placement();
  std::vector<StageTimes> times(schedule.stages);
  for (const Span& span : step.timeline.spans) {
    const bool last = span.micro_batch == schedule.micro_batches - 1;
    if (span.stage < 0 || span.device >= std::ssize(schedule.devices) ||
        !(last || span.activity == Activity::optimizer)) {
      continue;
    }
    StageTimes& own = times[span.stage];
    const double seconds = span.end - span.begin;
    if (span.computes()) {
      (span.activity == Activity::forward           ? own.forward
       : span.activity == Activity::weight_gradient ? own.weight_gradient
       : span.activity == Activity::optimizer       ? own.update
                                                    : own.input_gradient) += seconds;
    } else if (span.activity == Activity::transfer && span.stage > 0 &&
               span.from == placement[span.stage - 1] && span.to == placement[span.stage]) {
      StageTimes& earlier = times[span.stage - 1];
      earlier.latency = std::min(latency, seconds);
      earlier.occupancy += seconds - earlier.latency;
    }
  }
  return times;
}

/// The most that fit. A micro-batch stays longer on an earlier stage, so a device's chunks share
/// its slots in that proportion. `held` is the share of them that is taken to await a weight
/// gradient.
std::vector<int> slots_within(const Plan& plan, const TuneOptions& limits, double held) {
  const Program& program = plan.program();
  const int stages = program.graph.stages();
  const int count = plan.schedule().micro_batches;
  const int chunks = stages / program.devices_per_replica();
  const int most = chunks * std::min(count, limits.in_flight > 0 ? limits.in_flight : count);
  std::vector<int> slots(stages, 1);
  for (int device = 0; device < program.devices_per_replica(); ++device) {
    std::vector<int> own;
    auto bytes = static_cast<double>(program.devices[device].memory.total());
    const auto slot_bytes = [&](int stage) {
      return static_cast<double>(program.training[stage].slot_bytes) +
             held * static_cast<double>(program.training[stage].hold_bytes);
    };
    for (int stage = 0; stage < stages; ++stage) {
      if (const StageLayout& layout = program.stages[stage]; layout.device == device) {
        own.push_back(stage);
        bytes -= static_cast<double>((layout.slots - 1) * program.training[stage].slot_bytes +
                                     (layout.holds - 1) * program.training[stage].hold_bytes);
      }
    }
    for (int total = chunks; total < most; ++total) {
      const int stage = std::ranges::min(own, {}, [&](int one) {
        return slots[one] == count ? HUGE_VAL : (slots[one] + 0.5) / (stages - one);
      });
      bytes += slot_bytes(stage);
      if (limits.memory_limit > 0 && bytes > static_cast<double>(limits.memory_limit)) {
        break;
      }
      ++slots[stage];
    }
  }
  return slots;
}

}  // namespace

int in_flight(const Plan& plan) {
  const Program& program = plan.program();
  std::vector<int> slots(program.devices_per_replica(), 0);
  std::vector<int> chunks = slots;
  for (const StageLayout& stage : program.stages) {
    slots[stage.device] += stage.slots;
    ++chunks[stage.device];
  }
  std::ranges::transform(slots, chunks, slots.begin(),
                         [](int a, int b) { return (a + b - 1) / b; });
  return std::ranges::max(slots);
}

bool fits(const Plan& plan, const TuneOptions& limits) {
  return (limits.memory_limit == 0 || plan.fullest_device_bytes() <= limits.memory_limit) &&
         (limits.in_flight == 0 || in_flight(plan) <= limits.in_flight);
}

void refuse_in_flight(int needed, int limit) {
  support::fail<OutOfMemory>(
      "the schedule keeps {} micro-batches on a device, past the --in-flight of {}; raise that, or "
      "use --schedule search",
      needed, limit);
}

Prediction with_searched_schedule(const Prediction& start, const TuneOptions& limits,
                                  double latency,
                                  const std::function<Prediction(const PlanOptions&)>& predict) {
  constexpr std::int64_t kEffort = 8'000'000;
  PlanOptions options = start.plan.options();
  options.custom_schedule = in_three_parts(start.plan.schedule());
  const Prediction parted = predict(options);
  ScheduleProblem problem{start.plan.schedule().placement(), start.plan.schedule().micro_batches,
                          times_in(parted, latency)};
  const auto rank = [&](const Prediction& one) {
    const bool fitting = fits(one.plan, limits);
    return std::pair(!fitting, fitting ? one.timeline.step_seconds
                                       : static_cast<double>(one.plan.fullest_device_bytes()));
  };
  Prediction best = start;
  for (const double held : {0.0, 0.5, 1.0}) {
    const std::vector<int> slots = slots_within(parted.plan, limits, held);
    if (std::exchange(problem.slots, slots) == slots) {
      continue;
    }
    for (const Schedule& schedule : search_schedules(problem, kEffort)) {
      options.custom_schedule = schedule;
      Prediction tried = predict(options);
      if (rank(tried) < rank(best)) {
        best = std::move(tried);
      }
    }
  }
  // For the bound, a chunk may take the slots of its whole device.
  const std::vector<int> shared = slots_within(parted.plan, limits, 0);
  for (std::size_t stage = 0; stage < shared.size(); ++stage) {
    int& slots = problem.slots[stage] = 0;
    for (std::size_t other = 0; other < shared.size(); ++other) {
      slots += problem.placement[other] == problem.placement[stage] ? shared[other] : 0;
    }
    slots = std::max(slots, best.plan.program().stages[stage].slots);
  }
  best.lower_bound =
      least_period(problem.placement, problem.micro_batches, problem.times, problem.slots);
  return best;
}

}  // namespace millrace::planning
