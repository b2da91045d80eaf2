#pragma once

// What the text and the JSON of a scaling measurement share.

#include <array>

#include <millrace/scaling.hpp>

namespace millrace::report {

struct LossPart {
  const char* key;
  const char* title;
  double ScalingLoss::*share;
};

inline constexpr std::array<LossPart, 6> kLossParts{{
    {"all_reduce", "all-reduce", &ScalingLoss::all_reduce},
    {"data", "data", &ScalingLoss::data},
    {"host", "host", &ScalingLoss::host},
    {"transfer", "copies", &ScalingLoss::transfer},
    {"slow_device", "slow device", &ScalingLoss::slow_device},
    {"contention", "contention", &ScalingLoss::contention},
}};

/// `rows` is each replica's batch.
inline double rows_per_second(const ScalingRun& run, std::int64_t rows) {
  return static_cast<double>(rows * run.replicas) / run.step_seconds.value;
}

}  // namespace millrace::report
