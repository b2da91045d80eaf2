#pragma once

#include <cstdint>

#include <millrace/training.hpp>

namespace millrace::training {

/// What the steps before a run of `train` were trained with.
struct EarlierRates {
  Optimizer optimizer;
  RateSchedule schedule;
};

/// Gives the trainers the rate schedule of a run that ends at step `steps`, as
/// TrainingOptions::lr_warmup describes, and says how it differs from the earlier one.
void set_run_schedule(Members members, const TrainingOptions& options, std::int64_t steps,
                      const EarlierRates& earlier);

}  // namespace millrace::training
