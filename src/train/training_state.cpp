#include "train/training_state.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "nn/state.hpp"
#include "runtime/weights.hpp"
#include "support/text.hpp"
#include "train/trainer_impl.hpp"

namespace millrace::training {
namespace {

/// As far as its state depends on it.
std::string optimizer_kind_text(const Optimizer& optimizer) {
  if (!std::holds_alternative<Sgd>(optimizer)) {
    return optimizer_name(optimizer);
  }
  return state_count(optimizer) == 0 ? "sgd without momentum" : "sgd with momentum";
}

void require_moment_fits(const nn::Network& network, const TensorMap& moment,
                         const std::string& kind) {
  for (const int index : network.indices(nn::NodeKind::layer)) {
    const nn::Node& node = network.nodes[index];
    for (const nn::StateSpec& spec : node.signature().parameters) {
      const auto found = moment.find(nn::state_name(node, spec));
      if (found == moment.end() || found->second.dtype() != DType::float32 ||
          found->second.shape() != spec.shape) {
        support::fail<DataError>("it lacks the {} of '{}' as float32 {}; load its weights alone",
                                 kind, nn::state_name(node, spec), to_string(spec.shape));
      }
    }
  }
}

/// Calls visit(name, whether the plan updates it) for each parameter.
template <typename Visit>
void for_each_parameter(const nn::Network& network, Visit visit) {
  for (const int index : network.indices(nn::NodeKind::layer)) {
    const nn::Node& node = network.nodes[index];
    for (std::size_t i = 0; i < node.signature().parameters.size(); ++i) {
      visit(nn::state_name(node, node.signature().parameters[i]),
            node.needs_gradient && node.groups[i] != nn::kFrozen);
    }
  }
}

/// The distinct numbers of updates that parameters have missed, from 0 upwards.
std::vector<std::int64_t> cohorts_of(const TrainingState& state) {
  std::set<std::int64_t> missed{0};
  for (const auto& [name, steps] : state.parameter_steps) {
    missed.insert(state.steps - steps);
  }
  return {missed.begin(), missed.end()};
}

}  // namespace

std::string optimizer_name(const Optimizer& optimizer) {
  if (std::holds_alternative<Sgd>(optimizer)) {
    return "sgd";
  }
  return std::holds_alternative<Adam>(optimizer) ? "adam" : "adamw";
}

std::vector<std::string> moment_names(const Optimizer& optimizer) {
  if (std::holds_alternative<Sgd>(optimizer)) {
    return std::vector<std::string>(state_count(optimizer), "momentum_buffer");
  }
  return {"exp_avg", "exp_avg_sq"};
}

void require_finite(const TensorMap& tensors, const std::string& kind, std::int64_t step,
                    const std::string& path) {
  for (const auto& [name, tensor] : tensors) {
    if (tensor.dtype() != DType::float32) {
      continue;
    }
    const std::span<const float> values = tensor.values<float>();
    if (!std::all_of(values.begin(), values.end(), [](float v) { return std::isfinite(v); })) {
      throw NumericError(
          fmt::format("{}'{}' is not finite after step {}{}; lower the learning rate", kind, name,
                      step, path.empty() ? "" : fmt::format(", so {} was not written", path)),
          step);
    }
  }
}

TensorMap whole_weights(Trainer& trainer) {
  const runtime::Resources& resources = trainer.impl().resources;
  TensorMap weights = runtime::collect_stages(
      resources, resources.local().first_replica == 0 ? trainer.weights() : TensorMap());
  if (resources.processes().rank() == 0) {
    trainer.impl().add_counters(weights, true);
  }
  return weights;
}

TrainingState snapshot(Trainer& trainer) {
  Trainer::Impl& self = trainer.impl();
  self.require_training("save_checkpoint");
  self.executor.synchronize();
  if (self.accumulated.rows > 0) {
    support::fail("a checkpoint holds no gradients, and some are accumulated; save after update");
  }
  TrainingState state{.steps = self.steps,
                      .rows_drawn = self.rows_drawn,
                      .seed = self.options.seed,
                      .optimizer = self.optimizer,
                      .rate_schedule = self.options.rate_schedule,
                      .clip_grad_norm = self.options.clip_grad_norm};
  for_each_parameter(self.program.network, [&](const std::string& name, bool updated) {
    const auto listed = self.restored.parameter_steps.find(name);
    const std::int64_t steps =
        (listed != self.restored.parameter_steps.end() ? listed->second : self.restored.steps) +
        (updated ? self.steps - self.restored.steps : 0);
    if (steps < self.steps) {
      state.parameter_steps[name] = steps;
    }
  });
  for (int moment = 0; moment < state_count(self.optimizer); ++moment) {
    state.moments.push_back(runtime::read_moment(self.resources, moment));
  }
  state.weights = whole_weights(trainer);
  return state;
}

void require_restorable(const Trainer::Impl& self, const TrainingState& state) {
  if (self.program.options.inference_only) {
    support::fail(
        "a plan for inference has no optimizer to restore; give the file to load_weights");
  }
  if (self.accumulated.rows > 0) {
    support::fail("gradients are accumulated, which would outlast the load; load after update");
  }
  nn::require_state_fits(self.program.network, state.weights);
  if (optimizer_kind_text(state.optimizer) != optimizer_kind_text(self.optimizer)) {
    support::fail<DataError>(
        "it holds the state of {0}, and the optimizer is {1}; use {0}, or load its weights alone",
        optimizer_kind_text(state.optimizer), optimizer_kind_text(self.optimizer));
  }
  if (std::ssize(cohorts_of(state)) > core::kMaxCohorts) {
    support::fail<DataError>(
        "its parameters were thawed at more than {} different steps; load its weights alone",
        core::kMaxCohorts - 1);
  }
  const std::vector<std::string> names = moment_names(self.optimizer);
  for (std::size_t moment = 0; moment < names.size(); ++moment) {
    require_moment_fits(self.program.network, state.moments[moment], names[moment]);
  }
}

void restore(Trainer::Impl& self, const TrainingState& state, bool keep_settings) {
  self.set_weights(state.weights);
  for (int moment = 0; moment < std::ssize(state.moments); ++moment) {
    runtime::write_moment(self.resources, moment, state.moments[moment]);
  }
  self.restored = {state.steps, state.parameter_steps, cohorts_of(state)};
  std::map<std::string, int> cohorts;
  for (const auto& [name, steps] : state.parameter_steps) {
    const auto& missed = self.restored.missed_steps;
    cohorts[name] = static_cast<int>(std::find(missed.begin(), missed.end(), state.steps - steps) -
                                     missed.begin());
  }
  runtime::write_slices(self.resources, cohorts);
  self.steps = state.steps;
  self.rows_drawn = state.rows_drawn;
  if (!keep_settings) {
    self.optimizer = state.optimizer;
    self.options.seed = state.seed;
    self.options.rate_schedule = state.rate_schedule;
    self.options.clip_grad_norm = state.clip_grad_norm;
  }
}

}  // namespace millrace::training
