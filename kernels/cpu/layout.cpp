// Kernels that move or convert elements.

#include "kernels/cpu/loops.hpp"
#include "kernels/cpu/pack.hpp"

namespace millrace::cpu {
namespace {

template <typename Element>
void convert_elements(const Context& context, const core::InputConversion& args) {
  const auto* x = static_cast<const Element*>(args.x);
  auto* y = static_cast<float*>(args.y);
  const bool uniform = !args.per_channel || args.channels == 1;
  if (const core::Folding folding = args.folding; folding.height > 0) {
    parallel_for(context, args.positions, args.padded_channels, [=](Range range) {
      for (Index i = range.begin * args.padded_channels; i < range.end * args.padded_channels;
           ++i) {
        const Index source = folding.source(i);
        const Index entry = uniform ? 0 : i % folding.part_channels;
        y[i] =
            source < 0 ? 0 : static_cast<float>(x[source]) * args.scale[entry] + args.shift[entry];
      }
    });
    return;
  }
  if (uniform && args.padded_channels == args.channels) {
    parallel_for(context, args.positions * args.channels, 1, [=](Range range) {
#pragma omp simd
      for (Index i = range.begin; i < range.end; ++i) {
        y[i] = static_cast<float>(x[i]) * args.scale[0] + args.shift[0];
      }
    });
    return;
  }
  parallel_for(context, args.positions, args.padded_channels, [=](Range range) {
    for (Index p = range.begin; p < range.end; ++p) {
      for (Index c = 0; c < args.padded_channels; ++c) {
        const Index entry = uniform ? 0 : c;
        y[p * args.padded_channels + c] =
            c < args.channels ? static_cast<float>(x[p * args.channels + c]) * args.scale[entry] +
                                    args.shift[entry]
                              : 0;
      }
    }
  });
}

}  // namespace

void run(const Context& context, const core::InputConversion& args) {
  if (args.dtype == DType::uint8) {
    convert_elements<std::uint8_t>(context, args);
  } else {
    convert_elements<float>(context, args);
  }
}

void run(const Context& context, const core::Transpose& args) {
  const Index outer = args.outer;
  const Index inner = args.inner;
  const auto* x = static_cast<const float*>(args.x);
  auto* y = static_cast<float*>(args.y);
  // A band of this many source lines fills whole cache lines of the result.
  constexpr Index kBand = 16;
  const Index bands = divide_up(outer, kBand);
  parallel_for(context, args.rows * bands, kBand * inner, [=](Range range) {
    for (Index band = range.begin; band < range.end; ++band) {
      const Index base = band / bands * outer * inner;
      const Index first = band % bands * kBand;
      transpose_block(x + base + first * inner, inner, std::min(kBand, outer - first), inner,
                      y + base + first, outer);
    }
  });
}

void run(const Context& context, const core::ColumnCopy& args) {
  const float* source = static_cast<const float*>(args.source) + args.source_offset;
  float* destination = static_cast<float*>(args.destination) + args.destination_offset;
  parallel_for(context, args.positions, args.columns, [=](Range range) {
    for (Index p = range.begin; p < range.end; ++p) {
      std::copy_n(source + p * args.source_width, args.columns,
                  destination + p * args.destination_width);
    }
  });
}

void run(const Context& context, const core::UpsampleForward& args) {
  const core::UpsampleShape& shape = args.shape;
  const auto* x = static_cast<const float*>(args.x);
  auto* y = static_cast<float*>(args.y);
  const core::ImageShape in = shape.input;
  const Index line_elements = in.width * shape.factor_width * in.channels;
  parallel_for(context, in.rows * in.height, line_elements * shape.factor_height, [=](Range lines) {
    for (Index line = lines.begin; line < lines.end; ++line) {
      float* const first = y + line * shape.factor_height * line_elements;
      float* next = first;
      for (Index column = 0; column < in.width; ++column) {
        for (int copy = 0; copy < shape.factor_width; ++copy) {
          next = std::copy_n(x + (line * in.width + column) * in.channels, in.channels, next);
        }
      }
      for (int copy = 1; copy < shape.factor_height; ++copy) {
        next = std::copy_n(first, line_elements, next);
      }
    }
  });
}

void run(const Context& context, const core::UpsampleBackward& args) {
  const core::UpsampleShape& shape = args.shape;
  const auto* dy = static_cast<const float*>(args.dy);
  auto* dx = static_cast<float*>(args.dx);
  const core::ImageShape in = shape.input;
  const Index line_elements = in.width * shape.factor_width * in.channels;
  parallel_for(context, in.rows * in.height, line_elements * shape.factor_height, [=](Range lines) {
    const float* next = dy + lines.begin * shape.factor_height * line_elements;
    for (Index line = lines.begin; line < lines.end; ++line) {
      float* const sums = dx + line * in.width * in.channels;
      std::fill_n(sums, in.width * in.channels, 0.0F);
      for (int down = 0; down < shape.factor_height; ++down) {
        for (Index column = 0; column < in.width; ++column) {
          for (int across = 0; across < shape.factor_width; ++across) {
#pragma omp simd
            for (Index c = 0; c < in.channels; ++c) {
              sums[column * in.channels + c] += next[c];
            }
            next += in.channels;
          }
        }
      }
    }
  });
}

void run(const Context& context, const core::Resample& args) {
  const core::ImageShape from = args.image(args.backward);
  const core::ImageShape to = args.image(!args.backward);
  parallel_for(context, to.rows * to.height, 4 * to.width * to.channels, [=](Range lines) {
    for (Index line = lines.begin; line < lines.end; ++line) {
      const float* image = static_cast<const float*>(args.source) +
                           line / to.height * from.height * from.width * from.channels;
      for (int x = 0; x < to.width; ++x) {
        float* sums = static_cast<float*>(args.result) + (line * to.width + x) * to.channels;
        std::fill_n(sums, to.channels, 0.0F);
        args.for_each_source(static_cast<int>(line % to.height), x,
                             [&](int i, int j, float weight) {
                               const float* pixel = image + (i * from.width + j) * from.channels;
#pragma omp simd
                               for (Index c = 0; c < to.channels; ++c) {
                                 sums[c] += weight * pixel[c];
                               }
                             });
      }
    }
  });
}

}  // namespace millrace::cpu
