#pragma once

// Scoring rows without training. The replicas share them, and all use the running statistics of
// replica 0.

#include <millrace/trainer.hpp>

#include "runtime/executor.hpp"

namespace millrace::training {

/// Scores any number of rows on each of some executors of one program, with this process's replicas
/// alone. They get each micro-batch in turn, so they work at once. Waits.
std::vector<Evaluation> evaluate_on(std::span<runtime::Executor* const> executors,
                                    const Batch& batch, bool with_targets);

/// Joint. The same with all replicas. Every process gives the same rows, and gets the result.
Evaluation evaluate_jointly(runtime::Executor& executor, const Batch& batch, bool with_targets);

/// Joint. Each process gives the rows of its own replicas, and rank 0 gets the result of them all.
/// The caller has shared the running statistics.
Evaluation evaluate_shards(runtime::Executor& executor, const Batch& own, bool with_targets);

}  // namespace millrace::training
