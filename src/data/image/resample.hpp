#pragma once

#include <cstdint>
#include <vector>

#include <millrace/data.hpp>

#include "data/image/geometry.hpp"

namespace millrace::data {

inline constexpr int kMaxResampledChannels = 4;

/// For each output pixel of one direction, the weights of a run of source pixels. All runs have
/// the same length, so the inner loops have one trip count.
struct Taps {
  int source_first = 0;  ///< With `source_count`, the source pixels that any run reads.
  int source_count = 0;
  int length = 0;
  std::vector<int> starts;  ///< Counted from `source_first`.
  std::vector<std::int32_t> weights;
};

/// Antialiased resizing that gives the bytes of Pillow's Image.resize, which torchvision calls:
/// weights with 22 fractional bits, rows before columns, and a rounding to bytes after each.
class Resampler {
 public:
  Resampler(const Framing& framing, Interpolation interpolation);

  /// The pixels that `run` reads.
  [[nodiscard]] Box source() const {
    return {vertical_.source_first, horizontal_.source_first, vertical_.source_count,
            horizontal_.source_count};
  }
  /// `pixels` starts at the corner of `source()`. The output is dense.
  void run(PixelView pixels, int channels, std::uint8_t* output) const;
  /// Resizes floats in the same way, but without rounding.
  void run(PixelView pixels, int channels, float* output) const;

 private:
  Taps vertical_;
  Taps horizontal_;
};

}  // namespace millrace::data
