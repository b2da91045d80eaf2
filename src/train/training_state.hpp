#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <millrace/trainer.hpp>

namespace millrace::training {

/// All that one model's next step depends on, beside its batch. Nothing in it follows the plan.
struct TrainingState {
  std::int64_t steps = 0;
  /// Dropout's counter: with the seed, the whole random state.
  std::uint64_t rows_drawn = 0;
  std::uint64_t seed = 0;
  Optimizer optimizer;
  RateSchedule rate_schedule;
  double clip_grad_norm = 0;

  /// The updates of each parameter that has had fewer than `steps`, because it was frozen.
  std::map<std::string, std::int64_t> parameter_steps;

  TensorMap weights;
  std::vector<TensorMap> moments;  ///< As `moment_names`, each by the name of its parameter.
};

/// All the weights of replica 0 on rank 0, and none on the others. Joint if it spans processes.
TensorMap whole_weights(Trainer& trainer);
/// Joint. Only rank 0 gets the tensors.
TrainingState snapshot(Trainer& trainer);
/// Throws unless `restore` can take this state.
void require_restorable(const Trainer::Impl& self, const TrainingState& state);
/// Joint.
void restore(Trainer::Impl& self, const TrainingState& state, bool keep_settings);

/// "adam", "adamw" or "sgd".
std::string optimizer_name(const Optimizer& optimizer);
/// What torch.optim calls the values that the optimizer keeps for a parameter.
std::vector<std::string> moment_names(const Optimizer& optimizer);

/// Throws a NumericError that names the first such tensor, after `kind`, and the file that was not
/// written.
void require_finite(const TensorMap& tensors, const std::string& kind, std::int64_t step,
                    const std::string& path);

}  // namespace millrace::training
