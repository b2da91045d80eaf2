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
  std::vector<std::vector<Rows>> rows;  ///< For each replica, its micro-batches.
  std::vector<Schedule> schedules;      ///< One per replica; all place the stages alike.
};

/// The model as these options make it run. Throws InvalidArgument.
nn::Network network_for(const Model& model, const PlanOptions& options);

/// `network` is fused. Throws InvalidArgument as plan() does, but does not look at the cuts' names.
Request resolve_request(const nn::Network& network, const PlanOptions& options);

/// As plan(), but without the proof, which takes most of the time. It must not be run.
Plan draft(const Model& model, const PlanOptions& options);

/// This many micro-batches for each device keep a pipeline's bubble small.
inline constexpr int kDefaultMicroBatchesPerDevice = 4;

/// Whether some batch norm takes its statistics from the rows that it trains on.
bool uses_batch_statistics(const nn::Network& network);
/// The fewest rows that the planner puts in a micro-batch by itself; see micro_batch_floor.
std::int64_t row_floor(const nn::Network& network, const PlanOptions& options);
/// The most micro-batches that the planner may choose for a replica.
std::int64_t most_micro_batches(const nn::Network& network, const PlanOptions& options);

void require_between(const char* what, std::int64_t value, std::int64_t least, std::int64_t most);

}  // namespace millrace::planning
