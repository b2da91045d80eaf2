#pragma once

// Counter-based random numbers, the same on the host and in kernels.

#include <cstdint>

#include <millrace/layer.hpp>

namespace millrace::core {

/// Number `counter` of the SplitMix64 sequence that starts at `key`. A result serves as the key of
/// a further sequence.
MILLRACE_HOST_DEVICE constexpr std::uint64_t random_bits(std::uint64_t key, std::uint64_t counter) {
  std::uint64_t z = key + (counter + 1) * 0x9E3779B97F4A7C15ULL;
  z = (z ^ (z >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  z = (z ^ (z >> 27U)) * 0x94D049BB133111EBULL;
  return z ^ (z >> 31U);
}

/// In [0, 1).
MILLRACE_HOST_DEVICE constexpr float random_uniform(std::uint64_t key, std::uint64_t counter) {
  return static_cast<float>(static_cast<std::uint32_t>(random_bits(key, counter) >> 40U)) *
         0x1p-24F;
}

/// The key of one row in one dropout layer. `row` counts from the start of the run, so masks do
/// not depend on how a batch is divided.
MILLRACE_HOST_DEVICE constexpr std::uint64_t dropout_key(std::uint64_t seed, std::uint32_t layer,
                                                         std::uint64_t row) {
  return random_bits(random_bits(seed, layer), row);
}

MILLRACE_HOST_DEVICE constexpr bool keeps(std::uint64_t row_key, std::uint64_t element,
                                          float probability) {
  return random_uniform(row_key, element) >= probability;
}

}  // namespace millrace::core
