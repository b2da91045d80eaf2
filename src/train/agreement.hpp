#pragma once

// What processes compare before they train together. Collectives check nothing, so a difference
// would otherwise show as a hang, or as replicas that drift apart.

#include <millrace/trainer.hpp>

#include "plan/program.hpp"

namespace millrace::training {

/// Returns the program, once all processes have shown the same one and the same settings.
const planning::Program& agreed(const planning::Program& program, const Devices& devices,
                                const Optimizer& optimizer, const TrainerOptions& options);

void require_same_weights(const TensorMap& weights, const Processes& processes);

/// Joint. Runs `action`, and makes all processes throw if it throws in any, so that they stay in
/// step. `step` is that of a NumericError.
void fail_together(const Processes& processes, std::int64_t step,
                   const std::function<void()>& action);

}  // namespace millrace::training
