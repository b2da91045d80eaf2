#pragma once

#include <cstdint>

#include <millrace/data.hpp>

namespace millrace::data {

/// Entry `index` of the permutation of 0 to `count` - 1 that `key` selects. It needs no table, so
/// a new epoch costs nothing and any position can be reached at once.
std::int64_t permute(std::int64_t index, std::int64_t count, std::uint64_t key);

/// Which rows each batch holds: arithmetic on positions, with no state.
class Order {
 public:
  /// Throws if the options or the rows allow no batch.
  Order(std::int64_t rows, const LoaderOptions& options);

  [[nodiscard]] std::int64_t batches_per_epoch() const;
  [[nodiscard]] std::int64_t dropped_rows() const;

  /// `position`, or the start of the next epoch if no batch starts there. Throws if it is outside.
  [[nodiscard]] LoaderPosition settle(const LoaderPosition& position) const;
  /// The rows of the batch that belong to this shard. `request` also counts only those.
  [[nodiscard]] std::int64_t batch_rows(const LoaderPosition& start) const;
  [[nodiscard]] LoaderPosition after(const LoaderPosition& start) const;
  /// Row `offset` of the batch at `start`.
  [[nodiscard]] RowRequest request(const LoaderPosition& start, std::int64_t offset) const;

 private:
  [[nodiscard]] bool training() const { return options_.purpose == Purpose::train; }

  std::int64_t rows_;
  LoaderOptions options_;
};

}  // namespace millrace::data
