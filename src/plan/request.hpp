#pragma once

// What a plan's options decide before the model is cut.

#include <cstdint>
#include <vector>

#include <millrace/plan.hpp>

#include "nn/network.hpp"
#include "plan/rows.hpp"

namespace millrace::planning {

struct Request {
  /// With `stages`, `chunks` and, unless their size was given, `micro_batches` filled in.
  PlanOptions options;
  std::vector<std::vector<Rows>> rows;  ///< This and the next are per replica.
  std::vector<Schedule> schedules;      ///< All have the same stages on the same devices.
};

/// `network` is fused. Throws InvalidArgument as plan() does, but does not look at the cuts' names.
Request resolve_request(const nn::Network& network, const PlanOptions& options);

/// The count that fills a pipeline well, for each of its devices.
inline constexpr int kDefaultMicroBatchesPerDevice = 4;

/// See micro_batch_floor.
std::int64_t row_floor(const nn::Network& network, const PlanOptions& options);
/// The most that Millrace may choose for a replica.
std::int64_t most_micro_batches(const nn::Network& network, const PlanOptions& options);

void require_between(const char* what, std::int64_t value, std::int64_t least, std::int64_t most);

}  // namespace millrace::planning
