#pragma once

#include <cstdint>
#include <functional>

#include "plan/schedule/period.hpp"

namespace millrace::planning {

struct ScheduleProblem {
  std::vector<int> placement;
  int micro_batches = 1;
  std::vector<StageTimes> times;
  std::vector<int> slots;  ///< The most micro-batches that each stage may hold.
};

/// The few best schedules that it finds, the best first. Each pass takes the micro-batches in
/// ascending order. It is repeatable, and plays about `effort` actions in all.
[[nodiscard]] std::vector<Schedule> search_schedules(const ScheduleProblem& problem,
                                                     std::int64_t effort);

}  // namespace millrace::planning
