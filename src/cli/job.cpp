#include "cli/job.hpp"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <numeric>
#include <thread>

#include "cli/flags/resume.hpp"
#include "cli/interrupt.hpp"
#include "cli/ranks.hpp"
#include "cli/report.hpp"

namespace millrace::cli {
namespace {

Optimizer resolve_optimizer(const OptimizerFlags& flags) {
  if (flags.name == "sgd") {
    return Sgd{flags.lr, flags.momentum, flags.weight_decay.value_or(Sgd().weight_decay)};
  }
  if (flags.momentum != 0) {
    fail("{} takes no --momentum; leave it out, or add --optimizer sgd", flags.name);
  }
  if (flags.name == "adamw") {
    return AdamW{.lr = flags.lr, .weight_decay = flags.weight_decay.value_or(AdamW().weight_decay)};
  }
  return Adam{.lr = flags.lr, .weight_decay = flags.weight_decay.value_or(Adam().weight_decay)};
}

/// Empty if there is no folder to keep it in. That deserves a warning if convolutions are timed,
/// which takes long.
std::string autotune_cache_path(Console& console, bool autotune) {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  const char* home = std::getenv("HOME");
  std::filesystem::path folder;
  if (cache != nullptr && cache[0] == '/') {  // The XDG rules ignore a relative path.
    folder = std::filesystem::path(cache) / "millrace";
  } else if (home != nullptr) {
    folder = std::filesystem::path(home) / ".cache" / "millrace";
  }
  std::error_code failed;
  if (autotune) {  // Otherwise it is made when there is a choice to keep.
    std::filesystem::create_directories(folder, failed);
  }
  if (failed) {
    console.warn("--autotune cannot keep its choices; set XDG_CACHE_HOME to a writable folder");
  }
  return failed || folder.empty() ? "" : folder / "autotune";
}

/// After a GPU's failure the library aborts and throws, but a broken driver can hang in either.
void end_within(double seconds, const std::string& cause) {
  std::thread([seconds, line = "millrace: " + cause] {
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
    Console().line(line);
    print_last_words();
    std::_Exit(1);
  }).detach();
}

Classifier open_for(const Request& request, Task task, int replicas, Console& console) {
  ClassifierOptions options = request.classifier;
  options.members = request.placement.members;
  options.purpose = task == Task::evaluate ? Purpose::evaluate : Purpose::train;
  options.on_warning = console.warning_handler();
  if (task != Task::evaluate) {
    const std::int64_t batch = request.plan.batch * replicas;
    options.synthetic_rows = ((options.synthetic_rows - 1) / batch + 1) * batch;
  }
  return open_classifier(options);
}

Placement place_for(const Setup& setup) {
  const Request& request = setup.request;
  PlanOptions plan = request.plan;
  plan.optimizer_states = state_count(setup.optimizer);
  plan.inference_only = setup.task == Task::evaluate;
  for (const ScheduleInfo& schedule : built_in_schedules()) {
    if (request.tune.choose_schedule && plan.chunks > 1 && schedule.takes_chunks) {
      plan.schedule = schedule.name;  // Until the planner chooses.
    }
  }
  PlacementOptions options = request.placement;
  options.open = setup.task != Task::plan;
  if (setup.profile && !options.precision) {
    options.precision = setup.profile->precisions().back();
  }
  if (setup.profile && !options.open && options.devices.empty()) {
    options.replicas = std::max(options.replicas, 1);  // The plan is for another machine.
  }
  Placement placement = place(setup.classifier.model, plan, options);
  keep_micro_batches(request, placement.plan);
  if (setup.task == Task::plan && !request.flags.contains("--processes-per-replica")) {
    const int stages = placement.plan.stages;
    const int per_host = request.profile.devices_per_host;
    placement.plan.processes_per_replica = plan.neighbours == Neighbours::replicas ? stages
                                           : request.profile.network && stages > per_host
                                               ? stages / std::gcd(stages, per_host)
                                               : 1;
  }
  return placement;
}

}  // namespace

DeviceOptions device_options(const Request& request, Console& console) {
  DeviceOptions options = request.placement.device_options;
  options.on_warning = console.warning_handler();
  options.on_failure = std::bind_front(end_within, options.timeout_seconds);
  return options;
}

Setup prepare_setup(Request request, Task task, Console& console, int replicas) {
  if (request.classifier.data.empty() && (task == Task::bench || task == Task::plan)) {
    request.classifier.data = kSyntheticData;
  }
  if (request.tune.choose_micro_batches && request.plan.micro_batch_size > 0) {
    fail("--micro-batches auto chooses the size; leave it or --micro-batch-size out");
  }
  if (request.placement.members > 0 && request.processes().size() > 1) {
    fail("--ensemble trains all members from one process; start it without mpirun or srun");
  }
  request.placement.device_options = device_options(request, console);
  request.trainer.on_warning = console.warning_handler();
  request.trainer.processes = request.processes();
  request.trainer.autotune_cache = autotune_cache_path(console, request.trainer.autotune);
  request.trainer.pack_weights = request.tune.memory_limit == 0;
  request.loader.on_warning = own_warnings(request, console);
  Setup setup{request, task, resolve_optimizer(request.optimizer), named_profile(request),
              open_for(request, task, replicas, console)};
  if (!request.groups["--no-decay"].empty() &&
      std::visit([](const auto& own) { return own.weight_decay == 0; }, setup.optimizer)) {
    console.warn("--no-decay changes nothing, because there is no decay; add --weight-decay");
  }
  setup.placement = place_for(setup);
  setup.request.loader.devices = setup.placement.devices;
  return setup;
}

Job prepare_job(const Request& request, Task task, Console& console) {
  Setup setup = prepare_setup(request, task, console);
  const Model& model = setup.classifier.model;
  const PlanOptions& options = setup.placement.plan;
  // A prediction is for one model, so an ensemble gets one only if it must be profiled anyway.
  const bool predicts = (task == Task::bench || task == Task::plan) &&
                        !request.profile.no_predict && request.placement.members == 0;
  if (!setup.profile && task != Task::evaluate && request.processes().rank() == 0 &&
      (predicts || needs_profile(request))) {
    static_cast<void>(plan(model, options));  // Refuses a wrong request before the wait.
    setup.profile = measure_profile(setup, rows_to_profile(model, options, request.tune), console);
  }
  stop_if_interrupted();
  ChosenPlan chosen = choose_plan(model, options, setup.profile, request.tune, request.processes());
  return {std::move(setup), std::move(chosen)};
}

void load_weights(const Setup& setup, Members members) {
  try {
    setup.classifier.load_weights(members);
  } catch (const DataError& error) {
    fail("'{}' does not fit {}: {}", setup.request.classifier.weights,
         setup.classifier.description.name, error.what());
  }
}

Trainers::Trainers(Job& job, Console& console) {
  const Request& request = job.request;
  compare_ranks(request, console);
  if (request.placement.members > 0) {
    ensemble_.emplace(job.plan, job.placement.devices.value(), request.placement.members,
                      job.optimizer, request.trainer);
  } else {
    trainer_.emplace(job.plan, job.placement.devices.value(), job.optimizer, request.trainer);
  }
  load_weights(job, members());
  job.classifier.weights.clear();
  console.line(job_text(job));
}

ProgressHandler interruptible_progress(Console& console) {
  return [&console](const Progress& progress) {
    console.show(progress);
    stop_if_interrupted();
  };
}

TimingOptions timing_options(Request& request, TimingOptions defaults, Console& console) {
  defaults.warmup = request.warmup.value_or(defaults.warmup);
  defaults.steps = request.training.steps.value_or(defaults.steps);
  defaults.kept_steps = std::max(defaults.kept_steps, request.output.trace_steps);
  defaults.loader = request.loader;
  defaults.on_progress = interruptible_progress(console);
  const std::int64_t warmup = request.training.lr_warmup;
  request.trainer.rate_schedule = ConstantRate{.warmup = warmup};
  if (request.training.cosine_decay) {
    request.trainer.rate_schedule =
        CosineRate{.steps = defaults.warmup + defaults.steps, .warmup = warmup};
  }
  return defaults;
}

void warn_if_shared(const Setup& setup, Console& console) {
  if (is_shared(setup)) {
    console.warn("the devices share hardware, so these times do not show what separate ones gain");
  }
}

}  // namespace millrace::cli
