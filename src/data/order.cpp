#include "data/order.hpp"

#include <algorithm>
#include <bit>

#include "core/random.hpp"
#include "support/text.hpp"

namespace millrace::data {
namespace {

// Dropout and initialisation draw from the same seed, with a layer's number as the sequence. These
// sequences lie far above those, so the random numbers are independent.
constexpr std::uint64_t kShuffleSequence = std::uint64_t{1} << 48U;
constexpr std::uint64_t kRowKeySequence = kShuffleSequence + 1;

}  // namespace

// A Feistel network permutes the next power of four; applying it until the result is below `count`
// leaves a permutation of that range. Halves under three bits would mix badly.
std::int64_t permute(std::int64_t index, std::int64_t count, std::uint64_t key) {
  constexpr std::uint64_t kRounds = 8;
  const auto limit = static_cast<std::uint64_t>(count);
  const int half_bits = std::max(3, (static_cast<int>(std::bit_width(limit - 1)) + 1) / 2);
  const std::uint64_t mask = (std::uint64_t{1} << half_bits) - 1;
  auto value = static_cast<std::uint64_t>(index);
  do {
    std::uint64_t left = value >> half_bits;
    std::uint64_t right = value & mask;
    for (std::uint64_t round = 0; round < kRounds; ++round) {
      left ^= core::random_bits(key, right * kRounds + round) & mask;
      std::swap(left, right);
    }
    value = left << half_bits | right;
  } while (value >= limit);
  return static_cast<std::int64_t>(value);
}

Order::Order(std::int64_t rows, const LoaderOptions& options) : rows_(rows), options_(options) {
  if (options.batch < 1) {
    support::fail("a batch cannot have {} rows; make it 1 or more", options.batch);
  }
  Shard& shard = options_.shard;
  if (shard.first < 0 || shard.first >= options.batch || shard.rows < 0 ||
      shard.rows > options.batch - shard.first) {
    support::fail("{} rows from row {} are not in a batch of {}; take the shard from `shard_of`",
                  shard.rows, shard.first, options.batch);
  }
  shard.rows = shard.rows > 0 ? shard.rows : options.batch - shard.first;
  if (rows < 1) {
    support::fail<DataError>("the data has no rows; give it at least one");
  }
  if (training() && rows < options.batch) {
    support::fail<DataError>(
        "the data has {0} rows, fewer than one batch of {1}; use a batch of at "
        "most {0}",
        rows, options.batch);
  }
}

std::int64_t Order::batches_per_epoch() const {
  return training() ? rows_ / options_.batch : (rows_ - 1) / options_.batch + 1;
}

std::int64_t Order::dropped_rows() const {
  return training() ? rows_ % options_.batch : 0;
}

LoaderPosition Order::settle(const LoaderPosition& position) const {
  if (position.epoch < 0 || position.row < 0 || position.row > rows_) {
    support::fail(
        "row {} of epoch {} is not in data with {} rows; take a position from the same data",
        position.row, position.epoch, rows_);
  }
  const std::int64_t needed = training() ? options_.batch : 1;
  return rows_ - position.row >= needed ? position : LoaderPosition{position.epoch + 1, 0};
}

std::int64_t Order::batch_rows(const LoaderPosition& start) const {
  return std::clamp<std::int64_t>(rows_ - start.row - options_.shard.first, 0, options_.shard.rows);
}

LoaderPosition Order::after(const LoaderPosition& start) const {
  return settle({start.epoch, start.row + std::min(options_.batch, rows_ - start.row)});
}

RowRequest Order::request(const LoaderPosition& start, std::int64_t offset) const {
  const auto epoch_key = [&](std::uint64_t sequence) {
    return core::random_bits(core::random_bits(options_.seed, sequence), start.epoch);
  };
  std::int64_t row = start.row + options_.shard.first + offset;
  if (training() && options_.shuffle) {
    row = permute(row, rows_, epoch_key(kShuffleSequence));
  }
  return {row, options_.purpose, core::random_bits(epoch_key(kRowKeySequence), row)};
}

}  // namespace millrace::data
