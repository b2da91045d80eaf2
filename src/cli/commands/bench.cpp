#include <algorithm>

#include "cli/ensemble.hpp"
#include "cli/flags.hpp"
#include "cli/ranks.hpp"
#include "cli/steps.hpp"
#include "cli/study.hpp"
#include "cli/text.hpp"

namespace millrace::cli {
namespace {

constexpr std::int64_t kBenchSteps = 10;
constexpr std::int64_t kBenchWarmup = 3;

Report timing_report(const Job& job, const Study& study, const Timing& timing) {
  const double median = timing.median();
  const double rate = static_cast<double>(job.request.batch) / median;
  Report report = job_report(job);
  report.json["settings"]["steps"] = timing.seconds.size();
  report.json["settings"]["warmup"] = job.request.warmup.value_or(kBenchWarmup);
  report.json["step_seconds"] = median;
  report.json["predicted_step_seconds"] =
      study.predicted ? Json(study.predicted->step_seconds) : Json();
  report.json["bubble_fraction"] = study.measured->bubble_fraction();
  report.json["step_times"] = timing.seconds;
  report.json["samples_per_second"] = rate;

  std::vector<std::string> memory;
  for (const DeviceMemory& device : job.plan.memory()) {
    memory.push_back(bytes_text(device.total()));
  }
  const auto range = std::minmax_element(timing.seconds.begin(), timing.seconds.end());
  report.text = table_text(
      {{"step",
        fmt::format("{} (median of {}; {} to {})", duration_text(median), timing.seconds.size(),
                    duration_text(*range.first), duration_text(*range.second))},
       {"predicted", study.predicted ? duration_text(study.predicted->step_seconds) : "-"},
       {"idle", fmt::format("{:.1f}%", 100 * study.measured->bubble_fraction())},
       {"rate", fmt::format("{:.1f} samples/s", rate)},
       {"memory", joined(memory)},
       {"hardware", infos_of(job.placement).front().description}});
  return report;
}

Report run_bench(const Request& request, Console& console) {
  if (request.ensemble > 0) {
    return bench_ensemble(request, request.warmup.value_or(kBenchWarmup),
                          request.steps.value_or(kBenchSteps), console);
  }
  Job job = prepare_job(request, Task::bench, console);
  console.line(job_text(job));
  warn_if_shared(job.placement, console);
  const Timing timing = time_steps(job, request.warmup.value_or(kBenchWarmup),
                                   request.steps.value_or(kBenchSteps), console);
  const Study study = study_of(job, timing.latest);
  Report report = timing_report(job, study, timing);
  report_step(request, study, report);
  write_pictures(request, study, timing.latest, console);
  return report;
}

}  // namespace

Command bench_command(Request& request) {
  return {"bench",
          "Time training steps and show where the time goes",
          {model_flags(request), data_flags(request),
           timing_flags(request, "Steps to time (default 10)", "Steps before (default 3)"),
           optimizer_flags(request), pipeline_flags(request),
           planner_flags(request, {no_predict_flag(request)}), ensemble_flags(request),
           device_flags(request), process_flags(request),
           output_flags(request,
                        {trace_flag(request), trace_steps_flag(request), report_flag(request)})},
          {"millrace bench --model resnet18 --image-size 64 --stages 2 --report report.html",
           "millrace bench --model mlp --widths 1000,1000,1000 --replicas 2 --batch 256 --json"},
          run_bench,
          /*spans_processes=*/true};
}

}  // namespace millrace::cli
