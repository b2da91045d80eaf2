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

}  // namespace millrace::training
