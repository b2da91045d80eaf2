#pragma once

// The transforms of Winograd's method. A tile is 2x2 or 2x4 outputs, and the 4x4 or 4x6 inputs
// under them. Tiles and filters both turn into 16 or 24 points, at each of which convolution is a
// matrix product. Larger tiles would cost digits. Channel ranges are multiples of kPackWidth.

#include "kernels/cpu/loops.hpp"

namespace millrace::cpu::winograd {

/// A matrix for each point, with a row for each tile or filter and a column for each channel.
struct Spectrum {
  Range rows;
  Range channels;
  Index points = 0;
  float* data = nullptr;

  /// The padding keeps a row's points, and a point's rows, in different cache sets.
  static constexpr Index row_floats(Index points, Index width) {
    return points * (width + 16) + 16;
  }
  [[nodiscard]] Index point_stride() const { return channels.size() + 16; }
  [[nodiscard]] Index row_stride() const { return row_floats(points, channels.size()); }
  [[nodiscard]] float* point(Index index) const { return data + index * point_stride(); }
  [[nodiscard]] float* end() const { return data + rows.size() * row_stride(); }
};

/// A 3x3 correlation of stride 1. The padding may be negative.
struct Tiling {
  core::ImageShape input;
  core::ImageShape output;
  int pad_height = 0;
  int pad_width = 0;
  int tile_width = 2;

  [[nodiscard]] Index points() const { return Index{4} * (tile_width + 2); }
  [[nodiscard]] Index down() const { return divide_up(output.height, 2); }
  [[nodiscard]] Index across() const { return divide_up(output.width, tile_width); }
  [[nodiscard]] Index tiles() const { return output.rows * down() * across(); }
};

void transform_inputs(const Tiling& tiling, const float* x, const Spectrum& result);
void recover_outputs(const Tiling& tiling, const Spectrum& products, float* y);
/// The adjoint of recover_outputs.
void transform_output_gradients(const Tiling& tiling, const float* dy, const Spectrum& result);

/// Of w[filters][3][3][channels], turned by half a circle if `flipped`.
void transform_filters(const float* w, Index channels, bool flipped, const Spectrum& result);
/// Adds the adjoint of transform_filters to dw.
void recover_filter_gradients(const Spectrum& sums, Index channels, float* dw);

}  // namespace millrace::cpu::winograd
