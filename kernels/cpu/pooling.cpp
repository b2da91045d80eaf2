// Pooling, vectorised over channels. Each thread writes whole lines of its result.

#include <limits>

#include "kernels/cpu/strip.hpp"

namespace millrace::cpu {
namespace {

/// The part of one pooling window that lies inside the image.
struct Footprint {
  Index corner = 0;  ///< The index that tap (0, 0) would have in the input.
  Range rows;        ///< Of taps.
  Range columns;
};

Range taps_inside(Index start, Index taps, Index size) {
  return {std::max<Index>(0, -start), std::min(taps, size - start)};
}

/// Calls body(index in the output, Footprint) for each output pixel.
template <typename Body>
void for_each_window(const Context& context, core::PoolShape shape, Body body) {
  const core::ImageShape in = shape.input;
  const core::ImageShape out = shape.output();
  const core::Window window = shape.window;
  const Index work = out.width * out.channels * window.height * window.width;
  parallel_for(context, out.rows * out.height, work, [=](Range lines) {
    for (Index line = lines.begin; line < lines.end; ++line) {
      const Index top = line % out.height * window.stride_height - window.pad_height;
      const Index start = (line / out.height * in.height + top) * in.width;
      const Range rows = taps_inside(top, window.height, in.height);
      for (Index column = 0; column < out.width; ++column) {
        const Index left = column * window.stride_width - window.pad_width;
        body((line * out.width + column) * out.channels,
             Footprint{(start + left) * in.channels, rows,
                       taps_inside(left, window.width, in.width)});
      }
    }
  });
}

/// Whether each input lies in exactly one window.
bool windows_tile(const core::PoolShape& shape) {
  const core::Window& window = shape.window;
  return window == core::Window{window.height, window.width, window.height, window.width} &&
         shape.input.height % window.height == 0 && shape.input.width % window.width == 0;
}

/// spread_gradient where windows_tile, so that each element is written once.
template <typename Share>
void deal_gradient(const Context& context, core::PoolShape shape, float* dx, Share share) {
  const core::ImageShape in = shape.input;
  const core::Window window = shape.window;
  for_each_window(context, shape, [=](Index source, const Footprint& at) {
    for_each_block(in.channels, [&](Index first, auto width) {
      for (int i = 0; i < window.height; ++i) {
        for (int j = 0; j < window.width; ++j) {
          float* pixel = dx + at.corner + (i * in.width + j) * in.channels + first;
#pragma omp simd
          for (int c = 0; c < width(); ++c) {
            pixel[c] = share(source + first + c, i * window.width + j);
          }
        }
      }
    });
  });
}

/// dx = the sum of share(index in the output, tap) over the windows that cover each element.
template <typename Share>
void spread_gradient(const Context& context, core::PoolShape shape, float* dx, Share share) {
  if (windows_tile(shape)) {
    deal_gradient(context, shape, dx, share);
    return;
  }
  const core::ImageShape in = shape.input;
  const core::ImageShape out = shape.output();
  const core::Window window = shape.window;
  const auto add_line = [=](float* line, Index out_line, Index tap_row) {
    for (Index column = 0; column < out.width; ++column) {
      const Index left = column * window.stride_width - window.pad_width;
      const Index source = (out_line * out.width + column) * in.channels;
      const Range taps = taps_inside(left, window.width, in.width);
      for_each_block(in.channels, [&](Index first, auto width) {
        for (Index j = taps.begin; j < taps.end; ++j) {
          float* pixel = line + (left + j) * in.channels + first;
          const auto tap = static_cast<int>(tap_row * window.width + j);
#pragma omp simd
          for (int c = 0; c < width(); ++c) {
            pixel[c] += share(source + first + c, tap);
          }
        }
      });
    }
  };
  parallel_for(context, in.rows * in.height, in.width * in.channels, [=](Range lines) {
    for (Index line = lines.begin; line < lines.end; ++line) {
      float* sums = dx + line * in.width * in.channels;
      std::fill_n(sums, in.width * in.channels, 0.0F);
      const Index padded = line % in.height + window.pad_height;
      for (Index row = std::min(padded / window.stride_height, out.height - 1);
           row >= 0 && padded - row * window.stride_height < window.height; --row) {
        add_line(sums, line / in.height * out.height + row, padded - row * window.stride_height);
      }
    }
  });
}

void store_winners(std::uint8_t* winners, float tap) {
  *winners = static_cast<std::uint8_t>(tap);
}

void store_winners(std::uint8_t* winners, const Pack& taps) {
  using Integers = std::int32_t __attribute__((vector_size(32)));
  using Shorts = std::int16_t __attribute__((vector_size(16)));
  using Bytes = std::uint8_t __attribute__((vector_size(8)));
  // In steps, each of which has an instruction.
  const Shorts halved = __builtin_convertvector(__builtin_convertvector(taps, Integers), Shorts);
  const Bytes bytes = __builtin_convertvector(halved, Bytes);
  std::memcpy(winners, &bytes, sizeof(bytes));
}

/// One window of one channel, or of a Pack of channels. `x` points at the first pixel's.
template <typename Value, typename Transform>
void pool_largest(const core::PoolShape& shape, const Footprint& at, const float* x, float* y,
                  std::uint8_t* winners, Transform transform) {
  const auto tap_at = [&](Index i, Index j) {
    return static_cast<float>(i * shape.window.width + j) - Value{};
  };
  Value best = -std::numeric_limits<float>::infinity() - Value{};
  Value winner = tap_at(at.rows.begin, at.columns.begin);
  for (Index i = at.rows.begin; i < at.rows.end; ++i) {
    Value tap = tap_at(i, at.columns.begin);
    for (Index j = at.columns.begin; j < at.columns.end; ++j) {
      Value value;
      std::memcpy(&value, x + (at.corner + (i * shape.input.width + j) * shape.input.channels),
                  sizeof(value));
      value = transform(value);
      // NOLINTNEXTLINE(misc-redundant-expression): std::isnan takes no vectors.
      const auto wins = (value > best) | (value != value);
      winner = wins ? tap : winner;
      best = wins ? value : best;
      tap += 1;
    }
  }
  std::memcpy(y, &best, sizeof(best));
  if (winners != nullptr) {
    store_winners(winners, winner);
  }
}

/// Sums in double, because a global window can hold millions of pixels.
template <int kWidth>
void pool_mean(const core::PoolShape& shape, const Footprint& at, Index channel, const float* x,
               float* y) {
  double sums[kWidth] = {};
  for (Index i = at.rows.begin; i < at.rows.end; ++i) {
    for (Index j = at.columns.begin; j < at.columns.end; ++j) {
      const float* pixel =
          x + (at.corner + (i * shape.input.width + j) * shape.input.channels + channel);
#pragma omp simd
      for (int c = 0; c < kWidth; ++c) {
        sums[c] += pixel[c];
      }
    }
  }
  // A window that the image cuts short ends at that many taps from its start.
  const double share =
      1.0 / shape.area_from(shape.input.height - at.rows.end, shape.input.width - at.columns.end);
  for (int c = 0; c < kWidth; ++c) {
    y[c] = static_cast<float>(sums[c] * share);
  }
}

/// Pools transform(a value or a Pack of them, its first channel within `channels`).
template <typename Transform>
void pool_channels(const Context& context, const core::MaxPoolForward& args, Range channels,
                   Transform transform) {
  const core::PoolShape& shape = args.shape;
  const auto* x = static_cast<const float*>(args.x);
  auto* y = static_cast<float*>(args.y);
  std::uint8_t* winners = args.winners;
  const auto pool_pixel = [=](Index pixel, const Footprint& at) {
    const auto winners_at = [&](Index c) {
      return winners == nullptr ? nullptr : winners + pixel + c;
    };
    Index c = channels.begin;
    const auto of_channel = [&](auto value) { return transform(value, c - channels.begin); };
    for (; c + kPackWidth <= channels.end; c += kPackWidth) {
      pool_largest<Pack>(shape, at, x + c, y + pixel + c, winners_at(c), of_channel);
    }
    for (; c < channels.end; ++c) {
      pool_largest<float>(shape, at, x + c, y + pixel + c, winners_at(c), of_channel);
    }
  };
  for_each_window(context, shape, [=](Index pixel, const Footprint& at) {
    // With constant bounds the usual windows' loops unroll.
    const auto is_square = [&](Index side) {
      return at.rows == Range{0, side} && at.columns == Range{0, side};
    };
    if (is_square(2)) {
      pool_pixel(pixel, {at.corner, {0, 2}, {0, 2}});
    } else if (is_square(3)) {
      pool_pixel(pixel, {at.corner, {0, 3}, {0, 3}});
    } else {
      pool_pixel(pixel, at);
    }
  });
}

}  // namespace

void run(const Context& context, const core::MaxPoolForward& args) {
  pool_channels(context, args, {0, args.shape.input.channels},
                [](auto value, Index /*lane*/) { return value; });
}

void pool_normalised(const Context& context, const core::MaxPoolForward& args, Range channels,
                     const Normaliser& normalise) {
  pool_channels(context, args, channels, [&normalise](auto value, Index lane) {
    value = normalise(value, lane);
    return value < 0 ? decltype(value){} : value;
  });
}

void run(const Context& context, const core::MaxPoolBackward& args) {
  const core::Terms dy = args.dy;
  const std::uint8_t* winners = args.winners;
  auto* dx = static_cast<float*>(args.dx);
  with_terms(dy, [&](auto term) {
    spread_gradient(context, args.shape, dx, [=](Index i, int tap) {
      const float gradient = term(i);
      return winners[i] == tap ? gradient : 0;
    });
  });
}

void run(const Context& context, const core::AveragePoolForward& args) {
  const core::PoolShape& shape = args.shape;
  const auto* x = static_cast<const float*>(args.x);
  auto* y = static_cast<float*>(args.y);
  for_each_window(context, shape, [=](Index pixel, const Footprint& at) {
    for_each_block(shape.input.channels, [&](Index first, auto width) {
      pool_mean<width()>(shape, at, first, x, y + pixel + first);
    });
  });
}

void run(const Context& context, const core::AveragePoolBackward& args) {
  const core::PoolShape& shape = args.shape;
  const core::Terms dy = args.dy;
  auto* dx = static_cast<float*>(args.dx);
  const auto share = static_cast<float>(1.0 / shape.window.height / shape.window.width);
  const core::ImageShape out = shape.output();
  const core::Window& window = shape.window;
  with_terms(dy, [&](auto term) {
    if (window.extra_height + window.extra_width == 0) {
      spread_gradient(context, shape, dx, [=](Index i, int) { return term(i) * share; });
      return;
    }
    spread_gradient(context, shape, dx, [=](Index i, int) {
      const Index pixel = i / out.channels;
      return term(i) / shape.area_from(pixel / out.width % out.height * window.stride_height -
                                           window.pad_height,
                                       pixel % out.width * window.stride_width - window.pad_width);
    });
  });
}

}  // namespace millrace::cpu
