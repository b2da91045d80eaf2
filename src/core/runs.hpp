#pragma once

// Which rows batch norm takes its statistics from.

#include <compare>
#include <cstdint>

namespace millrace::core {

/// A half-open range of rows or positions.
struct Extent {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] constexpr std::int64_t size() const { return end - begin; }
};

/// A *run* is `length` consecutive rows that are normalised together; the last may be shorter.
/// Usually `rows` is one micro-batch. Where runs span replicas, it is the whole batch, which
/// `ranks` replicas divide evenly, the larger shares first. A *piece* is what one rank holds of one
/// run.
struct Runs {
  std::int64_t rows = 1;
  std::int64_t length = 1;
  int rank = 0;
  int ranks = 1;
  // Replicas that each hold whole runs add up their running statistics after the batch. The sum is
  // what one device would have reached, if all but the first replica start from zero, and each
  // lets its result fade as the runs of the later replicas would.
  bool starts_from_zero = false;
  std::int64_t later_runs = 0;

  auto operator<=>(const Runs&) const = default;

  [[nodiscard]] constexpr std::int64_t count() const { return (rows + length - 1) / length; }

  [[nodiscard]] constexpr Extent run(std::int64_t index) const {
    return {index * length, (index + 1) * length < rows ? (index + 1) * length : rows};
  }

  [[nodiscard]] constexpr Extent share(int of) const {
    const std::int64_t larger = rows % ranks;
    const std::int64_t begin = of * (rows / ranks) + (of < larger ? of : larger);
    return {begin, begin + rows / ranks + (of < larger ? 1 : 0)};
  }

  /// The runs of which a rank holds a piece.
  [[nodiscard]] constexpr Extent held(int by) const {
    return {share(by).begin / length, (share(by).end - 1) / length + 1};
  }

  /// The rows of a run that a rank holds, counted from the start of its share. Empty if none.
  [[nodiscard]] constexpr Extent piece(std::int64_t of_run, int by) const {
    const Extent own = share(by);
    const Extent whole = run(of_run);
    const std::int64_t begin = whole.begin > own.begin ? whole.begin : own.begin;
    const std::int64_t end = whole.end < own.end ? whole.end : own.end;
    return {begin - own.begin, (end > begin ? end : begin) - own.begin};
  }

  /// No rank holds more pieces than this.
  [[nodiscard]] constexpr std::int64_t most_pieces() const {
    const std::int64_t bound = (share(0).size() + length - 2) / length + 1;
    return bound < count() ? bound : count();
  }
};

}  // namespace millrace::core
