// Convolution as products with the patch matrix: y = patches * transpose(w).

#include "kernels/cpu/convolution.hpp"
#include "kernels/cpu/patches.hpp"
#include "kernels/cpu/product.hpp"
#include "kernels/cpu/shares.hpp"

namespace millrace::cpu::im2col {
namespace {

/// A convolution's sizes as matrices.
struct Matrices {
  Matrices(const Context& context, const core::ConvShape& conv)
      : shape(conv),
        positions(conv.output().pixels()),
        columns(conv.input.channels * conv.window.height * conv.window.width),
        filters(conv.out_channels),
        pointwise(conv.window == core::Window{}),
        packed_weights(context.packed_weights) {}

  core::ConvShape shape;
  Index positions;
  Index columns;
  Index filters;
  bool pointwise;  ///< The image is its own patch matrix.
  PanelCache* packed_weights;
};

/// Cuts a block of the patch matrix into tiles that stay in the cache. BLAS packs the weights anew
/// for each, so the more weights there are, the more positions a tile has. Where no patches are
/// built, it has as many as an int can count.
template <typename Body>
void for_each_tile(const Matrices& sizes, Range positions, Range columns, std::span<float> scratch,
                   Body body) {
  Index height = 1 << 30;
  Index width = columns.size();
  if (!sizes.pointwise) {
    const auto room = static_cast<Index>(scratch.size());
    width = std::min<Index>({width, 640, room / 64});
    height = std::min<Index>(sizes.columns * sizes.filters <= 16384 ? 256 : 1024, room / width);
  }
  for_each_piece(positions, height, [&](Range rows) {
    for_each_piece(columns, width, [&](Range piece) { body(Tile{rows, piece, scratch.data()}); });
  });
}

Operand patches_of(const Matrices& sizes, const float* x, const Tile& tile) {
  if (sizes.pointwise) {
    return {x + tile.positions.begin * sizes.columns + tile.columns.begin, sizes.columns};
  }
  gather_patches(sizes.shape, x, tile);
  return {tile.data, tile.columns.size()};
}

/// The output positions whose windows reach the given input lines.
Range positions_reaching(const core::ConvShape& shape, Range lines) {
  const core::ImageShape out = shape.output();
  const core::Window& window = shape.window;
  // The first output position whose window starts at or after `line - reach`.
  const auto first_from = [&](Index line, Index reach) {
    const Index padded = line % shape.input.height + window.pad_height - reach;
    const Index row = divide_up(std::max<Index>(padded, 0), window.stride_height);
    return (line / shape.input.height * out.height + std::min(row, out.height)) * out.width;
  };
  return {first_from(lines.begin, window.height - 1), first_from(lines.end - 1, -1)};
}

/// The gradient of a tile of the patch matrix.
void tile_gradient(const Matrices& sizes, const Tile& tile, const float* dy, const float* w,
                   float* result, Index result_stride) {
  multiply({.rows = tile.positions.size(),
            .columns = tile.columns.size(),
            .depth = sizes.filters,
            .left = {dy + tile.positions.begin * sizes.filters, sizes.filters},
            .right = {w + tile.columns.begin, sizes.columns},
            .result = result,
            .result_stride = result_stride,
            .cache = sizes.packed_weights});
}

/// Writes some channels of some lines of dx. It multiplies first and scatters after, so a stride
/// wastes no arithmetic.
void scatter_gradient(const Matrices& sizes, const Share& share, const float* dy, const float* w,
                      float* dx) {
  const core::ImageShape& in = sizes.shape.input;
  const Range lines = share.rows;
  const Range channels = share.columns;
  const Range positions = positions_reaching(sizes.shape, lines);
  const auto add_columns = [&](Range columns) {
    for_each_tile(sizes, positions, columns, share.scratch, [&](const Tile& tile) {
      tile_gradient(sizes, tile, dy, w, tile.data, tile.columns.size());
      scatter_patches(sizes.shape, tile, lines, dx);
    });
  };
  if (channels.size() == in.channels) {
    const Index line_length = in.width * in.channels;
    std::fill_n(dx + lines.begin * line_length, lines.size() * line_length, 0.0F);
    add_columns({0, sizes.columns});
    return;
  }
  for (Index pixel = lines.begin * in.width; pixel < lines.end * in.width; ++pixel) {
    std::fill_n(dx + pixel * in.channels + channels.begin, channels.size(), 0.0F);
  }
  for (Index tap = 0; tap < sizes.columns; tap += in.channels) {
    add_columns({tap + channels.begin, tap + channels.end});
  }
}

}  // namespace

void forward(const Context& context, const core::ConvShape& shape, const float* x, const float* w,
             float* y) {
  const Matrices sizes(context, shape);
  const Grid grid = arrange(convolution_threads(context, shape), sizes.positions, sizes.filters);
  for_each_share(context, grid, sizes.positions, sizes.filters, [&](const Share& share) {
    const Range filters = share.columns;
    for_each_tile(sizes, share.rows, {0, sizes.columns}, share.scratch, [&](const Tile& tile) {
      const Operand weights{w + filters.begin * sizes.columns + tile.columns.begin, sizes.columns};
      multiply({.rows = tile.positions.size(),
                .columns = filters.size(),
                .depth = tile.columns.size(),
                .left = patches_of(sizes, x, tile),
                .right = weights.transpose(),
                .result = y + tile.positions.begin * sizes.filters + filters.begin,
                .result_stride = sizes.filters,
                .accumulate = tile.columns.begin > 0,
                .cache = sizes.packed_weights});
    });
  });
}

void input_gradient(const Context& context, const core::ConvShape& shape, const float* dy,
                    const float* w, float* dx) {
  const Matrices sizes(context, shape);
  const core::ImageShape& in = shape.input;
  const Grid grid = arrange(convolution_threads(context, shape), sizes.positions, in.channels);
  const Index height = sizes.pointwise ? in.pixels() : in.rows * in.height;
  for_each_share(context, grid, height, in.channels, [&](const Share& share) {
    if (!sizes.pointwise) {
      scatter_gradient(sizes, share, dy, w, dx);
      return;
    }
    for_each_tile(sizes, share.rows, share.columns, share.scratch, [&](const Tile& tile) {
      tile_gradient(sizes, tile, dy, w,
                    dx + tile.positions.begin * in.channels + tile.columns.begin, in.channels);
    });
  });
}

void weight_gradient(const Context& context, const core::ConvShape& shape, const float* x,
                     const float* dy, float* dw) {
  const Matrices sizes(context, shape);
  const auto add_block = [&](Range positions, const Share& share, float* sums) {
    const Range filters = share.rows;
    for_each_tile(sizes, positions, share.columns, share.scratch, [&](const Tile& tile) {
      const Operand gradient{dy + tile.positions.begin * sizes.filters + filters.begin,
                             sizes.filters};
      multiply({.rows = filters.size(),
                .columns = tile.columns.size(),
                .depth = tile.positions.size(),
                .left = gradient.transpose(),
                .right = patches_of(sizes, x, tile),
                .result = sums + filters.begin * sizes.columns + tile.columns.begin,
                .result_stride = sizes.columns,
                .accumulate = true});
    });
  };
  for_each_weight_share(context, shape, sizes.positions, sizes.columns, dw, add_block);
}

}  // namespace millrace::cpu::im2col
