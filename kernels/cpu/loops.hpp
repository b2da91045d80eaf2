#pragma once

// How kernels spread a loop over threads and vector lanes.

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "kernels/cpu/kernels.hpp"

namespace millrace::cpu {

using Index = std::int64_t;

constexpr Index divide_up(Index value, Index divisor) {
  return (value + divisor - 1) / divisor;
}

struct Range {
  Index begin = 0;
  Index end = 0;

  bool operator==(const Range&) const = default;
  [[nodiscard]] constexpr Index size() const { return end - begin; }

  /// One of `parts` nearly equal pieces, cut at multiples of `unit`.
  [[nodiscard]] constexpr Range part(Index index, Index parts, Index unit = 1) const {
    const Index units = divide_up(size(), unit);
    return {std::min(end, begin + units * index / parts * unit),
            std::min(end, begin + units * (index + 1) / parts * unit)};
  }
};

/// Calls `body` for the fewest nearly equal pieces of at most `limit`, in order.
template <typename Body>
void for_each_piece(Range range, Index limit, Body body) {
  const Index unit = limit % 16 == 0 ? 16 : 1;
  const Index pieces = divide_up(range.size(), limit);
  for (Index piece = 0; piece < pieces; ++piece) {
    body(range.part(piece, pieces, unit));
  }
}

#ifdef __x86_64__
inline bool has_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

template <typename Body>
[[gnu::target("avx2,fma"), gnu::flatten]] void run_with_avx2(Body body) {
  body();
}
#endif

/// Runs `body`, with all that it calls, compiled for AVX2 if this processor has it. A branch does
/// the choosing because the resolvers of target_clones run before ThreadSanitizer is ready.
/// Capture by value: the compiler then knows that stores leave the loop's bounds alone.
template <typename Body>
void vectorised(Body body) {
#ifdef __x86_64__
  if (has_avx2()) {
    run_with_avx2(body);
    return;
  }
#endif
  body();
}

/// How many threads are worth waking for `count` items of `elements` each.
inline int useful_threads(const Context& context, Index count, Index elements) {
  constexpr Index kElementsPerThread = 16384;
  const Index wanted = std::min(count, count * elements / kElementsPerThread);
  return static_cast<int>(std::clamp<Index>(wanted, 1, context.team->size()));
}

/// Calls body(range), vectorised, on each thread's share of `count` items of `elements` each.
template <typename Body>
void parallel_for(const Context& context, Index count, Index elements, Body body) {
  const int parts = useful_threads(context, count, elements);
  context.team->run(parts, [&](int part) {
    const Range range = Range{0, count}.part(part, parts);
    vectorised([=] { body(range); });
  });
}

/// Hands `flag` to `body` as a compile-time constant, to keep its test out of an inner loop.
template <typename Body>
void with_flag(bool flag, Body body) {
  if (flag) {
    body(std::true_type{});
  } else {
    body(std::false_type{});
  }
}

/// Hands `body` a function that gives the sum of the terms at an index.
template <typename Body>
void with_terms(core::Terms terms, Body body) {
  const auto* first = static_cast<const float*>(terms.first);
  const auto* second = static_cast<const float*>(terms.second);
  if (second == nullptr) {
    body([=](Index i) { return first[i]; });
  } else {
    body([=](Index i) { return first[i] + second[i]; });
  }
}

/// Calls body(first, width) over [0, count), with widths that are compile-time constants. Loops
/// over a few channels then unroll into whole vectors.
template <typename Body>
void for_each_block(Index count, Body body) {
  Index first = 0;
  for (; first + 16 <= count; first += 16) {
    body(first, std::integral_constant<int, 16>{});
  }
  for (; first + 4 <= count; first += 4) {
    body(first, std::integral_constant<int, 4>{});
  }
  for (; first < count; ++first) {
    body(first, std::integral_constant<int, 1>{});
  }
}

/// ReLU, which lets a NaN through.
inline float rectify(float value) {
  return value < 0 ? 0 : value;
}

}  // namespace millrace::cpu
