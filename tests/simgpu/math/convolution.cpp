// All three passes as matrix products with the unfolded input: a row for each output pixel, holding
// the window that it sees.

#include "simgpu/math/convolution.hpp"

#include <algorithm>

#include "simgpu/math/product.hpp"

namespace simgpu {
namespace {

constexpr std::int64_t kPixelsAtOnce = 384;

/// Calls visit(offset in the unfolded rows, offset in the input) for each tap that is not padding.
template <typename Visit>
void for_each_tap(const Convolution& convolution, std::int64_t first_pixel, std::int64_t pixels,
                  Visit visit) {
  const auto& input = convolution.tensors[kInput].sizes;
  const auto& filter = convolution.tensors[kFilter].sizes;
  const auto& output = convolution.tensors[kOutput].sizes;
  const auto coordinate = [&](std::size_t axis, std::int64_t position, std::int64_t tap) {
    const std::int64_t step = convolution.flipped ? filter[axis + 1] - 1 - tap : tap;
    return position * convolution.stride[axis] + step * convolution.dilation[axis] -
           convolution.padding[axis];
  };
  std::int64_t unfolded = 0;
  for (std::int64_t pixel = first_pixel; pixel < first_pixel + pixels; ++pixel) {
    const std::int64_t image = pixel / (output[1] * output[2]);
    const std::int64_t row = pixel / output[2] % output[1];
    const std::int64_t column = pixel % output[2];
    for (std::int64_t r = 0; r < filter[1]; ++r) {
      const std::int64_t h = coordinate(0, row, r);
      for (std::int64_t s = 0; s < filter[2]; ++s, unfolded += filter[3]) {
        const std::int64_t w = coordinate(1, column, s);
        if (h >= 0 && h < input[1] && w >= 0 && w < input[2]) {
          visit(unfolded, ((image * input[1] + h) * input[2] + w) * input[3]);
        }
      }
    }
  }
}

/// Each group by the definition, since its matrices are too narrow to gain from a product.
void convolve_groups(const Convolution& convolution, const std::array<const float*, 3>& operands,
                     float* result) {
  const std::int64_t depth = convolution.tensors[kFilter].sizes[3];
  const std::int64_t filters = convolution.tensors[kFilter].sizes[0];
  const std::int64_t in_a_group = filters / (convolution.tensors[kInput].sizes[3] / depth);
  const std::int64_t window = convolution.tensors[kFilter].count() / filters;
  const float* x = operands[kInput];
  const float* w = operands[kFilter];
  const float* y = operands[kOutput];
  for_each_tap(convolution, 0, convolution.tensors[kOutput].count() / filters,
               [&](std::int64_t unfolded, std::int64_t at) {
                 for (std::int64_t filter = 0; filter < filters; ++filter) {
                   const std::int64_t output = unfolded / window * filters + filter;
                   const std::int64_t weight = filter * window + unfolded % window;
                   const std::int64_t input = at + filter / in_a_group * depth;
                   for (std::int64_t c = 0; c < depth; ++c) {
                     if (convolution.result == kOutput) {
                       result[output] += x[input + c] * w[weight + c];
                     } else if (convolution.result == kInput) {
                       result[input + c] += y[output] * w[weight + c];
                     } else {
                       result[weight + c] += x[input + c] * y[output];
                     }
                   }
                 }
               });
}

}  // namespace

void convolve(const Convolution& convolution, const std::array<const float*, 3>& operands,
              float* result) {
  const std::int64_t channels = convolution.tensors[kInput].sizes[3];
  if (channels != convolution.tensors[kFilter].sizes[3]) {
    convolve_groups(convolution, operands, result);
    return;
  }
  const std::int64_t filters = convolution.tensors[kFilter].sizes[0];
  const std::int64_t window = convolution.tensors[kFilter].count() / filters;
  const std::int64_t all_pixels = convolution.tensors[kOutput].count() / filters;
  float* rows = scratch(Scratch::columns, std::min(kPixelsAtOnce, all_pixels) * window);
  for (std::int64_t first = 0; first < all_pixels; first += kPixelsAtOnce) {
    const std::int64_t pixels = std::min(kPixelsAtOnce, all_pixels - first);
    std::fill_n(rows, pixels * window, 0.0F);
    if (convolution.result == kInput) {
      multiply_add(pixels, window, filters, {operands[kOutput] + first * filters, filters, 1},
                   {operands[kFilter], window, 1}, rows);
      for_each_tap(convolution, first, pixels, [&](std::int64_t unfolded, std::int64_t at) {
        for (std::int64_t channel = 0; channel < channels; ++channel) {
          result[at + channel] += rows[unfolded + channel];
        }
      });
      continue;
    }
    for_each_tap(convolution, first, pixels, [&](std::int64_t unfolded, std::int64_t at) {
      std::copy_n(operands[kInput] + at, channels, rows + unfolded);
    });
    if (convolution.result == kOutput) {
      multiply_add(pixels, filters, window, {rows, window, 1}, {operands[kFilter], 1, window},
                   result + first * filters);
    } else {
      multiply_add(filters, window, pixels, {operands[kOutput] + first * filters, 1, filters},
                   {rows, window, 1}, result);
    }
  }
}

}  // namespace simgpu
