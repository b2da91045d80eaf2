// Times a sweep's points in rounds, so that a machine whose speed drifts favours none of them.

#include <algorithm>

#include "measure/sweep_points.hpp"
#include "support/statistics.hpp"
#include "support/stopwatch.hpp"

namespace millrace {
namespace {

using measuring::SweepPoint;

constexpr std::int64_t kFirstRounds = 3;
constexpr std::int64_t kMostRounds = 12;

std::vector<SweepRun> runs_of(const std::vector<SweepPoint>& points, std::size_t count) {
  std::vector<SweepRun> runs(count);
  std::transform(points.begin(), points.begin() + std::ssize(runs), runs.begin(),
                 [](const SweepPoint& point) { return point.run; });
  return runs;
}

/// Marks the pipelined points that cannot be told from the fastest, and returns that one.
std::size_t rank_points(std::vector<SweepPoint>& points) {
  measuring::require_pipelined(points);
  const auto competes = [](const SweepPoint& point) {
    return point.run.kind == RunKind::pipelined && point.run.problem.empty();
  };
  const auto best = std::ranges::min_element(points, {}, [&](const SweepPoint& point) {
    return competes(point) ? point.run.seconds().value_or(HUGE_VAL) : HUGE_VAL;
  });
  const auto samples = [](const SweepPoint& point) {
    return point.rounds.empty() ? std::vector(2, point.run.seconds().value_or(0)) : point.rounds;
  };
  for (SweepPoint& point : points) {
    point.run.tied = &point != &*best && competes(point) &&
                     !support::clearly_greater(samples(point), samples(*best));
  }
  return best - points.begin();
}

Sweep result_of(std::vector<SweepPoint>& points) {
  const std::size_t best = rank_points(points);
  points[best].timing.seconds = points[best].run.step_times;
  // NOLINTNEXTLINE(*-unchecked-optional-access): a point without a problem has been planned.
  return {runs_of(points, points.size()), best, points[best].chosen.value(), points[best].timing};
}

void time_round(SweepPoint& point, const Plan& plan, const Devices& devices,
                const std::shared_ptr<const Dataset>& data, const SweepOptions& options,
                const std::function<void(Trainer&)>& on_start) {
  SweepRun& run = point.run;
  if (const auto fresh = options.fresh_profile ? options.fresh_profile(point.rows) : std::nullopt) {
    point.predictions.push_back(predict(plan, *fresh).step_seconds);
    run.predicted_seconds = support::median(point.predictions);
    run.predicted_interval = {std::ranges::min(point.predictions),
                              std::ranges::max(point.predictions)};
  }
  run.measured_seconds.reset();  // Until this round has ended well.
  Trainer trainer(plan, devices.slice(0, plan.device_count()), options.optimizer, options.trainer);
  on_start(trainer);
  point.timing = time_steps(trainer, data, options.timing);
  point.rounds.push_back(point.timing.median());
  run.step_times.insert(run.step_times.end(), point.timing.seconds.begin(),
                        point.timing.seconds.end());
  run.measured_seconds = support::median(run.step_times);
  run.bubble_fraction = median_step(point.timing.latest).bubble_fraction();
}

}  // namespace

Sweep sweep(const Model& model, const Devices& devices, const std::shared_ptr<const Dataset>& data,
            const SweepOptions& options) {
  std::vector<SweepPoint> points = measuring::sweep_points(model, options);
  std::vector<std::int64_t> rows;
  for (const SweepPoint& point : points) {
    rows.insert(rows.end(), point.rows.begin(), point.rows.end());
  }
  measuring::plan_points(model, options.profile ? options.profile(rows) : std::nullopt, options,
                         points);
  const support::Stopwatch clock;
  const std::int64_t first_rounds = std::clamp<std::int64_t>(options.timing.steps, 1, kFirstRounds);
  SweepOptions own = options;
  for (std::int64_t round = 0;; ++round) {
    own.timing.steps = (options.timing.steps + round % first_rounds) / first_rounds;
    for (std::size_t index = 0; index < points.size(); ++index) {
      SweepPoint& point = points[index];
      point.attempt([&] {
        time_round(point, point.run.plan.value(), devices, data, own, [&](Trainer& trainer) {
          if (options.on_start) {
            options.on_start(trainer, index, points.size());
          }
        });
      });
      if (options.on_end) {
        options.on_end(runs_of(points, round == 0 ? index + 1 : points.size()), points.size());
      }
    }
    rank_points(points);
    const bool unclear =
        std::ranges::any_of(points, [](const SweepPoint& one) { return one.run.tied; });
    // Another round must fit the time that is left.
    const double with_next =
        clock.seconds() * static_cast<double>(round + 2) / static_cast<double>(round + 1);
    if (round + 1 >= first_rounds &&
        (!unclear || round + 1 == kMostRounds || with_next > options.seconds)) {
      return result_of(points);
    }
  }
}

Sweep sweep(const Model& model, const Profile& profile, const SweepOptions& options) {
  std::vector<SweepPoint> points = measuring::sweep_points(model, options);
  measuring::plan_points(model, profile, options, points);
  for (SweepPoint& point : points) {
    if (point.chosen && point.chosen->tuning) {
      point.run.bubble_fraction = point.chosen->tuning->best.timeline.bubble_fraction();
    }
  }
  return result_of(points);
}

}  // namespace millrace
