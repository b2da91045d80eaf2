#include "train/training_state.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "nn/state.hpp"
#include "runtime/weights.hpp"
#include "support/text.hpp"
#include "train/engine.hpp"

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
          fmt::format("{}'{}' is not finite after step {}, so {} was not written; lower the "
                      "learning rate",
                      kind, name, step, path),
          step);
    }
  }
}

TrainingState Engine::training_state() {
  require_training("save_checkpoint");
  executor_.synchronize();
  if (accumulated_.rows > 0) {
    support::fail("a checkpoint holds no gradients, and some are accumulated; save after update");
  }
  TrainingState state{.steps = steps_,
                      .rows_drawn = rows_drawn_,
                      .seed = options_.seed,
                      .optimizer = optimizer_,
                      .rate_schedule = options_.rate_schedule,
                      .clip_grad_norm = options_.clip_grad_norm};
  for_each_parameter(program_.network, [&](const std::string& name, bool updated) {
    const auto listed = restored_.parameter_steps.find(name);
    const std::int64_t steps =
        (listed != restored_.parameter_steps.end() ? listed->second : restored_.steps) +
        (updated ? steps_ - restored_.steps : 0);
    if (steps < steps_) {
      state.parameter_steps[name] = steps;
    }
  });
  for (int moment = 0; moment < state_count(optimizer_); ++moment) {
    state.moments.push_back(runtime::read_moment(resources_, moment));
  }
  if (resources_.local().first_replica == 0) {
    state.weights = weights();
  }
  return state;
}

void Engine::require_restorable(const TrainingState& state) const {
  if (program_.options.inference_only) {
    support::fail(
        "a plan for inference has no optimizer to restore; give the file to load_weights");
  }
  if (accumulated_.rows > 0) {
    support::fail("gradients are accumulated, which would outlast the load; load after update");
  }
  nn::require_state_fits(program_.network, state.weights);
  if (optimizer_kind_text(state.optimizer) != optimizer_kind_text(optimizer_)) {
    support::fail<DataError>(
        "it holds the state of {0}, and the optimizer is {1}; use {0}, or load its weights alone",
        optimizer_kind_text(state.optimizer), optimizer_kind_text(optimizer_));
  }
  if (std::ssize(cohorts_of(state)) > core::kMaxCohorts) {
    support::fail<DataError>(
        "its parameters were thawed at more than {} different steps; load its weights alone",
        core::kMaxCohorts - 1);
  }
  const std::vector<std::string> names = moment_names(optimizer_);
  for (std::size_t moment = 0; moment < names.size(); ++moment) {
    require_moment_fits(program_.network, state.moments[moment], names[moment]);
  }
}

void Engine::restore(const TrainingState& state, bool keep_settings) {
  set_weights(state.weights);
  for (int moment = 0; moment < std::ssize(state.moments); ++moment) {
    runtime::write_moment(resources_, moment, state.moments[moment]);
  }
  restored_ = {state.steps, state.parameter_steps, cohorts_of(state)};
  std::map<std::string, int> cohorts;
  for (const auto& [name, steps] : state.parameter_steps) {
    const auto& missed = restored_.missed_steps;
    cohorts[name] = static_cast<int>(std::find(missed.begin(), missed.end(), state.steps - steps) -
                                     missed.begin());
  }
  runtime::write_slices(resources_, cohorts);
  steps_ = state.steps;
  rows_drawn_ = state.rows_drawn;
  if (!keep_settings) {
    optimizer_ = state.optimizer;
    options_.seed = state.seed;
    options_.rate_schedule = state.rate_schedule;
    options_.clip_grad_norm = state.clip_grad_norm;
  }
}

}  // namespace millrace::training
