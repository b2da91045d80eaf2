#include "plan/rows.hpp"

#include <algorithm>

#include "support/text.hpp"

namespace millrace::planning {
namespace {

/// Sizes differ by at most one, larger first.
std::vector<Rows> divide_evenly(Rows all, std::int64_t parts) {
  std::vector<Rows> runs;
  std::int64_t first = all.first;
  for (std::int64_t part = 0; part < parts; ++part) {
    runs.push_back({first, all.count / parts + (part < all.count % parts ? 1 : 0)});
    first += runs.back().count;
  }
  return runs;
}

std::vector<Rows> divide_by_size(Rows all, std::int64_t size) {
  std::vector<Rows> runs;
  for (std::int64_t offset = 0; offset < all.count; offset += size) {
    runs.push_back({all.first + offset, std::min(size, all.count - offset)});
  }
  return runs;
}

}  // namespace

std::vector<std::vector<Rows>> divide_rows(const PlanOptions& options) {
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
  std::vector<std::vector<Rows>> replicas;
  for (const Rows& share : divide_evenly({0, options.batch}, options.replicas)) {
    replicas.push_back(options.micro_batches > 0 ? divide_evenly(share, options.micro_batches)
                                                 : divide_by_size(share, options.micro_batch_size));
  }
  return replicas;
}

}  // namespace millrace::planning
