#include "measure/sweep_points.hpp"

#include <algorithm>

#include "support/text.hpp"

namespace millrace::measuring {
namespace {

constexpr std::size_t kDefaultSizes = 5;

/// Halves of a replica's rows.
std::vector<std::int64_t> default_sizes(std::int64_t rows) {
  std::vector<std::int64_t> sizes;
  do {
    rows = (rows + 1) / 2;
    sizes.insert(sizes.begin(), rows);
  } while (rows > 1 && sizes.size() < kDefaultSizes);
  return sizes;
}

SweepPoint make_point(const SweepOptions& sweep, const SweepRun& run,
                      const std::optional<Schedule>& file = {}) {
  PlanOptions options = sweep.plan;
  options.stages = run.stages;
  options.schedule = run.schedule;
  options.micro_batch_size = run.micro_batch_size;
  options.replicas = run.kind == RunKind::one_device ? 1 : options.replicas;
  const std::vector<ScheduleInfo> known = built_in_schedules();
  const auto info = std::find_if(known.begin(), known.end(),
                                 [&](const ScheduleInfo& one) { return one.name == run.schedule; });
  if (file) {
    options.custom_schedule = file;
    options.micro_batch_size = 0;
    options.chunks = 0;
  } else if (run.kind != RunKind::pipelined) {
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

std::vector<SweepPoint> list_points(const SweepOptions& sweep) {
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
      const std::vector<std::string> names = schedule_names();
      if (!sweep.schedules.empty() && std::ranges::count(names, schedule) == 0) {
        const Schedule file = read_schedule(schedule);  // It fixes the size, so it is one point.
        const SweepRun run{RunKind::pipelined, schedule, stages,
                           (rows - 1) / file.micro_batches + 1};
        cut_is_used |=
            !points.emplace_back(make_point(sweep, run, file)).options.split_before.empty();
        continue;
      }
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

}  // namespace

std::vector<SweepPoint> sweep_points(const Model& model, const SweepOptions& options) {
  if (options.plan.micro_batches > 0 || options.plan.micro_batch_size > 0 ||
      options.tune.choose_micro_batches) {
    support::fail("a sweep sets the micro-batches itself; give --micro-batch-sizes instead");
  }
  std::vector<SweepPoint> points = list_points(options);
  for (SweepPoint& point : points) {
    point.attempt([&] {
      point.stages = plan(model, point.options).schedule().stages;
      point.rows = rows_to_profile(model, point.options);
    });
  }
  require_pipelined(points);
  return points;
}

void plan_points(const Model& model, const std::optional<Profile>& profile,
                 const SweepOptions& options, std::vector<SweepPoint>& points) {
  const auto choose = [&](SweepPoint& point) {
    TuneOptions tune = options.tune;
    tune.choose_schedule = tune.choose_schedule && point.run.kind == RunKind::pipelined;
    point.chosen = choose_plan(model, point.options, profile, tune);
    const Plan& chosen = point.chosen->plan;
    point.run.plan = chosen;
    point.run.schedule = chosen.options().schedule;
    point.run.starves_batch_norm = chosen.starves_batch_norm();
    if (point.chosen->tuning) {
      point.note_prediction(point.chosen->tuning->best.timeline);
    }
  };
  for (SweepPoint& point : points) {
    point.attempt([&] { choose(point); });
  }
  // Each number of stages then takes the cut of its fastest point.
  std::map<int, const SweepPoint*> leaders;
  for (const SweepPoint& point : points) {
    if (options.hold_cut && point.run.kind == RunKind::pipelined && point.run.problem.empty()) {
      const SweepPoint*& leader = leaders[point.stages];
      leader = leader == nullptr || point.run.seconds() < leader->run.seconds() ? &point : leader;
    }
  }
  for (SweepPoint& point : points) {
    if (const auto leader = leaders.find(point.stages);
        leader != leaders.end() && leader->second->chosen) {
      point.options.split_before = leader->second->chosen->plan.options().split_before;
      point.attempt([&] { choose(point); });
    }
  }
  require_pipelined(points);
}

void require_pipelined(const std::vector<SweepPoint>& points) {
  if (std::ranges::none_of(points, [](const SweepPoint& point) {
        return point.run.kind == RunKind::pipelined && point.run.problem.empty();
      })) {
    support::fail("no point of the sweep can run; the last one: {}", points.back().run.problem);
  }
}

void SweepPoint::attempt(const std::function<void()>& work) {
  try {
    if (run.problem.empty()) {
      work();
    }
  } catch (const InvalidArgument& error) {
    run.problem = error.what();
  } catch (const NumericError& error) {
    run.problem = error.what();
  }
}

void SweepPoint::note_prediction(const Timeline& step) {
  run.predicted_seconds = step.step_seconds;
  run.predicted_interval = {step.step_seconds / step.uncertainty,
                            step.step_seconds * step.uncertainty};
}

}  // namespace millrace::measuring
