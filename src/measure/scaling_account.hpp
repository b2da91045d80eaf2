#pragma once

// From traced steps to the figures of a ScalingRun. Nothing here touches a device.

#include <millrace/scaling.hpp>

namespace millrace::measuring {

/// Sums the steps of one run, so that a long one keeps no timelines.
class ScalingAccount {
 public:
  /// One name for each entry of the device list.
  ScalingAccount(const std::vector<std::string>& devices, int replicas, bool sharded = false);

  void add(const Timeline& step, bool starts_epoch);

  [[nodiscard]] std::int64_t steps() const { return std::ssize(sums_.step_times); }
  /// All but the efficiency, the loss and the readings. Needs two steps.
  [[nodiscard]] ScalingRun run() const;

 private:
  void add_traffic(const Span& span);

  ScalingRun sums_;
  /// A sharded optimizer has two collectives for each all-reduce, which go round once each.
  int laps_of_ring_;
  double seconds_ = 0;
};

/// Sets the efficiency and the loss of `run`.
void compare_with_one(const ScalingRun& one, ScalingRun& run);

}  // namespace millrace::measuring
