#pragma once

// Which pixels a pooling window holds, and which windows hold a pixel.

#include <cmath>

#include "kernels/cuda/pixels.cuh"

namespace millrace::cuda::kernels {

/// A half-open range of coordinates on one axis.
struct Interval {
  int first;
  int end;
};

__device__ __forceinline__ Interval clipped(int first, int end, int extent) {
  return {first > 0 ? first : 0, end < extent ? end : extent};
}

/// The outputs on one axis whose windows hold an input coordinate.
__device__ __forceinline__ Interval covering(int at, int size, int stride, int pad, int extent) {
  const int padded = at + pad;
  return clipped(padded < size ? 0 : (padded - size) / stride + 1, padded / stride + 1, extent);
}

/// The largest of a window's packs so far, and where each element of it came from.
template <typename P>
struct WindowMaximum {
  float best[P::kWidth] = {};
  int winner[P::kWidth] = {};
  bool empty = true;

  __device__ __forceinline__ void offer(int entry, const P& pack) {
#pragma unroll
    for (int i = 0; i < P::kWidth; ++i) {
      // A NaN beats every number, and nothing beats a NaN.
      if (empty || (!(pack[i] <= best[i]) && !std::isnan(best[i]))) {
        best[i] = pack[i];
        winner[i] = entry;
      }
    }
    empty = false;
  }

  __device__ __forceinline__ void store(void* y, std::uint8_t* winners, std::int64_t offset) const {
    P::generate([&](int i) { return best[i]; }).store(y, offset);
    if (winners != nullptr) {
      BytesOf<P>::generate([&](int i) { return winner[i]; }).store(winners, offset);
    }
  }
};

/// The gradient of one output of max pooling, and its winners.
template <typename P>
struct Prize {
  TermPacks<P> dy;
  BytesOf<P> winners;

  static __device__ __forceinline__ Prize load(core::Terms dy, const std::uint8_t* winners,
                                               std::int64_t offset) {
    return {TermPacks<P>::load(dy, offset), BytesOf<P>::load(winners, offset)};
  }

  /// Adds what the pixel at `entry` of the window has won.
  __device__ __forceinline__ void pay(core::Terms terms, int entry,
                                      float (&sums)[P::kWidth]) const {
    const P total = dy.total(terms);
#pragma unroll
    for (int i = 0; i < P::kWidth; ++i) {
      sums[i] += winners[i] == entry ? total[i] : 0.0F;
    }
  }
};

/// Calls use(entry, pack) for the real pixels in an output's window, in row-major order, where
/// entry = kernel_row * window.width + kernel_column.
template <typename P, typename Use>
__device__ __forceinline__ void for_each_in_window(const Image& input, const core::Window& window,
                                                   const void* x, const Pixel& output, Use use) {
  const int top = output.y * window.stride_height - window.pad_height;
  const int left = output.x * window.stride_width - window.pad_width;
  const Interval lines = clipped(top, top + window.height, input.height);
  const Interval columns = clipped(left, left + window.width, input.width);
  for (int line = lines.first; line < lines.end; ++line) {
    const std::int64_t start = input.offset({output.row, line, 0, output.channel});
    batched<3>(
        columns.first, columns.end, 1,
        [&](int column) { return P::load(x, start + std::int64_t{column} * input.channels); },
        [&](int column, const P& pack) { use((line - top) * window.width + column - left, pack); });
  }
}

/// Calls use(entry, load(offset)) for each output whose window holds an input pixel, where `entry`
/// is the pixel's place in that window.
template <typename Load, typename Use>
__device__ __forceinline__ void for_each_covering(const Image& output, const core::Window& window,
                                                  const Pixel& input, Load load, Use use) {
  const Interval lines =
      covering(input.y, window.height, window.stride_height, window.pad_height, output.height);
  const Interval columns =
      covering(input.x, window.width, window.stride_width, window.pad_width, output.width);
  for (int line = lines.first; line < lines.end; ++line) {
    const std::int64_t start = output.offset({input.row, line, 0, input.channel});
    const int kernel_row = input.y + window.pad_height - line * window.stride_height;
    batched<2>(
        columns.first, columns.end, 1,
        [&](int column) { return load(start + std::int64_t{column} * output.channels); },
        [&](int column, const auto& loaded) {
          use(kernel_row * window.width + input.x + window.pad_width - column * window.stride_width,
              loaded);
        });
  }
}

}  // namespace millrace::cuda::kernels
