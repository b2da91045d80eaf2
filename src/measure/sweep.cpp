#include <algorithm>

#include <millrace/measure.hpp>

#include "plan/schedule/built_in.hpp"
#include "support/text.hpp"

namespace millrace {
namespace {

constexpr std::size_t kDefaultSizes = 5;

struct SweepPoint {
  PlanOptions options;
  SweepRun run;
};

/// Halves of a replica's rows.
std::vector<std::int64_t> default_sizes(std::int64_t rows) {
  std::vector<std::int64_t> sizes;
  do {
    rows = (rows + 1) / 2;
    sizes.insert(sizes.begin(), rows);
  } while (rows > 1 && sizes.size() < kDefaultSizes);
  return sizes;
}

SweepPoint make_point(const SweepOptions& sweep, const SweepRun& run) {
  PlanOptions options = sweep.plan;
  options.stages = run.stages;
  options.schedule = run.schedule;
  options.micro_batch_size = run.micro_batch_size;
  options.replicas = run.kind == RunKind::one_device ? 1 : options.replicas;
  const std::vector<ScheduleInfo> known = built_in_schedules();
  const auto info = std::find_if(known.begin(), known.end(),
                                 [&](const ScheduleInfo& one) { return one.name == run.schedule; });
  if (run.kind != RunKind::pipelined) {
    options.custom_schedule.reset();
    options.chunks = 0;
  } else if (!sweep.schedules.empty() && info != known.end() && !info->takes_chunks) {
    options.chunks = 0;
  }
  // A named cut applies to the points that have that many stages, and the planner cuts the others.
  const int chunks = options.chunks > 0 || info == known.end() ? options.chunks : info->chunks;
  const std::int64_t stages =
      options.custom_schedule ? options.custom_schedule->stages : std::int64_t{run.stages} * chunks;
  if (std::ssize(options.split_before) + 1 != stages) {
    options.split_before.clear();
  }
  return {options, run};
}

std::vector<SweepPoint> sweep_points(const SweepOptions& sweep) {
  const PlanOptions& plan = sweep.plan;
  const std::int64_t rows = (plan.batch - 1) / std::max(plan.replicas, 1) + 1;
  const auto or_else = []<typename T>(const std::vector<T>& given, const std::vector<T>& usual) {
    return given.empty() ? usual : given;
  };
  std::vector<SweepPoint> points{make_point(sweep, {RunKind::one_device, "1f1b", 1, plan.batch})};
  bool cut_is_used = plan.split_before.empty();
  for (const std::int64_t count : or_else(sweep.stage_counts, {std::max(plan.stages, 1)})) {
    const auto stages = static_cast<int>(count);
    points.push_back(make_point(sweep, {RunKind::unpipelined, "1f1b", stages, rows}));
    for (const std::string& schedule : or_else(sweep.schedules, {plan.schedule})) {
      for (const std::int64_t size : or_else(sweep.micro_batch_sizes, default_sizes(rows))) {
        SweepPoint& point =
            points.emplace_back(make_point(sweep, {RunKind::pipelined, schedule, stages, size}));
        if (size > rows) {
          point.run.problem =
              fmt::format("a replica has only {}; use a smaller size or a larger batch",
                          support::counted(rows, "row"));
        }
        cut_is_used = cut_is_used || !point.options.split_before.empty();
      }
    }
  }
  if (!cut_is_used) {
    support::fail(
        "--split-before makes {}, which no point of the sweep has; name other cuts, or none",
        support::counted(std::ssize(plan.split_before) + 1, "stage"));
  }
  return points;
}

/// Notes the points that cannot be planned, and returns the sizes at which the others run.
std::vector<std::int64_t> screen_points(const Model& model, std::vector<SweepPoint>& points) {
  std::vector<std::int64_t> rows;
  for (SweepPoint& point : points) {
    try {
      if (point.run.problem.empty()) {
        static_cast<void>(plan(model, point.options));
        const std::vector<std::int64_t> sizes = rows_to_profile(model, point.options);
        rows.insert(rows.end(), sizes.begin(), sizes.end());
      }
    } catch (const InvalidArgument& error) {
      point.run.problem = error.what();
    }
  }
  return rows;
}

[[noreturn]] void refuse_sweep(const SweepRun& last) {
  support::fail("no point of the sweep can run; the last one: {}", last.problem);
}

}  // namespace

Sweep sweep(const Model& model, const Devices& devices, const std::shared_ptr<const Dataset>& data,
            const SweepOptions& options) {
  if (options.plan.micro_batches > 0 || options.plan.micro_batch_size > 0 ||
      options.tune.choose_micro_batches) {
    support::fail("a sweep sets the micro-batches itself; give --micro-batch-sizes instead");
  }
  std::vector<SweepPoint> points = sweep_points(options);
  const std::vector<std::int64_t> rows = screen_points(model, points);
  if (std::none_of(points.begin(), points.end(), [](const SweepPoint& point) {
        return point.run.kind == RunKind::pipelined && point.run.problem.empty();
      })) {
    refuse_sweep(points.back().run);
  }
  const std::optional<Profile> profile = options.profile ? options.profile(rows) : std::nullopt;
  std::vector<SweepRun> runs;
  std::optional<Sweep> best;
  const auto measure = [&](const SweepPoint& point, SweepRun& run) {
    TuneOptions tune = options.tune;
    tune.choose_schedule = tune.choose_schedule && run.kind == RunKind::pipelined;
    ChosenPlan chosen = choose_plan(model, point.options, profile, tune);
    run.plan = chosen.plan;
    run.schedule = chosen.plan.options().schedule;
    run.starves_batch_norm = chosen.plan.starves_batch_norm();
    if (chosen.tuning) {
      run.predicted_seconds = chosen.tuning->best.timeline.step_seconds;
    }
    Trainer trainer(chosen.plan, devices.slice(0, chosen.plan.device_count()), options.optimizer,
                    options.trainer);
    if (options.on_start) {
      options.on_start(trainer, runs.size() - 1, points.size());
    }
    Timing timing = time_steps(trainer, data, options.timing);
    run.measured_seconds = timing.median();
    run.step_times = timing.seconds;
    run.bubble_fraction = median_step(timing.latest).bubble_fraction();
    if (run.kind == RunKind::pipelined && (!best || timing.median() < best->timing.median())) {
      best = {{}, runs.size() - 1, std::move(chosen), std::move(timing)};
    }
  };
  for (const SweepPoint& point : points) {
    SweepRun& run = runs.emplace_back(point.run);
    try {
      if (run.problem.empty()) {
        measure(point, run);
      }
    } catch (const InvalidArgument& error) {
      run.problem = error.what();
    } catch (const NumericError& error) {
      run.problem = error.what();
    }
    if (options.on_end) {
      options.on_end(runs, points.size());
    }
  }
  if (!best) {
    refuse_sweep(runs.back());
  }
  best->runs = std::move(runs);
  return std::move(*best);
}

}  // namespace millrace
