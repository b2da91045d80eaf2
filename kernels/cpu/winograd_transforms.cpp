#include "kernels/cpu/winograd_transforms.hpp"

#include <array>

#include "kernels/cpu/pack.hpp"

namespace millrace::cpu::winograd {
namespace {

template <int kSize>
using Line = std::array<Pack, kSize>;

/// In one dimension, kOutputs values y = output(input(x) * filter(w)).
template <int kOutputs>
struct Maps;

template <>
struct Maps<2> {
  static Line<4> input(const Line<4>& v) {
    return {v[0] - v[2], v[1] + v[2], v[2] - v[1], v[1] - v[3]};
  }
  static Line<4> filter(const Line<3>& v) {
    const Pack ends = v[0] + v[2];
    return {v[0], (ends + v[1]) * 0.5F, (ends - v[1]) * 0.5F, v[2]};
  }
  static Line<3> filter_adjoint(const Line<4>& v) {
    const Pack middle = (v[1] + v[2]) * 0.5F;
    return {v[0] + middle, (v[1] - v[2]) * 0.5F, middle + v[3]};
  }
  static Line<2> output(const Line<4>& v) { return {v[0] + v[1] + v[2], v[1] - v[2] - v[3]}; }
  static Line<4> output_adjoint(const Line<2>& v) {
    return {v[0], v[0] + v[1], v[0] - v[1], -v[1]};
  }
};

/// Interpolates at 0, +-kA, +-kB and infinity. Their powers are exact, and stay nearer to 1 than
/// those of the usual 1 and 2.
template <>
struct Maps<4> {
  static constexpr float kA = 0.625F;
  static constexpr float kB = 1.5F;
  static constexpr float kAa = kA * kA;
  static constexpr float kBb = kB * kB;
  static constexpr float kAtZero = 1 / (kAa * kBb);
  static constexpr float kAtA = 1 / (2 * kAa * (kAa - kBb));
  static constexpr float kAtB = 1 / (2 * kBb * (kBb - kAa));

  static Line<6> input(const Line<6>& v) {
    const Pack even_a = v[4] - kBb * v[2];
    const Pack odd_a = v[3] - kBb * v[1];
    const Pack even_b = v[4] - kAa * v[2];
    const Pack odd_b = v[3] - kAa * v[1];
    return {even_a - kAa * (v[2] - kBb * v[0]),
            even_a + kA * odd_a,
            even_a - kA * odd_a,
            even_b + kB * odd_b,
            even_b - kB * odd_b,
            v[5] - kBb * v[3] - kAa * odd_a};
  }
  static Line<6> filter(const Line<3>& v) {
    const Pack even_a = v[0] + kAa * v[2];
    const Pack even_b = v[0] + kBb * v[2];
    return {kAtZero * v[0],
            kAtA * (even_a + kA * v[1]),
            kAtA * (even_a - kA * v[1]),
            kAtB * (even_b + kB * v[1]),
            kAtB * (even_b - kB * v[1]),
            v[2]};
  }
  static Line<3> filter_adjoint(const Line<6>& v) {
    const Pack sum_a = kAtA * (v[1] + v[2]);
    const Pack sum_b = kAtB * (v[3] + v[4]);
    return {kAtZero * v[0] + sum_a + sum_b, kAtA * kA * (v[1] - v[2]) + kAtB * kB * (v[3] - v[4]),
            kAa * sum_a + kBb * sum_b + v[5]};
  }
  static Line<4> output(const Line<6>& v) {
    const Pack sum_a = v[1] + v[2];
    const Pack sum_b = v[3] + v[4];
    const Pack odd_a = kA * (v[1] - v[2]);
    const Pack odd_b = kB * (v[3] - v[4]);
    return {v[0] + sum_a + sum_b, odd_a + odd_b, kAa * sum_a + kBb * sum_b,
            kAa * odd_a + kBb * odd_b + v[5]};
  }
  static Line<6> output_adjoint(const Line<4>& v) {
    const Pack even_a = v[0] + kAa * v[2];
    const Pack even_b = v[0] + kBb * v[2];
    const Pack odd_a = kA * (v[1] + kAa * v[3]);
    const Pack odd_b = kB * (v[1] + kBb * v[3]);
    return {v[0], even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, v[3]};
  }
};

/// Calls body(the tiles' width as a constant).
template <typename Body>
void with_width(const Spectrum& spectrum, Body body) {
  with_flag(spectrum.points > 16,
            [&](auto wide) { body(std::integral_constant < int, wide ? 4 : 2 > {}); });
}

/// For each pack of channels, maps the rows and then the columns of a block. Its entries come from
/// load(entry, channel) and go to store(entry, channel, value), counted row by row.
template <auto kRowMap, auto kColumnMap, typename Load, typename Store>
void map_blocks(Index channels, Load load, Store store) {
  [&]<std::size_t kWidth, std::size_t kNewWidth, std::size_t kHeight, std::size_t kNewHeight>(
      std::array<Pack, kNewWidth> (*)(const std::array<Pack, kWidth>&),
      std::array<Pack, kNewHeight> (*)(const std::array<Pack, kHeight>&)) {
    for (Index c = 0; c < channels; c += kPackWidth) {
      Line<kNewWidth> rows[kHeight];
#pragma GCC unroll 4
      for (int i = 0; i < int{kHeight}; ++i) {
        Line<kWidth> row;
#pragma GCC unroll 6
        for (int j = 0; j < int{kWidth}; ++j) {
          row[j] = load(i * int{kWidth} + j, c);
        }
        rows[i] = kRowMap(row);
      }
#pragma GCC unroll 6
      for (int j = 0; j < int{kNewWidth}; ++j) {
        Line<kHeight> column;
#pragma GCC unroll 4
        for (int i = 0; i < int{kHeight}; ++i) {
          column[i] = rows[i][j];
        }
        const Line<kNewHeight> mapped = kColumnMap(column);
#pragma GCC unroll 4
        for (int i = 0; i < int{kNewHeight}; ++i) {
          store(i * int{kNewWidth} + j, c, mapped[i]);
        }
      }
    }
  }(kRowMap, kColumnMap);
}

/// A tile's pixels in an image.
template <int kSize>
struct Pixels {
  Index corner = 0;  ///< The index that entry 0 has, or would have.
  Index line_stride = 0;
  Index pixel_stride = 0;
  unsigned inside = 0;  ///< A bit for each entry that is not padding.

  [[nodiscard]] bool has(int entry) const { return (inside >> entry & 1U) != 0; }
  [[nodiscard]] Index index(int entry) const {
    return corner + entry / kSize * line_stride + entry % kSize * pixel_stride;
  }
  [[nodiscard]] auto loader(const float* image) const {
    return [*this, image](int entry, Index c) {
      return has(entry) ? load_pack(image + (index(entry) + c)) : Pack{};
    };
  }
};

/// Calls body(the spectrum's row, Pixels) for each tile, over its inputs or its outputs.
template <int kTileWidth, bool kInputs, typename Body>
void for_each_tile_in(const Tiling& tiling, const Spectrum& spectrum, Body body) {
  constexpr int kHeight = kInputs ? 4 : 2;
  constexpr int kSize = kInputs ? kTileWidth + 2 : kTileWidth;
  const core::ImageShape image = kInputs ? tiling.input : tiling.output;
  const Index pad_height = kInputs ? tiling.pad_height : 0;
  const Index pad_width = kInputs ? tiling.pad_width : 0;
  vectorised([=] {
    float* row = spectrum.data;
    for (Index tile = spectrum.rows.begin; tile < spectrum.rows.end;) {
      const Index line = tile / tiling.across();
      const Index top = line % tiling.down() * 2 - pad_height;
      const Index start = (line / tiling.down() * image.height + top) * image.width;
      for (; tile < std::min(spectrum.rows.end, (line + 1) * tiling.across()); ++tile) {
        const Index left = (tile - line * tiling.across()) * kTileWidth - pad_width;
        Pixels<kSize> pixels{(start + left) * image.channels + spectrum.channels.begin,
                             image.width * image.channels, image.channels};
        unsigned columns = 0;
        for (int j = 0; j < kSize; ++j) {
          columns |= left + j >= 0 && left + j < image.width ? 1U << j : 0;
        }
        for (int i = 0; i < kHeight; ++i) {
          pixels.inside |= top + i >= 0 && top + i < image.height ? columns << (i * kSize) : 0;
        }
        body(row, pixels);
        row += spectrum.row_stride();
      }
    }
  });
}

/// Calls body(the spectrum's row, the index of its first weight) for each filter.
template <typename Body>
void for_each_filter(const Spectrum& spectrum, Index channels, Body body) {
  vectorised([=] {
    for (Index i = 0; i < spectrum.rows.size(); ++i) {
      body(spectrum.data + i * spectrum.row_stride(),
           (spectrum.rows.begin + i) * 9 * channels + spectrum.channels.begin);
    }
  });
}

auto point_loader(const Spectrum& spectrum, const float* row) {
  return [row, stride = spectrum.point_stride()](int point, Index c) {
    return load_pack(row + point * stride + c);
  };
}

auto point_storer(const Spectrum& spectrum, float* row) {
  return [row, stride = spectrum.point_stride()](int point, Index c, const Pack& value) {
    store_pack(row + point * stride + c, value);
  };
}

}  // namespace

void transform_inputs(const Tiling& tiling, const float* x, const Spectrum& result) {
  with_width(result, [&]<int kWidth>(std::integral_constant<int, kWidth>) {
    for_each_tile_in<kWidth, true>(tiling, result, [=](float* row, auto pixels) {
      map_blocks<Maps<kWidth>::input, Maps<2>::input>(result.channels.size(), pixels.loader(x),
                                                      point_storer(result, row));
    });
  });
}

void recover_outputs(const Tiling& tiling, const Spectrum& products, float* y) {
  with_width(products, [&]<int kWidth>(std::integral_constant<int, kWidth>) {
    for_each_tile_in<kWidth, false>(tiling, products, [=](const float* row, auto pixels) {
      map_blocks<Maps<kWidth>::output, Maps<2>::output>(
          products.channels.size(), point_loader(products, row),
          [=](int entry, Index c, const Pack& value) {
            if (pixels.has(entry)) {
              store_pack(y + pixels.index(entry) + c, value);
            }
          });
    });
  });
}

void transform_output_gradients(const Tiling& tiling, const float* dy, const Spectrum& result) {
  with_width(result, [&]<int kWidth>(std::integral_constant<int, kWidth>) {
    for_each_tile_in<kWidth, false>(tiling, result, [=](float* row, auto pixels) {
      map_blocks<Maps<kWidth>::output_adjoint, Maps<2>::output_adjoint>(
          result.channels.size(), pixels.loader(dy), point_storer(result, row));
    });
  });
}

void transform_filters(const float* w, Index channels, bool flipped, const Spectrum& result) {
  const float* first_tap = flipped ? w + 8 * channels : w;
  const Index step = flipped ? -channels : channels;
  with_width(result, [&]<int kWidth>(std::integral_constant<int, kWidth>) {
    for_each_filter(result, channels, [=](float* row, Index filter) {
      map_blocks<Maps<kWidth>::filter, Maps<2>::filter>(
          result.channels.size(),
          [=](int tap, Index c) { return load_pack(first_tap + filter + tap * step + c); },
          point_storer(result, row));
    });
  });
}

void recover_filter_gradients(const Spectrum& sums, Index channels, float* dw) {
  with_width(sums, [&]<int kWidth>(std::integral_constant<int, kWidth>) {
    for_each_filter(sums, channels, [=](const float* row, Index filter) {
      map_blocks<Maps<kWidth>::filter_adjoint, Maps<2>::filter_adjoint>(
          sums.channels.size(), point_loader(sums, row), [=](int tap, Index c, const Pack& value) {
            float* weights = dw + filter + tap * channels + c;
            store_pack(weights, load_pack(weights) + value);
          });
    });
  });
}

}  // namespace millrace::cpu::winograd
