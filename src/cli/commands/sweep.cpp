#include <algorithm>

#include "cli/flags.hpp"
#include "cli/interrupt.hpp"
#include "cli/steps.hpp"
#include "cli/study.hpp"
#include "cli/sweep_points.hpp"
#include "cli/text.hpp"

namespace millrace::cli {
namespace {

constexpr std::int64_t kSweepSteps = 5;
constexpr std::int64_t kSweepWarmup = 1;

struct BestPoint {
  std::size_t index;
  Job job;
  Timing timing;
};

/// Notes the points that cannot be planned, and returns the sizes at which the others run.
std::vector<std::int64_t> screen_points(std::vector<SweepPoint>& points) {
  std::vector<std::int64_t> rows;
  for (SweepPoint& point : points) {
    if (!point.run.problem.empty()) {
      continue;
    }
    try {
      const PlanOptions options = plan_options(point.setup);
      static_cast<void>(plan(point.setup.model, options));
      const std::vector<std::int64_t> sizes = rows_to_profile(point.setup.model, options);
      rows.insert(rows.end(), sizes.begin(), sizes.end());
    } catch (const InvalidArgument& error) {
      point.run.problem = error.what();
    }
  }
  return rows;
}

void require_a_pipelined_point(const std::vector<SweepPoint>& points) {
  if (std::none_of(points.begin(), points.end(), [](const SweepPoint& point) {
        return point.run.kind == RunKind::pipelined && point.run.problem.empty();
      })) {
    refuse("no point of the sweep can run; the last one: {}", points.back().run.problem);
  }
}

/// None if the point was refused, did not fit or diverged.
std::optional<BestPoint> run_point(std::vector<SweepPoint>& points, std::size_t index,
                                   const std::optional<Profile>& profile, Console& console) {
  SweepPoint& point = points[index];
  const Request& request = point.setup.request;
  try {
    Job job = plan_job(point.setup, profile);
    point.plan = job.plan;
    point.run.starves_batch_norm = job.plan.starves_batch_norm();
    if (job.tuning) {
      point.run.predicted_seconds = job.tuning->best.timeline.step_seconds;
    }
    console.line(fmt::format("point {}/{}: {}", index + 1, points.size(), pipeline_text(job)));
    Timing timing = time_steps(job, request.warmup.value_or(kSweepWarmup),
                               request.steps.value_or(kSweepSteps), console);
    point.run.measured_seconds = timing.median();
    point.step_times = timing.seconds;
    point.bubble_fraction = median_step(timing.latest).bubble_fraction();
    return BestPoint{index, std::move(job), std::move(timing)};
  } catch (const InvalidArgument& error) {
    point.run.problem = error.what();
  } catch (const NumericError& error) {
    point.run.problem = error.what();
  }
  return std::nullopt;
}

Report sweep_report(const std::vector<SweepPoint>& points, const BestPoint& best,
                    Console& console) {
  const Request& request = best.job.request;
  Report report = job_report(best.job);
  report.json["settings"]["steps"] = request.steps.value_or(kSweepSteps);
  report.json["settings"]["warmup"] = request.warmup.value_or(kSweepWarmup);
  Study study = study_of(best.job, best.timing.latest);
  for (const SweepPoint& point : points) {
    report.json["runs"].push_back(point_json(point, points[0].run.measured_seconds));
    study.sweep.push_back(point.run);
  }
  report.json["best"] = point_json(points[best.index], points[0].run.measured_seconds);
  const SweepRun* sound = best_for_training(study.sweep);
  report.json["best_for_training"] =
      sound != nullptr ? report.json["runs"][sound - study.sweep.data()] : Json();
  report.text = fmt::format("{}\nthe best: {}\n\n{}", model_text(best.job), pipeline_text(best.job),
                            sweep_text(study.sweep));
  report_findings(study, report);
  write_pictures(request, study, best.timing.latest, console);
  return report;
}

Report run_sweep(const Request& request, Console& console) {
  std::optional<Profile> profile = named_profile(request);
  const Setup widest = prepare_setup(widest_request(request), Task::bench, profile, console);
  std::vector<SweepPoint> points = sweep_points(widest);
  const std::vector<std::int64_t> rows = screen_points(points);
  require_a_pipelined_point(points);
  SweepCsv csv(request.csv);
  console.line(model_text(widest));
  warn_if_shared(widest.placement, console);
  if (!profile && !request.no_predict) {
    profile = measure_profile(widest, rows, console);
  }

  std::optional<BestPoint> best;
  for (std::size_t index = 0; index < points.size(); ++index) {
    stop_if_interrupted();
    const SweepRun& run = points[index].run;
    std::optional<BestPoint> result =
        run.problem.empty() ? run_point(points, index, profile, console) : std::nullopt;
    csv.add(point_json(points[index], points[0].run.measured_seconds));
    if (!result) {
      console.warn(
          fmt::format("point {}/{} did not run: {}", index + 1, points.size(), run.problem));
    } else if (run.kind == RunKind::pipelined &&
               (!best || result->timing.median() < best->timing.median())) {
      best = std::move(result);
    }
  }
  require_a_pipelined_point(points);
  return sweep_report(points, best.value(), console);
}

FlagGroup point_flags(Request& request) {
  const auto store_schedules = [&request](const std::string& text) {
    request.schedules = split_list(text);
    for (const std::string& name : request.schedules) {
      parse_choice(name, schedule_names());
    }
  };
  return {"Points (every combination runs)",
          {counts_flag("--micro-batch-sizes", request.micro_batch_sizes,
                       "Rows in a micro-batch (default: the batch, halved up to five times)"),
           {"--schedules", "NAME,...", "In place of --schedule", store_schedules},
           counts_flag("--stage-counts", request.stage_counts, "In place of --stages")}};
}

}  // namespace

Command sweep_command(Request& request) {
  const Flag csv = text_flag("--csv", "FILE", request.csv, "Write a line as each point ends");
  return {
      "sweep",
      "Time micro-batch sizes beside one device and the unpipelined split",
      {point_flags(request), model_flags(request), data_flags(request),
       timing_flags(request, "Steps to time at each point (default 5)", "Steps before (default 1)"),
       optimizer_flags(request), pipeline_flags(request),
       planner_flags(request, {no_predict_flag(request)}), device_flags(request),
       output_flags(request, {csv, report_flag(request)})},
      {"millrace sweep --model resnet18 --image-size 64 --micro-batch-sizes 2,4,8,16",
       "millrace sweep --model cnn --batch 256 --schedules 1f1b,zb-h1 --csv sweep.csv"},
      run_sweep};
}

}  // namespace millrace::cli
