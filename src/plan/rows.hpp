#pragma once

#include <cstdint>
#include <vector>

#include <millrace/plan.hpp>

#include "core/runs.hpp"

namespace millrace::planning {

/// Consecutive rows of the batch.
struct Rows {
  std::int64_t first = 0;
  std::int64_t count = 0;
  core::Runs runs{count, count};  ///< How batch norm sees them.
};

/// For each replica, its micro-batches; the first of all is the largest. Exactly one of the
/// options' `micro_batches` and `micro_batch_size` is above 0. `normalises` says whether any layer
/// takes statistics.
std::vector<std::vector<Rows>> divide_rows(const PlanOptions& options, bool normalises);

/// The rows of the shortest run.
std::int64_t shortest_run(const std::vector<std::vector<Rows>>& replicas);

}  // namespace millrace::planning
