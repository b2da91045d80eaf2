#include "data/image/resample.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>

namespace millrace::data {
namespace {

constexpr int kWeightBits = 22;
constexpr std::int32_t kHalfLevel = 1 << (kWeightBits - 1);

/// The channels of one pixel. With fewer than four, the spare lanes hold the next pixel's.
using Lanes = std::int32_t __attribute__((vector_size(kMaxResampledChannels * 4)));

double filter_at(Interpolation interpolation, double distance) {
  const double x = std::abs(distance);
  if (interpolation == Interpolation::bilinear) {
    return std::max(0.0, 1 - x);
  }
  if (x < 1) {  // Keys' cubic with a = -1/2.
    return (1.5 * x - 2.5) * x * x + 1;
  }
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

Taps taps_of(const Axis& axis, Interpolation interpolation, bool reversed) {
  const double step = axis.source_count / static_cast<double>(axis.resized);
  const double stretch = std::max(step, 1.0);  // Widening the filter is what antialiases.
  const double reach = (interpolation == Interpolation::bilinear ? 1 : 2) * stretch;
  const auto centre = [&](int i) {
    return (static_cast<double>(axis.kept_first + i) + 0.5) * step;
  };
  const auto edge = [&](double at) {
    return std::clamp(static_cast<int>(std::floor(at + 0.5)), 0, axis.source_count);
  };
  const int first = edge(centre(0) - reach);
  Taps taps{.source_first = axis.source_first + first,
            .source_count = edge(centre(axis.kept_count - 1) + reach) - first,
            .starts = std::vector<int>(axis.kept_count)};
  for (int i = 0; i < axis.kept_count; ++i) {
    taps.length = std::max(taps.length, edge(centre(i) + reach) - edge(centre(i) - reach));
  }
  taps.weights.resize(taps.starts.size() * taps.length);
  std::vector<double> exact;
  for (int i = 0; i < axis.kept_count; ++i) {
    const int begin = edge(centre(i) - reach);
    exact.resize(edge(centre(i) + reach) - begin);
    for (int tap = 0; tap < std::ssize(exact); ++tap) {
      exact[tap] = filter_at(interpolation, (begin + tap - centre(i) + 0.5) * (1 / stretch));
    }
    const double sum = std::accumulate(exact.begin(), exact.end(), 0.0);
    const std::size_t place = reversed ? axis.kept_count - 1 - i : i;
    // A short run at the far edge starts early, with zeros, so that it reads nothing outside.
    taps.starts[place] = std::min(begin - first, taps.source_count - taps.length);
    std::int32_t* weight = &taps.weights[place * taps.length + begin - first - taps.starts[place]];
    for (const double value : exact) {
      *weight++ = static_cast<std::int32_t>(std::lround(value / sum * (1 << kWeightBits)));
    }
  }
  return taps;
}

void round_to_bytes(const std::int32_t* __restrict sums, std::size_t count,
                    std::uint8_t* __restrict bytes) {
  for (std::size_t i = 0; i < count; ++i) {
    bytes[i] = static_cast<std::uint8_t>(std::clamp(sums[i] >> kWeightBits, 0, 255));
  }
}

/// Resamples one row horizontally. `Length` is the length of the runs, or 0 if it is not fixed.
template <int Length>
void sum_across(const Taps& taps, const std::int32_t* row, std::size_t channels,
                std::int32_t* sums) {
  const int length = Length > 0 ? Length : taps.length;
  const std::int32_t* weights = taps.weights.data();
  for (const int start : taps.starts) {
    Lanes sum = Lanes{} + kHalfLevel;
    for (int tap = 0; tap < length; ++tap) {
      Lanes pixel;
      std::memcpy(&pixel, row + (start + tap) * channels, sizeof(pixel));
      sum += pixel * *weights++;
    }
    std::memcpy(sums, &sum, sizeof(sum));
    sums += channels;
  }
}

void resample_across(const Taps& taps, PixelView pixels, int rows, std::size_t channels,
                     std::uint8_t* output) {
  const std::size_t width = taps.starts.size() * channels;
  std::vector<std::int32_t> row(taps.source_count * channels + kMaxResampledChannels);
  std::vector<std::int32_t> sums(width + kMaxResampledChannels);
  for (int y = 0; y < rows; ++y) {
    std::copy_n(pixels.first + y * pixels.stride, taps.source_count * channels, row.data());
    if (taps.length == 2) {
      sum_across<2>(taps, row.data(), channels, sums.data());
    } else if (taps.length == 3) {
      sum_across<3>(taps, row.data(), channels, sums.data());
    } else if (taps.length == 4) {
      sum_across<4>(taps, row.data(), channels, sums.data());
    } else {
      sum_across<0>(taps, row.data(), channels, sums.data());
    }
    round_to_bytes(sums.data(), width, output + y * width);
  }
}

void add_weighted(const std::uint8_t* __restrict row, std::int32_t weight, std::size_t count,
                  std::int32_t* __restrict sums) {
  for (std::size_t i = 0; i < count; ++i) {
    sums[i] += row[i] * weight;
  }
}

void resample_down(const Taps& taps, const std::uint8_t* rows, std::size_t width,
                   std::uint8_t* output) {
  std::vector<std::int32_t> sums(width);
  const std::int32_t* weights = taps.weights.data();
  for (const int start : taps.starts) {
    std::fill(sums.begin(), sums.end(), kHalfLevel);
    for (int tap = 0; tap < taps.length; ++tap, ++weights) {
      if (*weights != 0) {
        add_weighted(rows + (start + tap) * width, *weights, width, sums.data());
      }
    }
    round_to_bytes(sums.data(), width, output);
    output += width;
  }
}

void resample(const Taps& vertical, const Taps& horizontal, PixelView pixels, int channels,
              std::uint8_t* output) {
  const std::size_t width = horizontal.starts.size() * channels;
  const auto rows = std::make_unique_for_overwrite<std::uint8_t[]>(vertical.source_count * width);
  resample_across(horizontal, pixels, vertical.source_count, channels, rows.get());
  resample_down(vertical, rows.get(), width, output);
}

#ifdef __x86_64__
/// The baseline instruction set cannot multiply vectors of 32-bit integers.
[[gnu::target("avx2"), gnu::flatten]] void resample_with_avx2(const Taps& vertical,
                                                              const Taps& horizontal,
                                                              PixelView pixels, int channels,
                                                              std::uint8_t* output) {
  resample(vertical, horizontal, pixels, channels, output);
}
#endif

}  // namespace

Resampler::Resampler(const Framing& framing, Interpolation interpolation)
    : vertical_(taps_of(framing.vertical, interpolation, false)),
      horizontal_(taps_of(framing.horizontal, interpolation, framing.mirrored)) {}

void Resampler::run(PixelView pixels, int channels, std::uint8_t* output) const {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    resample_with_avx2(vertical_, horizontal_, pixels, channels, output);
    return;
  }
#endif
  resample(vertical_, horizontal_, pixels, channels, output);
}

void Resampler::run(PixelView pixels, int channels, float* output) const {
  // Adds the weighted runs of `size` values, of which `source` has one for each source pixel.
  const auto filter = [](const Taps& taps, const float* source, std::size_t size, float* sums) {
    const std::int32_t* weights = taps.weights.data();
    for (const int start : taps.starts) {
      std::fill_n(sums, size, 0.0F);
      for (int tap = 0; tap < taps.length; ++tap) {
        const float weight = static_cast<float>(*weights++) / (1 << kWeightBits);
        for (std::size_t i = 0; i < size; ++i) {
          sums[i] += weight * source[(start + tap) * size + i];
        }
      }
      sums += size;
    }
  };
  const std::size_t width = horizontal_.starts.size() * channels;
  std::vector<float> rows(vertical_.source_count * width);
  for (int y = 0; y < vertical_.source_count; ++y) {
    filter(horizontal_, reinterpret_cast<const float*>(pixels.first + y * pixels.stride), channels,
           &rows[y * width]);
  }
  filter(vertical_, rows.data(), width, output);
}

}  // namespace millrace::data
