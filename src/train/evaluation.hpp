#pragma once

#include <millrace/trainer.hpp>

#include "runtime/executor.hpp"

namespace millrace::training {

/// Scores any number of rows on each of some executors of one program. They get each micro-batch
/// in turn, so they work at once. Waits.
std::vector<Evaluation> evaluate_on(std::span<runtime::Executor* const> executors,
                                    const planning::Program& program, const Batch& batch,
                                    bool with_targets);

}  // namespace millrace::training
