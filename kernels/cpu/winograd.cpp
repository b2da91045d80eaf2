// Each thread transforms a block of the weights once, then streams blocks of tiles past it.

#include "kernels/cpu/convolution.hpp"
#include "kernels/cpu/pack.hpp"
#include "kernels/cpu/product.hpp"
#include "kernels/cpu/shares.hpp"
#include "kernels/cpu/winograd_transforms.hpp"

namespace millrace::cpu::winograd {
namespace {

/// With fewer tiles or channels in a block, the transforms cost more than they save.
constexpr Index kLeastBlock = 32;
constexpr Index kMostPoints = 24;

/// Wide tiles need fewer products, but have more points to transform the filters to.
Tiling cheapest(Tiling narrow) {
  constexpr Index kFilterCost = 96;  // In tiles.
  Tiling wide = narrow;
  wide.tile_width = 4;
  const auto cost = [](const Tiling& each) { return each.points() * (each.tiles() + kFilterCost); };
  return cost(wide) < cost(narrow) ? wide : narrow;
}

Tiling tiling_of(const core::ConvShape& shape) {
  return cheapest({shape.input, shape.output(), shape.window.pad_height, shape.window.pad_width});
}

/// How many channels of one side, and how many tiles, to take at a time.
struct Blocking {
  Index channels = 0;
  Index tiles = 0;
};

/// All `whole` channels of the other side are taken at once. Weights and tiles get half the room
/// each. BLAS packs the weights anew for each block of tiles, so wide layers take more tiles.
Blocking choose_blocking(Index points, Index room, Index whole, Index divided) {
  constexpr Index kLargestBlock = 256;
  // Two units are left over for the rows' padding when the weights lie the other way round.
  const Index units = room / 2 / Spectrum::row_floats(points, whole) / kChannelUnit - 2;
  const Index channels = std::clamp<Index>(
      std::min(units * kChannelUnit, core::round_up(divided, kChannelUnit)), 0, kLargestBlock);
  const Index tiles =
      room / 2 / (Spectrum::row_floats(points, whole) + Spectrum::row_floats(points, channels));
  return {channels, std::min(tiles, std::clamp<Index>(whole, 96, kLargestBlock))};
}

/// The forward pass, or with `backward` the input gradient: a correlation of dy with the flipped
/// filters, in which the weights' two channel axes change roles.
void correlate(const Tiling& tiling, bool backward, const Share& share, const float* input,
               const float* w, float* output) {
  const Range inputs{0, tiling.input.channels};
  const Index points = tiling.points();
  const Blocking blocking =
      choose_blocking(points, std::ssize(share.scratch), inputs.size(), share.columns.size());
  for_each_piece(share.columns, blocking.channels, [&](Range outputs) {
    const Spectrum filters{backward ? inputs : outputs, backward ? outputs : inputs, points,
                           share.scratch.data()};
    transform_filters(w, backward ? tiling.output.channels : inputs.size(), backward, filters);
    for_each_piece(share.rows, blocking.tiles, [&](Range tiles) {
      const Spectrum values{tiles, inputs, points, filters.end()};
      const Spectrum products{tiles, outputs, points, values.end()};
      transform_inputs(tiling, input, values);
      for (Index point = 0; point < points; ++point) {
        multiply({.rows = tiles.size(),
                  .columns = outputs.size(),
                  .depth = inputs.size(),
                  .left = {values.point(point), values.row_stride()},
                  .right = {filters.point(point), filters.row_stride(), !backward},
                  .result = products.point(point),
                  .result_stride = products.row_stride()});
      }
      recover_outputs(tiling, products, output);
    });
  });
}

void share_correlation(const Context& context, int threads, const Tiling& tiling, bool backward,
                       const float* input, const float* w, float* output) {
  const Index channels = tiling.output.channels;
  for_each_share(context, arrange(threads, tiling.tiles(), channels), tiling.tiles(), channels,
                 [&](const Share& share) { correlate(tiling, backward, share, input, w, output); });
}

void add_weight_gradient(const Tiling& tiling, Range all_tiles, const Share& share, const float* x,
                         const float* dy, float* dw) {
  const Range channels = share.columns;
  const Index points = tiling.points();
  const Blocking blocking =
      choose_blocking(points, std::ssize(share.scratch), channels.size(), share.rows.size());
  for_each_piece(share.rows, blocking.channels, [&](Range filters) {
    const Spectrum sums{filters, channels, points, share.scratch.data()};
    for_each_piece(all_tiles, blocking.tiles, [&](Range tiles) {
      const Spectrum values{tiles, channels, points, sums.end()};
      const Spectrum gradients{tiles, filters, points, values.end()};
      transform_inputs(tiling, x, values);
      transform_output_gradients(tiling, dy, gradients);
      for (Index point = 0; point < points; ++point) {
        multiply({.rows = filters.size(),
                  .columns = channels.size(),
                  .depth = tiles.size(),
                  .left = {gradients.point(point), gradients.row_stride(), true},
                  .right = {values.point(point), values.row_stride()},
                  .result = sums.point(point),
                  .result_stride = sums.row_stride(),
                  .accumulate = tiles.begin > all_tiles.begin});
      }
    });
    recover_filter_gradients(sums, tiling.input.channels, dw);
  });
}

}  // namespace

bool suits(const Context& context, const core::ConvShape& shape) {
  const core::Window& window = shape.window;
  const auto [fewest, most] = std::minmax(shape.input.channels, shape.out_channels);
  if (window != core::Window{3, 3, 1, 1, window.pad_height, window.pad_width} || fewest < 16 ||
      fewest % kPackWidth != 0 || most % kPackWidth != 0) {
    return false;
  }
  // Half of a thread's scratch may hold its copy of the weight gradient.
  const int threads = convolution_threads(context, shape);
  const Index room = std::ssize(scratch_of(context, 0, threads)) / (threads > 1 ? 2 : 1);
  const Blocking blocking = choose_blocking(kMostPoints, room, most, kLeastBlock);
  return blocking.channels >= kLeastBlock && blocking.tiles >= kLeastBlock &&
         tiling_of(shape).tiles() >= kLeastBlock;
}

void forward(const Context& context, const core::ConvShape& shape, const float* x, const float* w,
             float* y) {
  share_correlation(context, convolution_threads(context, shape), tiling_of(shape), false, x, w, y);
}

void input_gradient(const Context& context, const core::ConvShape& shape, const float* dy,
                    const float* w, float* dx) {
  const Tiling reverse = cheapest(
      {shape.output(), shape.input, 2 - shape.window.pad_height, 2 - shape.window.pad_width});
  share_correlation(context, convolution_threads(context, shape), reverse, true, dy, w, dx);
}

void weight_gradient(const Context& context, const core::ConvShape& shape, const float* x,
                     const float* dy, float* dw) {
  const Tiling tiling = tiling_of(shape);
  for_each_weight_share(context, shape, tiling.tiles(), shape.input.channels, dw,
                        [&](Range tiles, const Share& share, float* sums) {
                          add_weight_gradient(tiling, tiles, share, x, dy, sums);
                        });
}

}  // namespace millrace::cpu::winograd
