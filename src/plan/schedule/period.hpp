#pragma once

// A quick model of a pipeline, in which only the passes and the links take time. Searches try
// thousands of cuts or schedules on it, and then simulate the real programs of the best few.

#include <vector>

#include <millrace/schedule.hpp>

namespace millrace::planning {

struct StageTimes {
  double forward = 0;  ///< This and the next two are of one micro-batch.
  double input_gradient = 0;
  double weight_gradient = 0;
  double update = 0;
  /// To the next stage, or back: how long a transfer keeps the link, and how much later it arrives.
  double occupancy = 0;
  double latency = 0;

  [[nodiscard]] double of(ActionKind kind) const;
  /// Forward to the next stage, and the gradient back.
  [[nodiscard]] double both_transfers() const { return 2 * (occupancy + latency); }
};

/// When each micro-batch's input and gradient reach each stage.
class Arrivals {
 public:
  Arrivals(const std::vector<StageTimes>& times, int micro_batches);

  /// Infinite until the action before has been entered.
  [[nodiscard]] double of(const Action& action) const;
  /// Enters an action that ends at that time. Returns when its result arrives.
  double finish(const Action& action, double end);

 private:
  [[nodiscard]] std::size_t index(int stage, bool backward, int micro_batch) const;

  const std::vector<StageTimes>* times_;
  int micro_batches_;
  std::vector<double> arrivals_;
  std::vector<double> links_free_;  ///< By stage and direction.
};

/// The time from one step to the next, once they overlap. `order` holds the actions of a schedule
/// in any order in which they can run, and `placement` gives each stage's device.
[[nodiscard]] double period(const std::vector<Action>& order, const std::vector<int>& placement,
                            const std::vector<StageTimes>& times);

/// No schedule has a shorter period, if each stage holds at most `slots` micro-batches.
[[nodiscard]] double least_period(const std::vector<int>& placement, int micro_batches,
                                  const std::vector<StageTimes>& times,
                                  const std::vector<int>& slots);

}  // namespace millrace::planning
