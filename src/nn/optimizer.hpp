#pragma once

#include <millrace/optimizer.hpp>

#include "core/optimizer_primitives.hpp"

namespace millrace::nn {

/// Throws InvalidArgument for a setting that torch.optim would refuse.
void require_valid(const Optimizer& optimizer, const RateSchedule& schedule);

core::OptimizerKind kind_of(const Optimizer& optimizer);

/// The `warmup` and `start` that every schedule has.
ConstantRate opening_of(const RateSchedule& schedule);
RateSchedule with_opening(RateSchedule schedule, const ConstantRate& opening);

/// The rate of update number `step`, counted from 1.
double learning_rate(const Optimizer& optimizer, const RateSchedule& schedule, std::int64_t step);

/// All but `gradient_scale` and `max_norm`. Cohort `i` has missed `missed_steps[i]` updates.
core::UpdateScalars update_scalars(const Optimizer& optimizer, double rate, std::int64_t step,
                                   const std::vector<std::int64_t>& missed_steps);

}  // namespace millrace::nn
