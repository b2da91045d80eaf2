#pragma once

// The parts of `train` that serve an ensemble too.

#include "cli/report.hpp"
#include "cli/training.hpp"

namespace millrace::cli {

/// In all, counting those before a checkpoint that is resumed.
std::int64_t training_steps(const Job& job);
/// The classes with their rows, and the rows that an epoch leaves out.
void announce_data(const Job& job, const Loader& loader, Console& console);
/// No later loss would show that the last update overflowed.
void require_finite_weights(Trainer& trainer);
Report training_report(const Job& job, const Loader& loader, const Training& training);

}  // namespace millrace::cli
