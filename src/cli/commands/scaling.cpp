#include <algorithm>
#include <utility>

#include "cli/flags/groups.hpp"
#include "cli/interrupt.hpp"
#include "cli/report.hpp"

namespace millrace::cli {
namespace {

/// Up to here every number of replicas is measured, and beyond it they double.
constexpr int kEveryCountUpTo = 8;

/// The replicas are those of the largest run.
Setup prepare_scaling(Request request, Console& console) {
  if (needs_profile(request)) {
    fail(
        "`auto` or `search` could choose other work for each number of replicas; name the choice "
        "instead");
  }
  PlacementOptions& placement = request.placement;
  const std::vector<int>& counts = request.scaling.replica_counts;
  if (placement.replicas == 0 && placement.devices.empty()) {
    const int available =
        default_devices().starts_with("cpu")
            ? list_devices().back().threads / std::max(placement.device_options.threads, 1)
            : static_cast<int>(support::split_list(default_devices()).size());
    placement.replicas = counts.empty()
                             ? std::max(available / std::max(stages_asked(request.plan), 1), 1)
                             : *std::max_element(counts.begin(), counts.end());
  }
  const int most =
      std::max(placement.replicas, static_cast<int>(support::split_list(placement.devices).size()));
  return prepare_setup(request, Task::bench, console, most);
}

std::vector<int> counts_to_measure(const Request& request, int most) {
  if (!request.scaling.replica_counts.empty()) {
    return request.scaling.replica_counts;
  }
  std::vector<int> counts{most};
  for (int count = 1; count < most; count += count < kEveryCountUpTo ? 1 : count) {
    counts.push_back(count);
  }
  return counts;
}

Report run_scaling(const Request& request, Console& console) {
  Setup setup = prepare_scaling(request, console);
  const int most = std::exchange(setup.placement.plan.replicas, 1);
  const Job job{setup, {plan(setup.classifier.model, setup.placement.plan)}};
  console.line(job_text(job, "up to " + counted(most, "replica")));
  console.line("--batch counts per replica here, so that each always has the same work");
  warn_if_shared(job, console);
  if (most == 1) {
    console.warn("the devices hold one replica, so there is nothing to compare it with");
  }

  ScalingOptions options{.plan = job.placement.plan,
                         .optimizer = job.optimizer,
                         .trainer = job.request.trainer,
                         .loader = job.request.loader,
                         .replica_counts = counts_to_measure(request, most),
                         .seconds = request.scaling.seconds};
  options.warmup = request.warmup.value_or(options.warmup);
  options.steps = request.training.steps.value_or(request.scaling.seconds > 0 ? 2 : options.steps);
  options.on_step = [&console, announced = 0](int replicas) mutable {
    stop_if_interrupted();
    if (std::exchange(announced, replicas) != replicas) {
      console.line("timing " + counted(replicas, "replica"));
    }
  };
  const Scaling scaling = measure_scaling(job.classifier.model, job.placement.devices.value(),
                                          job.classifier.data.train, options);

  Report report = job_report(job);
  Json& settings = report.json["settings"];
  settings["replicas"] = scaling.runs.back().replicas;
  settings.erase("batch");
  settings["batch_per_replica"] = request.plan.batch;
  settings["steps"] = options.steps;
  settings["warmup"] = options.warmup;
  settings["duration"] = options.seconds;
  report.objects.push_back(to_json(scaling, request.plan.batch));
  report.text = scaling_text(scaling, request.plan.batch, output_style());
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
  const auto store_counts = [&request](const std::string& text) {
    request.scaling.replica_counts.clear();
    for (const std::string& part : support::split_list(text)) {
      request.scaling.replica_counts.push_back(static_cast<int>(support::parse_count(part)));
    }
  };
  FlagGroup length = timing_flags(request, "Steps to time on each number of replicas (default 20)",
                                  "Steps before (default 3)");
  length.flags.push_back(seconds_flag("--duration", request.scaling.seconds,
                                      "Time each number of replicas for at least this long"));
  length.flags.push_back({"--replica-counts", "N,...",
                          "Those to time beside 1 (default: to 8, then doubling)", store_counts});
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
