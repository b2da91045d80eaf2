#include "cli/job.hpp"

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "cli/interrupt.hpp"
#include "cli/ranks.hpp"
#include "cli/resume.hpp"
#include "cli/text.hpp"

namespace millrace::cli {
namespace {

Optimizer resolve_optimizer(const Request& request) {
  if (request.optimizer == "sgd") {
    return Sgd{request.lr, request.momentum, request.weight_decay.value_or(Sgd().weight_decay)};
  }
  if (request.momentum != 0) {
    refuse("{} takes no --momentum; leave it out, or add --optimizer sgd", request.optimizer);
  }
  if (request.optimizer == "adamw") {
    return AdamW{.lr = request.lr,
                 .weight_decay = request.weight_decay.value_or(AdamW().weight_decay)};
  }
  return Adam{.lr = request.lr, .weight_decay = request.weight_decay.value_or(Adam().weight_decay)};
}

/// Empty, after a warning, if there is no folder to keep it in.
std::string autotune_cache_path(Console& console) {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  const char* home = std::getenv("HOME");
  std::filesystem::path folder;
  if (cache != nullptr && cache[0] == '/') {  // The XDG rules ignore a relative path.
    folder = std::filesystem::path(cache) / "millrace";
  } else if (home != nullptr) {
    folder = std::filesystem::path(home) / ".cache" / "millrace";
  }
  std::error_code failed;
  std::filesystem::create_directories(folder, failed);
  if (failed) {
    console.warn("--autotune cannot keep its choices; set XDG_CACHE_HOME to a writable folder");
    return {};
  }
  return folder / "autotune";
}

}  // namespace

PlanOptions pipeline_options(const Request& request) {
  PlanOptions options{.stages = stages_of_cut(request),
                      .split_before = request.split_before,
                      .batch = request.batch,
                      .micro_batches = request.micro_batches,
                      .micro_batch_size = request.micro_batch_size,
                      .chunks = request.chunks,
                      .custom_schedule = request.custom_schedule,
                      .recompute = request.recompute,
                      .shard_optimizer = request.shard_optimizer,
                      .workspace_bytes = request.workspace_bytes};
  if (request.schedule == kAuto) {
    options.schedule = request.chunks > 1 ? "interleaved" : "1f1b";  // Until the planner chooses.
  } else if (!request.custom_schedule) {
    options.schedule = request.schedule;
  }
  if (!request.freeze.empty()) {
    options.parameter_groups = {{.names = request.freeze, .frozen = true}};
  }
  return options;
}

PlanOptions plan_options(const Setup& setup) {
  PlanOptions options = pipeline_options(setup.request);
  options.stages = setup.placement.stages;
  options.replicas = setup.placement.replicas * setup.request.processes.size();
  options.precision = setup.placement.precision;
  options.optimizer_states = state_count(setup.optimizer);
  options.inference_only = setup.task == Task::evaluate;
  keep_micro_batches(setup.request, options);
  return options;
}

TuneOptions tune_options(const Request& request) {
  return {.choose_micro_batches = request.choose_micro_batches,
          .choose_schedule = request.schedule == kAuto,
          .memory_limit = request.memory_limit};
}

Setup prepare_setup(const Request& typed, Task task, const std::optional<Profile>& profile,
                    Console& console) {
  Request request = typed;
  if (request.data.empty() && (task == Task::bench || task == Task::plan)) {
    request.data = kSyntheticData;
  }
  if (request.choose_micro_batches && request.micro_batch_size > 0) {
    refuse("--micro-batches auto chooses the size; leave it or --micro-batch-size out");
  }
  const Optimizer optimizer = resolve_optimizer(request);
  Workload workload = resolve_workload(request, task, console);
  const Model model = models::by_name(workload.model_name, workload.model_options);
  Placement placement = resolve_placement(request, task, model, profile, console);
  return {request, task, std::move(workload), std::move(placement), model, optimizer};
}

Job plan_job(const Setup& setup, const std::optional<Profile>& profile) {
  if (profile) {
    Tuning tuning = tune(setup.model, plan_options(setup), *profile, tune_options(setup.request));
    const Plan chosen = tuning.best.plan;
    return {setup, chosen, profile, std::move(tuning)};
  }
  Job job{setup, plan(setup.model, plan_options(setup))};
  const std::int64_t limit = setup.request.memory_limit;
  if (limit > 0 && fullest_device(job.plan) > limit) {
    refuse(
        "the plan needs {} on a device, past the --memory-limit of {}; add --micro-batches auto "
        "or --recompute, or use more stages",
        bytes_text(fullest_device(job.plan)), bytes_text(limit));
  }
  return job;
}

Job prepare_job(const Request& request, Task task, Console& console) {
  std::optional<Profile> profile = named_profile(request);
  const Setup setup = prepare_setup(request, task, profile, console);
  if (request.processes.rank() > 0) {
    return follow_rank_zero(setup);
  }
  const bool predicts = (task == Task::bench || task == Task::plan) && !request.no_predict;
  if (!profile && task != Task::evaluate && (predicts || needs_profile(request))) {
    // Refuses a wrong request before the wait.
    static_cast<void>(plan(setup.model, plan_options(setup)));
    profile = measure_profile(
        setup, rows_to_profile(setup.model, plan_options(setup), tune_options(request)), console);
  }
  stop_if_interrupted();
  Job job = plan_job(setup, profile);
  lead_ranks(job);
  return job;
}

std::int64_t fullest_device(const Plan& plan) {
  std::int64_t bytes = 0;
  for (const DeviceMemory& memory : plan.memory()) {
    bytes = std::max(bytes, memory.total());
  }
  return bytes;
}

TrainerOptions trainer_options(const Request& request, std::int64_t steps, Console& console) {
  TrainerOptions options{.seed = request.seed,
                         .clip_grad_norm = request.clip_grad_norm,
                         .graphs = !request.no_graphs,
                         .autotune = request.autotune,
                         .autotune_cache = request.autotune ? autotune_cache_path(console) : "",
                         .on_warning = console.warning_handler(),
                         .processes = request.processes,
                         .suggest_precision = false};  // fp32 is no default here.
  if (request.lr_schedule == "cosine") {
    options.rate_schedule = CosineRate{.steps = std::max<std::int64_t>(steps, 1)};
  }
  return options;
}

void give_weights(const Job& job, const TensorMap& weights, const std::string& path,
                  Trainer& trainer) {
  const std::string& classifier = job.workload.classifier;
  const bool replaces = job.request.replace_classifier;
  try {
    trainer.set_weights(weights, replaces ? LoadOptions{.skip = {classifier}} : LoadOptions{});
  } catch (const DataError& error) {
    const std::string cause = error.what();
    const bool curable = job.task == Task::train && !replaces &&
                         cause.find(fmt::format(" {}.weight", classifier)) != std::string::npos;
    refuse(
        "'{}' does not fit {}: {}{}", path, job.workload.model_name, cause,
        curable ? fmt::format(", or add --replace-classifier to train a new {}", classifier) : "");
  }
}

Trainer make_trainer(Job& job, std::int64_t steps, Console& console, int traced_steps) {
  const Request& request = job.request;
  TrainerOptions options = trainer_options(request, steps, console);
  options.traced_steps = traced_steps;
  compare_ranks(job, steps, console);
  Trainer trainer(job.plan, job.placement.devices.value(), job.optimizer, options);
  if (job.workload.weights) {
    give_weights(job, *job.workload.weights, request.weights, trainer);
    job.workload.weights.reset();
  }
  return trainer;
}

int worker_count(const Job& job) {
  return job.request.workers.value_or(job.placement.devices ? job.placement.devices->spare_cores()
                                                            : 1);
}

LoaderOptions loader_options(const Job& job, Purpose purpose, Console& console) {
  const Request& request = job.request;
  return {.batch = request.batch,
          .purpose = purpose,
          .shuffle = !request.no_shuffle,
          .seed = request.seed,
          .workers = worker_count(job),
          .shard = purpose == Purpose::train ? shard_of(job.plan, request.processes) : Shard{},
          .devices = job.placement.devices,
          .skip_unreadable = request.skip_unreadable,
          .on_warning = own_warnings(request, console)};
}

}  // namespace millrace::cli
