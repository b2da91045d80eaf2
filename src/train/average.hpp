#pragma once

// An ensemble's prediction, on the host and in float64.

#include <millrace/trainer.hpp>

#include "runtime/executor.hpp"

namespace millrace::training {

/// The mean of the members' probabilities where a cross-entropy loss reads an output, else of their
/// values.
TensorMap average_outputs(const nn::Network& network, const std::vector<Evaluation>& members);

/// Those outputs, scored against the checked batch that the members saw. Throws InvalidArgument if
/// a loss reads no output. A user's loss runs on the first of the trainer's devices.
Evaluation score_average(runtime::Executor& executor, const std::vector<Evaluation>& members,
                         const Batch& batch);

}  // namespace millrace::training
