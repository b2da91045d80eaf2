#include <algorithm>
#include <utility>

#include "cli/flags.hpp"
#include "cli/interrupt.hpp"
#include "cli/scaling_report.hpp"
#include "cli/text.hpp"

namespace millrace::cli {
namespace {

/// Up to here every number of replicas is measured, and beyond it they double.
constexpr int kEveryCountUpTo = 8;

/// The replicas are those of the largest run.
Setup prepare_scaling(Request request, Console& console) {
  if (needs_profile(request)) {
    refuse("`auto` could choose other work for each number of replicas; name the choice instead");
  }
  if (request.replicas == 0 && request.devices.empty()) {
    if (!request.replica_counts.empty()) {
      request.replicas = static_cast<int>(
          *std::max_element(request.replica_counts.begin(), request.replica_counts.end()));
    } else if (default_devices().starts_with("cpu")) {
      request.replicas =
          std::max(list_devices().back().threads / std::max(stages_of_cut(request), 1) /
                       std::max(request.threads, 1),
                   1);
    }
  }
  Setup setup = prepare_setup(request, Task::bench, std::nullopt, console);
  if (setup.request.data == kSyntheticData) {
    Request largest = setup.request;
    largest.batch *= setup.placement.replicas;
    setup.workload = resolve_workload(largest, Task::bench, console);
  }
  return setup;
}

std::vector<int> counts_to_measure(const Request& request, int most) {
  if (!request.replica_counts.empty()) {
    return {request.replica_counts.begin(), request.replica_counts.end()};
  }
  std::vector<int> counts{most};
  for (int count = 1; count < most; count += count < kEveryCountUpTo ? 1 : count) {
    counts.push_back(count);
  }
  return counts;
}

Report run_scaling(const Request& request, Console& console) {
  Setup setup = prepare_scaling(request, console);
  const int most = std::exchange(setup.placement.replicas, 1);
  const Job job = plan_job(setup, std::nullopt);
  console.line(copies_text("up to " + counted(most, "replica"), job));
  console.line("--batch counts per replica here, so that each always has the same work");
  warn_if_shared(job.placement, console);
  if (most == 1) {
    console.warn("the devices hold one replica, so there is nothing to compare it with");
  }

  ScalingOptions options{.plan = plan_options(setup),
                         .optimizer = job.optimizer,
                         .trainer = trainer_options(request, 0, console),
                         .loader = loader_options(job, Purpose::train, console),
                         .replica_counts = counts_to_measure(request, most),
                         .seconds = request.duration};
  options.warmup = request.warmup.value_or(options.warmup);
  options.steps = request.steps.value_or(request.duration > 0 ? 2 : options.steps);
  options.on_step = [&console, announced = 0](int replicas) mutable {
    stop_if_interrupted();
    if (std::exchange(announced, replicas) != replicas) {
      console.line("timing " + counted(replicas, "replica"));
    }
  };
  const Scaling scaling =
      measure_scaling(job.model, job.placement.devices.value(), job.workload.data.train, options);

  Report report = job_report(job);
  Json& settings = report.json["settings"];
  settings["replicas"] = scaling.runs.back().replicas;
  settings.erase("batch");
  settings["batch_per_replica"] = request.batch;
  settings["steps"] = options.steps;
  settings["warmup"] = options.warmup;
  settings["duration"] = options.seconds;
  report_scaling(scaling, request.batch, report);
  return report;
}

/// Gives a shared flag another help text, or with none removes it.
void reword_flag(std::vector<FlagGroup>& groups, const std::string& name, const std::string& help) {
  for (FlagGroup& group : groups) {
    std::erase_if(group.flags, [&](const Flag& flag) { return flag.name == name && help.empty(); });
    for (Flag& flag : group.flags) {
      flag.help = flag.name == name ? help : flag.help;
    }
  }
}

}  // namespace

Command scaling_command(Request& request) {
  const auto store_duration = [&request](const std::string& text) {
    request.duration = parse_real(text);
    if (request.duration <= 0) {
      refuse("'{}' is no length of time; give the seconds, above 0", text);
    }
  };
  FlagGroup length = timing_flags(request, "Steps to time on each number of replicas (default 20)",
                                  "Steps before (default 3)");
  length.flags.push_back({"--duration", "SECONDS",
                          "Time each number of replicas for at least this long", store_duration});
  length.flags.push_back(counts_flag("--replica-counts", request.replica_counts,
                                     "Those to time beside 1 (default: to 8, then doubling)"));
  std::vector<FlagGroup> groups{
      model_flags(request),     data_flags(request),     length,
      optimizer_flags(request), pipeline_flags(request), device_flags(request),
      output_flags(request)};
  reword_flag(groups, "--batch", "Rows in a step of each replica, not of all (default 32)");
  reword_flag(groups, "--replicas", "The most to time (default: the GPUs, or one for each core)");
  reword_flag(groups, "--weights", "");
  reword_flag(groups, "--lr-schedule", "");
  return {"scaling",
          "Time the same work per replica on 1 to N replicas, and explain what is lost",
          groups,
          {"millrace scaling --model resnet18 --image-size 32 --batch 16",
           "millrace scaling --model cnn --data /usr/share/datasets/fashion-mnist --duration 60"},
          run_scaling};
}

}  // namespace millrace::cli
