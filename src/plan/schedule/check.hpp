#pragma once

// Whether a schedule from a file, or from a user's code, can run.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include <millrace/schedule.hpp>

namespace millrace::planning {

// Planning takes time and memory in proportion to visits * devices.
constexpr std::int64_t kMaxDevicesPerReplica = 64;
constexpr std::int64_t kMaxStages = 256;
constexpr std::int64_t kMaxVisits = 65'536;  ///< Stages * micro-batches * replicas.

struct ScheduleFault {
  int device = -1;        ///< -1 if no action is to blame.
  std::size_t index = 0;  ///< In that device's list.
  std::string cause;      ///< With the remedy.
};

/// The first thing that is wrong with any schedule, a deadlock included.
std::optional<ScheduleFault> find_fault(const Schedule& schedule);

/// Requires a schedule that has no other fault. The cause shows the cycle of waiting actions.
std::optional<ScheduleFault> find_deadlock(const Schedule& schedule);

/// Throws what `find_fault` finds as an InvalidArgument.
void require_valid(const Schedule& schedule);

}  // namespace millrace::planning
