#include "train/engine.hpp"

#include <cmath>
#include <cstring>

#include "nn/optimizer.hpp"
#include "nn/parameter_groups.hpp"
#include "nn/state.hpp"
#include "runtime/weights.hpp"
#include "support/text.hpp"
#include "train/agreement.hpp"
#include "train/evaluation.hpp"

namespace millrace::training {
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

Engine::Engine(Plan plan, const Devices& devices, const Optimizer& optimizer,
               TrainerOptions options)
    : plan_(std::move(plan)),
      program_(plan_.program()),
      optimizer_(checked_optimizer(optimizer, options, program_.options)),
      options_(std::move(options)),
      resources_(agreed(program_, devices, optimizer_, options_), devices,
                 {.precision = program_.options.precision,
                  .autotune = options_.autotune,
                  .autotune_cache = options_.autotune_cache},
                 runtime::Executor::host_bytes(program_, {program_, options_.processes}),
                 options_.processes),
      executor_(resources_,
                runtime::GraphLauncher(resources_,
                                       runtime::EagerLauncher(resources_, nn::kind_of(optimizer),
                                                              state_count(optimizer)),
                                       options_.graphs, options_.on_warning)) {
  suggest_precision(program_.options, devices.info(0), options_);
  if (resources_.first_device().traits().needs_warm_up &&
      !program_.segment(SegmentKind::reduce).commands.empty()) {
    executor_.run(SegmentKind::reduce, {});  // Ranks connect at first use. The gradients are zero.
  }
  set_weights(nn::initial_state(program_.network, options_.seed));
  if (options_.traced_steps > 0) {
    tracer_ = std::make_unique<Tracer>(resources_, options_.traced_steps);
    executor_.set_observer(tracer_.get());
  }
}

void Engine::require_training(const char* call) const {
  if (program_.options.inference_only) {
    support::fail("{} needs a plan for training; plan without inference_only", call);
  }
}

void Engine::require_gradients(const char* call) const {
  require_training(call);
  if (accumulated_.rows == 0) {
    support::fail("{} found no gradients since the last update; call forward_backward first", call);
  }
}

void Engine::run(SegmentKind segment, runtime::HostIo io) {
  const std::shared_ptr<Outcome> outcome = accumulated_.outcome;
  io.step = outcome->index;
  io.done = [outcome](const std::exception_ptr& failure) {
    --outcome->pending;
    if (failure) {
      outcome->failure = failure;
    }
  };
  outcome->ticket = executor_.run(segment, std::move(io));
  ++outcome->pending;
}

void Engine::require_batch(const Batch& batch) const {
  require_training("forward_backward");
  const std::int64_t rows = check_batch(resources_, batch, true);
  if (resources_.spans_processes() && rows != resources_.local().shard.rows) {
    support::fail<DataError>(
        "the batch has {} rows but this process trains on {} of the plan's {}; give it the rows "
        "that shard_of names",
        rows, resources_.local().shard.rows, program_.options.batch);
  }
  if (!resources_.spans_processes() && rows != program_.options.batch) {
    support::fail<DataError>(
        "the batch has {} rows but the plan is for {}; drop leftover rows or plan for this size",
        rows, program_.options.batch);
  }
}

StepResult Engine::forward_backward(const Batch& batch, Accumulate accumulate, Checked checked) {
  if (checked == Checked::no) {
    require_batch(batch);
  }
  const std::int64_t rows = program_.options.batch;
  if (accumulated_.max_norm > 0) {
    support::fail("forward_backward follows clip_grad_norm; call update first, or clip afterwards");
  }
  undo_reduction();

  const auto outcome = std::make_shared<Outcome>();
  outcome->index = steps_ + 1;
  outcome->learning_rate = nn::learning_rate(optimizer_, options_.rate_schedule, outcome->index);
  outcome->rows = rows;
  outcome->executor = &executor_;
  accumulated_.outcome = outcome;

  runtime::HostIo io = upload_io(program_.network, batch, -resources_.local().shard.first, true);
  io.fill = [&, fill_field = std::move(io.fill)](const Command& upload, std::byte* host) {
    if (upload.payload == Payload::random_key) {
      const core::RandomKey key{options_.seed, rows_drawn_ + upload.rows.first};
      std::memcpy(host, &key, sizeof(key));
    } else {
      fill_field(upload, host);
    }
  };
  io.collect = [outcome, &network = program_.network, unchecked = has_labels_on_a_gpu(batch)](
                   const Command& download, const std::byte* host) {
    outcome->score.add(network, download.node, host, download.rows.count);
    if (!std::isfinite(outcome->score.loss)) {
      stop_at(outcome->index, "the loss", unchecked);
    }
  };
  const bool reduces = accumulate == Accumulate::last || program_.options.replicas == 1;
  run(reduces ? SegmentKind::forward_backward : SegmentKind::accumulate, std::move(io));
  outcome->batch_ticket = outcome->ticket;
  accumulated_.rows += rows;
  accumulated_.reduced = reduces;
  rows_drawn_ += rows;
  micro_batches_since_set_ += std::ssize(program_.rows[0]);
  return StepResult(outcome);
}

void Engine::reduce() {
  if (!accumulated_.reduced) {
    run(SegmentKind::reduce, {});
    accumulated_.reduced = true;
  }
}

/// Before more is added to reduced gradients, each element's sum must be left on one replica alone.
void Engine::undo_reduction() {
  if (!accumulated_.reduced || program_.options.replicas == 1) {
    return;
  }
  executor_.synchronize();
  runtime::clear_duplicate_gradients(resources_);
  accumulated_.reduced = false;
}

void Engine::clip_grad_norm(double max_norm) {
  require_gradients("clip_grad_norm");
  require_max_norm(max_norm, false);
  reduce();
  runtime::HostIo io;
  io.collect = [outcome = accumulated_.outcome, rows = static_cast<double>(accumulated_.rows)](
                   const Command& /*download*/, const std::byte* host) {
    outcome->gradient_norm = std::sqrt(load<double>(host)) / rows;
    if (!std::isfinite(*outcome->gradient_norm)) {
      stop_at(outcome->index, "a gradient");
    }
  };
  run(SegmentKind::clip, std::move(io));
  accumulated_.max_norm =
      accumulated_.max_norm > 0 ? std::min(accumulated_.max_norm, max_norm) : max_norm;
}

void Engine::update() {
  require_gradients("update");
  reduce();
  const std::int64_t step = steps_ + 1;
  core::UpdateScalars scalars = nn::update_scalars(optimizer_, accumulated_.outcome->learning_rate,
                                                   step, restored_.missed_steps);
  nn::apply_groups(program_.options.parameter_groups, accumulated_.outcome->learning_rate, scalars);
  scalars.gradient_scale = static_cast<float>(1 / static_cast<double>(accumulated_.rows));
  scalars.max_norm = static_cast<float>(accumulated_.max_norm);
  runtime::HostIo io;
  io.fill = [&](const Command& /*upload*/, std::byte* host) {
    std::memcpy(host, &scalars, sizeof(scalars));
  };
  io.collect = [step](const Command& /*download*/, const std::byte* host) {
    if (load<std::int32_t>(host) != 0) {
      stop_at(step, "a gradient");
    }
  };
  run(SegmentKind::update, std::move(io));
  accumulated_ = {};
  steps_ = step;
}

Evaluation Engine::evaluate(const Batch& batch, bool with_targets) {
  if (resources_.local().first_replica != 0) {
    support::fail("rank {} lacks replica 0, whose running statistics count; evaluate on rank 0",
                  options_.processes.rank());
  }
  return std::move(evaluate_on(std::array{&executor_}, program_, batch, with_targets).front());
}

TensorMap Engine::weights() {
  executor_.synchronize();
  TensorMap state = runtime::read_parameters(resources_, resources_.local().first_replica,
                                             &planning::StageLayout::weights);
  state.merge(runtime::read_statistics(resources_));
  for (const auto& [name, count] : counters_) {
    state[name] = Tensor(DType::int64, {});
    state[name].values<std::int64_t>()[0] = count + micro_batches_since_set_;
  }
  return state;
}

TensorMap Engine::gradients() {
  require_gradients("gradients");
  const double scale = gradient_scale();
  executor_.synchronize();
  runtime::gather_gradient_shares(resources_);
  TensorMap sums = runtime::read_parameters(resources_, resources_.local().first_replica,
                                            &planning::StageLayout::gradients);
  for (const nn::Node& node : program_.network.nodes) {
    for (std::size_t i = 0; i < node.groups.size(); ++i) {
      if (node.groups[i] == nn::kFrozen) {
        sums.erase(nn::state_name(node, node.signature().parameters[i]));
      }
    }
  }
  for (auto& entry : sums) {
    for (float& value : entry.second.values<float>()) {
      value *= static_cast<float>(scale);
    }
  }
  return sums;
}

std::vector<Timeline> Engine::timelines() {
  if (!tracer_) {
    support::fail("no steps were traced; set TrainerOptions::traced_steps to 1 or more");
  }
  executor_.synchronize();
  return tracer_->timelines(steps_);
}

void Engine::set_weights(const TensorMap& weights) {
  nn::require_state_fits(program_.network, weights);
  executor_.synchronize();
  require_same_weights(weights, options_.processes);
  runtime::write_weights(resources_, weights);
  micro_batches_since_set_ = 0;
  for (const int index : program_.graph.layers) {
    const nn::Node& node = program_.network.nodes[index];
    if (node.signature().counts_batches) {
      const auto given = weights.find(nn::counter_name(node));
      const bool usable = given != weights.end() && given->second.dtype() == DType::int64 &&
                          element_count(given->second.shape()) == 1;
      counters_[nn::counter_name(node)] = usable ? given->second.values<std::int64_t>()[0] : 0;
    }
  }
}

}  // namespace millrace::training
