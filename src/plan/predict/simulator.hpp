#pragma once

#include <functional>
#include <limits>

#include <millrace/timeline.hpp>

#include "plan/program.hpp"

namespace millrace::planning {

struct Cost {
  double occupancy = 0;  ///< How long the command keeps its stream.
  double latency = 0;    ///< How much later its result is there.
};

struct CostModel {
  std::function<Cost(const Command&)> of;
  double launch = 0;  ///< The host's time for one command; an event takes a third of that.
  /// How many consecutive devices one thread issues the commands of.
  int devices_per_thread = std::numeric_limits<int>::max();
};

/// Plays forward-backward and update, with each command as early as its stream, its waits and the
/// host allow. Returns the step that follows `warm_up` others, and that the next one overlaps.
Timeline simulate(const Program& program, const CostModel& costs, int warm_up);

}  // namespace millrace::planning
