#include <millrace/trainer.hpp>

#include <cmath>
#include <cstring>

#include "nn/optimizer.hpp"
#include "nn/parameter_groups.hpp"
#include "nn/state.hpp"
#include "runtime/weights.hpp"
#include "support/text.hpp"
#include "train/agreement.hpp"
#include "train/evaluation.hpp"
#include "train/labels.hpp"
#include "train/trainer_impl.hpp"

namespace millrace {
namespace {

using planning::Command;
using planning::Payload;
using planning::SegmentKind;

void require_max_norm(double max_norm, bool may_be_zero) {
  const bool valid = max_norm > 0 || (may_be_zero && max_norm == 0);
  if (!valid) {
    support::fail("the gradient norm cannot be clipped to {}; use a value above 0", max_norm);
  }
}

/// Runs before the devices are touched.
const Optimizer& checked_optimizer(const Optimizer& optimizer, const TrainerOptions& options,
                                   const PlanOptions& planned) {
  nn::require_valid(optimizer, options.rate_schedule);
  require_max_norm(options.clip_grad_norm, true);
  if (!planned.inference_only && state_count(optimizer) > planned.optimizer_states) {
    support::fail(
        "the optimizer keeps {} values per parameter but the plan has room for {}; set "
        "PlanOptions::optimizer_states to state_count(optimizer)",
        state_count(optimizer), planned.optimizer_states);
  }
  return optimizer;
}

void suggest_precision(const PlanOptions& planned, const DeviceInfo& device,
                       const TrainerOptions& options) {
  if (options.suggest_precision && options.on_warning && planned.precision == Precision::fp32 &&
      std::count(device.precisions.begin(), device.precisions.end(), Precision::bf16) > 0) {
    options.on_warning(fmt::format(
        "the plan is in fp32, which leaves the tensor cores of {} unused and gets cuDNN's slowest "
        "engines; set PlanOptions::precision to bf16, or to tf32 as PyTorch's convolutions do",
        device.name));
  }
}

bool has_labels_on_a_gpu(const Batch& batch) {
  return std::any_of(batch.begin(), batch.end(), [](const auto& entry) {
    return entry.second.residence == Residence::gpu && entry.second.dtype == DType::int64;
  });
}

[[noreturn]] void stop_at(std::int64_t step, const char* what, bool unchecked_labels = false) {
  throw NumericError(
      fmt::format(
          "{} is not finite at step {}; lower the learning rate, clip the gradient norm, or "
          "check the data for NaN{}",
          what, step, unchecked_labels ? " and for labels outside the model's classes" : ""),
      step);
}

template <typename T>
T load(const std::byte* host) {
  T value;
  std::memcpy(&value, host, sizeof(T));
  return value;
}

}  // namespace

Trainer::Impl::Impl(Plan given_plan, Devices given_devices, const Optimizer& given_optimizer,
                    TrainerOptions given_options)
    : plan(std::move(given_plan)),
      program(plan.program()),
      devices(std::move(given_devices)),
      optimizer(checked_optimizer(given_optimizer, given_options, program.options)),
      options(std::move(given_options)),
      resources(training::agreed(program, devices, optimizer, options), devices,
                {.precision = program.options.precision,
                 .autotune = options.autotune,
                 .autotune_cache = options.autotune_cache},
                runtime::Executor::host_bytes(program, {program, options.processes}),
                options.processes),
      executor(resources,
               runtime::GraphLauncher(resources,
                                      runtime::EagerLauncher(resources, nn::kind_of(optimizer),
                                                             state_count(optimizer)),
                                      options.graphs, options.on_warning)) {
  nn::Network regrouped = program.network;
  groups = nn::assign_groups(regrouped, program.options.parameter_groups);
  suggest_precision(program.options, devices.info(0), options);
  if (options.pack_weights) {
    resources.make_room_for_packed_weights();
  }
  if (resources.first_device().traits().needs_warm_up &&
      !program.segment(SegmentKind::reduce).commands.empty()) {
    executor.run(SegmentKind::reduce, {});  // Ranks connect at first use. The gradients are zero.
  }
  executor.synchronize();
  runtime::write_weights(resources, nn::initial_state(program.network, options.seed,
                                                      [&](int node) { return holds(node); }));
  if (options.traced_steps > 0) {
    trace(options.traced_steps);
  }
}

bool Trainer::Impl::holds(int node) const {
  return resources.local().owns(
      program.device_of(resources.local().first_replica, program.graph.stage_of[node]));
}

void Trainer::Impl::trace(int kept_steps) {
  executor.synchronize();
  tracer = std::make_unique<training::Tracer>(resources, kept_steps);
  executor.set_observer(tracer.get());
}

void Trainer::Impl::require_training(const char* call) const {
  if (program.options.inference_only) {
    support::fail("{} needs a plan for training; plan without inference_only", call);
  }
}

void Trainer::Impl::require_gradients(const char* call) const {
  require_training(call);
  if (accumulated.rows == 0) {
    support::fail("{} found no gradients since the last update; call forward_backward first", call);
  }
}

void Trainer::Impl::run(SegmentKind segment, runtime::HostIo io) {
  const std::shared_ptr<training::Outcome> outcome = accumulated.outcome;
  io.step = outcome->index;
  io.done = [outcome](const std::exception_ptr& failure) {
    --outcome->pending;
    if (failure) {
      outcome->failure = failure;
    }
  };
  outcome->ticket = executor.run(segment, std::move(io));
  ++outcome->pending;
}

void Trainer::Impl::require_batch(const Batch& batch) const {
  require_training("forward_backward");
  const std::int64_t rows =
      training::check_batch(resources, batch, true).value_or(resources.local().shard.rows);
  if (resources.spans_processes() && rows != resources.local().shard.rows) {
    support::fail<DataError>(
        "the batch has {} rows but this process trains on {} of the plan's {}; give it the rows "
        "that shard_of names",
        rows, resources.local().shard.rows, program.options.batch);
  }
  if (!resources.spans_processes() && rows != program.options.batch) {
    support::fail<DataError>(
        "the batch has {} rows but the plan is for {}; drop leftover rows or plan for this size",
        rows, program.options.batch);
  }
}

StepResult Trainer::Impl::enqueue_batch(const Batch& batch, Accumulate accumulate) {
  const std::int64_t rows = program.options.batch;
  if (accumulated.max_norm > 0) {
    support::fail("forward_backward follows clip_grad_norm; call update first, or clip afterwards");
  }
  undo_reduction();
  const training::CountedBatch counted(executor, batch, options.processes);

  const auto outcome = std::make_shared<training::Outcome>();
  outcome->index = steps + 1;
  outcome->learning_rate = nn::learning_rate(optimizer, options.rate_schedule, outcome->index);
  outcome->rows = rows;
  outcome->executor = &executor;
  for (const auto& [loss, ignored] : counted.ignored()) {
    outcome->score.labels -= ignored;
  }
  accumulated.outcome = outcome;

  runtime::HostIo io =
      training::upload_io(resources, counted.batch(), -resources.local().shard.first, true);
  io.fill = [&, fill_field = std::move(io.fill)](const Command& upload, std::byte* host) {
    if (upload.payload == Payload::random_key) {
      const core::RandomKey key{options.seed, rows_drawn + upload.rows.first};
      std::memcpy(host, &key, sizeof(key));
    } else {
      fill_field(upload, host);
    }
  };
  io.collect = [outcome, &network = program.network, unchecked = has_labels_on_a_gpu(batch)](
                   const Command& download, const std::byte* host) {
    outcome->score.add(network, download.node, host, download.rows.count);
    if (!std::isfinite(outcome->score.loss)) {
      stop_at(outcome->index, "the loss", unchecked);
    }
  };
  const bool reduces = accumulate == Accumulate::last || program.options.replicas == 1;
  run(reduces ? SegmentKind::forward_backward : SegmentKind::accumulate, std::move(io));
  outcome->batch_ticket = outcome->ticket;
  accumulated.rows += rows;
  accumulated.reduced = reduces;
  rows_drawn += rows;
  runs_since_set += program.runs_per_batch();
  return StepResult(outcome);
}

void Trainer::Impl::reduce() {
  if (!accumulated.reduced) {
    run(SegmentKind::reduce, {});
    accumulated.reduced = true;
  }
}

/// Before more is added to reduced gradients, each element's sum must be left on one replica alone.
void Trainer::Impl::undo_reduction() {
  if (!accumulated.reduced || program.options.replicas == 1) {
    return;
  }
  executor.synchronize();
  runtime::clear_duplicate_gradients(resources);
  accumulated.reduced = false;
}

Evaluation Trainer::Impl::evaluate(const Batch& batch, bool with_targets) {
  if (program.splits_replicas()) {
    return training::evaluate_jointly(executor, batch, with_targets);
  }
  if (resources.local().first_replica != 0) {
    support::fail("rank {} lacks replica 0, whose running statistics count; evaluate on rank 0",
                  options.processes.rank());
  }
  return std::move(training::evaluate_on(std::array{&executor}, batch, with_targets).front());
}

Trainer::Trainer(const Plan& plan, const Devices& devices, const Optimizer& optimizer,
                 const TrainerOptions& options)
    : impl_(std::make_unique<Impl>(plan, devices, optimizer, options)) {}

Trainer::Trainer(Trainer&& other) noexcept = default;
Trainer& Trainer::operator=(Trainer&& other) noexcept = default;
Trainer::~Trainer() = default;

StepResult Trainer::step(const Batch& batch) {
  StepResult result = forward_backward(batch);
  if (impl_->options.clip_grad_norm > 0) {
    clip_grad_norm(impl_->options.clip_grad_norm);
  }
  update();
  return result;
}

StepResult Trainer::forward_backward(const Batch& batch, Accumulate accumulate) {
  impl_->require_batch(batch);
  return impl_->enqueue_batch(batch, accumulate);
}

void Trainer::clip_grad_norm(double max_norm) {
  impl_->require_gradients("clip_grad_norm");
  require_max_norm(max_norm, false);
  impl_->reduce();
  runtime::HostIo io;
  io.collect = [outcome = impl_->accumulated.outcome,
                rows = static_cast<double>(impl_->accumulated.rows)](const Command& /*download*/,
                                                                     const std::byte* host) {
    outcome->gradient_norm = std::sqrt(load<double>(host)) / rows;
    if (!std::isfinite(*outcome->gradient_norm)) {
      stop_at(outcome->index, "a gradient");
    }
  };
  impl_->run(SegmentKind::clip, std::move(io));
  impl_->accumulated.max_norm =
      impl_->accumulated.max_norm > 0 ? std::min(impl_->accumulated.max_norm, max_norm) : max_norm;
}

void Trainer::update() {
  impl_->require_gradients("update");
  impl_->reduce();
  const std::int64_t step = impl_->steps + 1;
  core::UpdateScalars scalars =
      nn::update_scalars(impl_->optimizer, impl_->accumulated.outcome->learning_rate, step,
                         impl_->restored.missed_steps);
  nn::apply_groups(impl_->groups, impl_->accumulated.outcome->learning_rate, scalars);
  scalars.gradient_scale = static_cast<float>(1 / static_cast<double>(impl_->accumulated.rows));
  scalars.max_norm = static_cast<float>(impl_->accumulated.max_norm);
  runtime::HostIo io;
  io.fill = [&](const Command& /*upload*/, std::byte* host) {
    std::memcpy(host, &scalars, sizeof(scalars));
  };
  io.collect = [step](const Command& /*download*/, const std::byte* host) {
    if (load<std::int32_t>(host) != 0) {
      stop_at(step, "a gradient");
    }
  };
  impl_->run(SegmentKind::update, std::move(io));
  impl_->accumulated = {};
  impl_->steps = step;
}

Evaluation Trainer::evaluate(const Batch& batch) {
  return impl_->evaluate(batch, true);
}

TensorMap Trainer::predict(const Batch& batch) {
  return impl_->evaluate(batch, false).outputs;
}

std::vector<Timeline> Trainer::timelines() {
  return impl_->timelines(impl_->program.splits_replicas() ? impl_->options.processes
                                                           : Processes());
}

std::vector<Timeline> Trainer::Impl::timelines(const Processes& processes) {
  if (!tracer) {
    support::fail("no steps were traced; set TrainerOptions::traced_steps to 1 or more");
  }
  executor.synchronize();
  return tracer->timelines(steps, processes);
}

void Trainer::synchronize() {
  impl_->executor.synchronize();
}

std::int64_t Trainer::steps() const {
  return impl_->steps;
}

const Plan& Trainer::plan() const {
  return impl_->plan;
}

}  // namespace millrace
