#include "plan/rows.hpp"

#include <algorithm>

#include "support/text.hpp"

namespace millrace::planning {
namespace {

using Division = std::vector<std::vector<Rows>>;

/// Into whole multiples of `unit` rows, whose numbers differ by at most one, larger first.
std::vector<Rows> divide_evenly(Rows all, std::int64_t parts, std::int64_t unit) {
  const std::int64_t units = (all.count + unit - 1) / unit;
  std::vector<Rows> divided;
  for (std::int64_t part = 0, done = 0; part < parts; ++part) {
    const std::int64_t size = unit * (units / parts + (part < units % parts ? 1 : 0));
    divided.push_back({all.first + done, std::min(size, all.count - done)});
    done += size;
  }
  return divided;
}

std::vector<Rows> divide_by_size(Rows all, std::int64_t size) {
  std::vector<Rows> divided;
  for (std::int64_t offset = 0; offset < all.count; offset += size) {
    divided.push_back({all.first + offset, std::min(size, all.count - offset)});
  }
  return divided;
}

Division divide(const PlanOptions& options, std::int64_t unit) {
  Division replicas;
  for (const Rows& share : divide_evenly({0, options.batch}, options.replicas, unit)) {
    replicas.push_back(options.micro_batches > 0 ? divide_evenly(share, options.micro_batches, unit)
                                                 : divide_by_size(share, options.micro_batch_size));
  }
  return replicas;
}

/// A replica's micro-batches run one after another, so they cannot share a run.
void require_whole_runs(const PlanOptions& options, std::int64_t length) {
  const std::int64_t runs = (options.batch + length - 1) / length;
  if (options.micro_batch_size % length != 0) {
    support::fail(
        "a micro-batch of {} rows cannot hold whole runs of batch norm's {} rows; use a multiple "
        "of {}, or freeze the statistics",
        options.micro_batch_size, length, length);
  }
  if (runs / options.replicas < std::max(options.micro_batches, 1)) {
    support::fail(
        "a batch of {} has {} of batch norm's {} rows, and each of a replica's micro-batches needs "
        "a whole one; use at most {} in a replica, a larger batch or fewer norm rows, or freeze "
        "the statistics",
        options.batch, support::counted(runs, "run"), length,
        runs / options.replicas > 1 ? fmt::format("{} micro-batches", runs / options.replicas)
                                    : "1 micro-batch");
  }
}

void assign_whole_runs(Division& replicas, std::int64_t batch, std::int64_t length) {
  for (std::vector<Rows>& replica : replicas) {
    for (Rows& rows : replica) {
      rows.runs = {rows.count, length};
    }
    const std::int64_t end = replica.back().first + replica.back().count;
    replica.front().runs.starts_from_zero = replica.front().first > 0;
    replica.back().runs.later_runs = (batch - end + length - 1) / length;
  }
}

}  // namespace

Division divide_rows(const PlanOptions& options, bool normalises) {
  if (options.batch < options.replicas) {
    support::fail(
        "a batch of {} rows cannot feed {} replicas; use a larger batch or fewer replicas",
        options.batch, options.replicas);
  }
  const std::int64_t fewest = options.batch / options.replicas;
  if (options.micro_batches > fewest) {
    support::fail(
        "there are more micro-batches ({}) than rows in a replica ({}); use at most {} "
        "micro-batches or a larger batch",
        options.micro_batches, fewest, fewest);
  }
  Division replicas = divide(options, 1);
  const bool undivided = replicas[0].size() == 1;
  const bool by_default = options.norm_rows == 0 && undivided && fewest < kBatchNormRows;
  if (!normalises || (options.norm_rows == 0 && !by_default)) {
    return replicas;
  }
  const std::int64_t length =
      by_default ? options.batch : std::min(options.norm_rows, options.batch);
  const auto starts_a_run = [&](const std::vector<Rows>& own) {
    return own[0].first % length == 0;
  };
  if (undivided && !std::ranges::all_of(replicas, starts_a_run)) {
    for (int rank = 0; rank < options.replicas; ++rank) {
      replicas[rank][0].runs = {options.batch, length, rank, options.replicas};
    }
    return replicas;
  }
  if (!undivided) {
    require_whole_runs(options, length);
    replicas = divide(options, length);
  }
  assign_whole_runs(replicas, options.batch, length);
  return replicas;
}

std::int64_t shortest_run(const Division& replicas) {
  std::int64_t rows = replicas[0][0].runs.length;
  for (const std::vector<Rows>& replica : replicas) {
    const core::Runs& last = replica.back().runs;
    rows = std::min(rows, last.run(last.count() - 1).size());
  }
  return rows;
}

}  // namespace millrace::planning
