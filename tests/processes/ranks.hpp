#pragma once

// Every rank of an MPI job runs these tests, in step.

#include <string>

#include <millrace/trainer.hpp>

namespace millrace::test {

/// "cpu" or "cuda".
[[nodiscard]] const std::string& device_kind();

/// A group over the test program's own communicator.
[[nodiscard]] Processes join_world(const ProcessOptions& options = {});

/// With all the plan's devices for a process alone, else with this rank's.
Trainer trainer_in(const Processes& processes, const Plan& planned, TrainerOptions options = {},
                   const Optimizer& optimizer = Adam{.lr = 0.01}, double timeout_seconds = 60);

/// This process's part of a batch: its rows of the fields that it reads.
[[nodiscard]] Batch own_rows(const TensorMap& rows, const Plan& planned,
                             const Processes& processes);

}  // namespace millrace::test
