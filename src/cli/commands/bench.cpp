#include <algorithm>

#include "cli/flags/groups.hpp"
#include "cli/report.hpp"
#include "support/table.hpp"

namespace millrace::cli {
namespace {

Report timing_report(const Job& job, const Study& study, const Timing& timing) {
  const double median = timing.median();
  const double rate = static_cast<double>(job.request.plan.batch) / median;
  Report report = job_report(job);
  report.json["settings"]["steps"] = timing.seconds.size();
  report.json["step_seconds"] = median;
  report.json["predicted_step_seconds"] =
      study.predicted ? Json(study.predicted->step_seconds) : Json();
  report.json["bubble_fraction"] = study.measured->bubble_fraction();
  report.json["step_times"] = timing.seconds;
  report.json["samples_per_second"] = rate;

  std::vector<std::string> memory;
  for (const DeviceMemory& device : job.plan.memory()) {
    memory.push_back(support::format_bytes(device.total()));
  }
  const auto range = std::minmax_element(timing.seconds.begin(), timing.seconds.end());
  report.text = support::table_text(
      {{"step", fmt::format("{} (median of {}; {} to {})", support::seconds_text(median),
                            timing.seconds.size(), support::seconds_text(*range.first),
                            support::seconds_text(*range.second))},
       {"predicted", study.predicted ? predicted_text(*study.predicted) : "-"},
       {"idle", fmt::format("{:.1f}%", 100 * study.measured->bubble_fraction())},
       {"rate", fmt::format("{:.1f} samples/s{}", rate,
                            job.request.placement.members > 0 ? " for each member" : "")},
       {"memory", joined(memory)},
       {"hardware", job.placement.infos().front().description}});
  return report;
}

Report run_bench(const Request& request, Console& console) {
  Job job = prepare_job(request, Task::bench, console);
  const TimingOptions options = timing_options(job.request, {}, console);
  Trainers trainers(job, console);
  warn_if_shared(job, console);
  const Timing timing = time_steps(trainers.members(), job.classifier.data.train, options);
  Study study = study_of(job, timing.latest);
  Report report = timing_report(job, study, timing);
  if (request.output.layers && job.profile) {
    study.layers = layer_times(job.plan, *job.profile, job.placement.devices.value());
    report.json["layers"] = Json::parse(to_json(study.layers));
    report.drawn += "\n" + layers_text(study.layers);
  }
  report_assumptions(job, report);
  report.json["settings"]["warmup"] = options.warmup;
  report_step(request, study, report);
  write_pictures(request, study, timing.latest, console);
  return report;
}

}  // namespace

Command bench_command(Request& request) {
  return {
      "bench",
      "Time training steps and show where the time goes",
      {model_flags(request), data_flags(request),
       timing_flags(request, "Steps to time (default 10)", "Steps before (default 3)"),
       optimizer_flags(request), pipeline_flags(request),
       planner_flags(request, {no_predict_flag(request)}), ensemble_flags(request),
       device_flags(request), process_flags(request),
       output_flags(request, {switch_flag("--layers", request.output.layers,
                                          "List each layer's passes, and show them in the trace"),
                              compare_flag(request), trace_flag(request), trace_steps_flag(request),
                              report_flag(request)})},
      {"millrace bench --model resnet18 --image-size 64 --stages 2 --report report.html",
       "millrace bench --model mlp --widths 1000,1000,1000 --replicas 2 --batch 256 --json"},
      run_bench,
      Joins::always};
}

}  // namespace millrace::cli
