#include <algorithm>
#include <set>

#include "cli/flags/groups.hpp"
#include "cli/interrupt.hpp"
#include "cli/report.hpp"
#include "support/file.hpp"

namespace millrace::cli {
namespace {

/// For the point with the most stages. Unless told otherwise that has one replica, with a stage on
/// each device and at least two.
Request widest_request(const Request& request) {
  const std::vector<std::int64_t>& counts = request.sweep.stage_counts;
  if (!counts.empty() && request.plan.stages > 0) {
    fail("--stage-counts replaces --stages; give one of them");
  }
  if (!request.sweep.schedules.empty() &&
      (request.tune.choose_schedule || request.plan.schedule != PlanOptions().schedule)) {
    fail("--schedules replaces --schedule; give one of them");
  }
  Request widest = request;
  if (!counts.empty()) {
    widest.plan.stages = static_cast<int>(*std::max_element(counts.begin(), counts.end()));
  }
  const int replicas = std::max(request.placement.replicas, 1);
  if (request.placement.devices.empty() && stages_asked(widest.plan) == 0) {
    widest.plan.stages =
        std::max(2, static_cast<int>(support::split_list(default_devices()).size()) / replicas);
  }
  if (request.placement.devices.empty() || stages_asked(widest.plan) == 0) {
    widest.placement.replicas = replicas;
  }
  return widest;
}

Report sweep_report(Setup setup, const Sweep& result, const TimingOptions& timing,
                    Console& console) {
  if (setup.placement.devices) {
    setup.placement.devices = setup.placement.devices->slice(0, result.chosen.plan.device_count());
  }
  if (!setup.request.output.csv.empty()) {
    support::replace_file(setup.request.output.csv, sweep_csv(result.runs));
  }
  const Job job{std::move(setup), result.chosen};
  Study study = study_of(job, result.timing.latest);
  study.sweep = result.runs;
  const Json runs = Json::parse(to_json(result.runs));
  const SweepRun* sound = best_for_training(result.runs);
  Report report = job_report(job);
  report.json["settings"]["steps"] = timing.steps;
  report.json["settings"]["warmup"] = timing.warmup;
  report.json["runs"] = runs;
  report.json["best"] = runs[result.best];
  report.json["best_for_training"] = sound != nullptr ? runs[sound - result.runs.data()] : Json();
  report.text = fmt::format("{}\nthe best: {}\n\n{}", model_text(job), summary_text(job.plan),
                            sweep_text(result.runs));
  report_assumptions(job, report);
  report_findings(study, report);
  write_pictures(job.request, study, result.timing.latest, console);
  return report;
}

/// A profile may also be one of this machine, so with it, flags that ask for timing are obeyed.
bool only_predicts(const Request& request) {
  const bool times = !request.placement.devices.empty() || request.training.steps ||
                     request.sweep.seconds > 0 || request.profile.afresh;
  const bool elsewhere = !request.profile.gpu.empty() || request.states_links();
  if (elsewhere &&
      (request.training.steps || request.sweep.seconds > 0 || request.profile.afresh)) {
    fail(
        "with --gpu or a link nothing is timed; leave --steps, --duration and --check-prediction "
        "out");
  }
  return elsewhere || (!request.profile.path.empty() && !times);
}

Report predict_sweep(Setup setup, const SweepOptions& options, Console& console) {
  if (!setup.profile) {
    const std::vector<std::int64_t> rows =
        rows_to_profile(setup.classifier.model, options.plan, {.choose_micro_batches = true});
    setup.profile = measure_profile(setup, rows, console);
  }
  if (!setup.profile) {
    fail("there is no profile to predict from; add --gpu or --profile");
  }
  const Sweep result = sweep(setup.classifier.model, *setup.profile, options);
  return sweep_report(std::move(setup), result, {.warmup = 0, .steps = 0}, console);
}

Report run_sweep(const Request& request, Console& console) {
  constexpr double kDefaultSeconds = 30;
  const Task task = only_predicts(request) ? Task::plan : Task::bench;
  Setup setup = prepare_setup(widest_request(request), task, console);
  SweepOptions options = request.sweep;
  options.plan = setup.placement.plan;
  options.optimizer = setup.optimizer;
  options.timing = timing_options(setup.request, options.timing, console);
  options.trainer = setup.request.trainer;
  options.tune = setup.request.tune;
  if (task == Task::plan) {
    return predict_sweep(std::move(setup), options, console);
  }
  if (!request.training.steps && options.seconds == 0) {
    options.seconds = kDefaultSeconds;
  }
  if (request.profile.afresh) {
    options.fresh_profile = [&](const auto& rows) { return measure_profile(setup, rows, console); };
  }
  options.profile = [&](const std::vector<std::int64_t>& rows) {
    console.line(model_text(setup));
    warn_if_shared(setup, console);
    if (!setup.profile && !request.profile.no_predict) {
      setup.profile = measure_profile(setup, rows, console);
    }
    return setup.profile;
  };
  options.on_start = [&](Trainer& trainer, std::size_t index, std::size_t count) {
    console.line(fmt::format("point {}/{}: {}", index + 1, count, summary_text(trainer.plan())));
    load_weights(setup, trainer);
  };
  std::set<std::size_t> named;
  options.on_end = [&](const std::vector<SweepRun>& runs, std::size_t count) {
    if (!request.output.csv.empty()) {
      support::replace_file(request.output.csv, sweep_csv(runs));
    }
    for (std::size_t index = 0; index < runs.size(); ++index) {
      if (!runs[index].problem.empty() && named.insert(index).second) {
        console.warn(
            fmt::format("point {}/{} did not run: {}", index + 1, count, runs[index].problem));
      }
    }
    stop_if_interrupted();
  };
  const Sweep result = sweep(setup.classifier.model, setup.placement.devices.value(),
                             setup.classifier.data.train, options);
  return sweep_report(std::move(setup), result, options.timing, console);
}

FlagGroup point_flags(Request& request) {
  const auto store_schedules = [&request](const std::string& text) {
    request.sweep.schedules = support::split_list(text);
    for (const std::string& name : request.sweep.schedules) {
      if (!support::exists(name)) {
        support::parse_choice(name, schedule_names());
      }
    }
  };
  return {
      "Points (every combination runs)",
      {counts_flag("--micro-batch-sizes", request.sweep.micro_batch_sizes,
                   "Rows in a micro-batch (default: the batch, halved up to five times)"),
       {"--schedules", "NAME|FILE,...", "In place of --schedule", store_schedules},
       switch_flag("--hold-cut", request.sweep.hold_cut,
                   "Give all points with as many stages one cut"),
       seconds_flag(
           "--duration", request.sweep.seconds,
           "Time on while the best points tie, up to this long (default 30, or 0 with --steps)"),
       switch_flag("--check-prediction", request.profile.afresh,
                   "Profile again before each turn, to tell the model's error from drift"),
       counts_flag("--stage-counts", request.sweep.stage_counts, "In place of --stages")}};
}

}  // namespace

Command sweep_command(Request& request) {
  const Flag csv =
      text_flag("--csv", "FILE", request.output.csv, "Write a line as each point ends");
  return {
      "sweep",
      "Time or predict micro-batch sizes beside one device and the unpipelined split",
      {point_flags(request), model_flags(request), data_flags(request),
       timing_flags(request, "Steps to time at each point (default 5)", "Steps before (default 1)"),
       optimizer_flags(request), pipeline_flags(request),
       planner_flags(request, machine_flags(request)), device_flags(request),
       output_flags(request, {csv, report_flag(request)})},
      {"millrace sweep --model resnet18 --image-size 64 --micro-batch-sizes 2,4,8,16",
       "millrace sweep --model cnn --batch 256 --schedules 1f1b,zb-h1 --csv sweep.csv"},
      run_sweep};
}

}  // namespace millrace::cli
