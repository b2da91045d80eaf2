#pragma once

// The sizes and layouts that layers and kernels share.

#include <cstdint>

#include <millrace/tensor.hpp>

namespace millrace::core {

constexpr std::int64_t kAlignment = 256;

constexpr std::int64_t round_up(std::int64_t value, std::int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

constexpr DType activation_dtype(Precision precision) {
  return precision == Precision::bf16 ? DType::bfloat16 : DType::float32;
}

/// A gradient in one or two parts, which a kernel adds as it reads them. The sum is rounded to the
/// activation type before use, so it equals what `Add` would have stored.
struct Terms {
  const void* first = nullptr;
  const void* second = nullptr;
};

/// NHWC.
struct ImageShape {
  std::int64_t rows = 0;
  std::int64_t height = 0;
  std::int64_t width = 0;
  std::int64_t channels = 0;

  [[nodiscard]] constexpr std::int64_t pixels() const { return rows * height * width; }
  [[nodiscard]] constexpr std::int64_t elements() const { return pixels() * channels; }
  bool operator==(const ImageShape&) const = default;
};

struct Window {
  int height = 1;
  int width = 1;
  int stride_height = 1;
  int stride_width = 1;
  int pad_height = 0;
  int pad_width = 0;

  [[nodiscard]] constexpr ImageShape output(const ImageShape& input, std::int64_t channels) const {
    return {input.rows, (input.height + 2 * std::int64_t{pad_height} - height) / stride_height + 1,
            (input.width + 2 * std::int64_t{pad_width} - width) / stride_width + 1, channels};
  }
  bool operator==(const Window&) const = default;
};

/// A cross-correlation. Weights are [out_channels][window.height][window.width][input.channels].
struct ConvShape {
  ImageShape input;
  std::int64_t out_channels = 0;
  Window window;

  [[nodiscard]] constexpr ImageShape output() const { return window.output(input, out_channels); }
  [[nodiscard]] constexpr std::int64_t weight_elements() const {
    return out_channels * window.height * window.width * input.channels;
  }
  bool operator==(const ConvShape&) const = default;
};

/// Space to depth: each block of pixels becomes one pixel, whose channels are those of the block's
/// pixels in turn. A convolution with the block's stride then has a stride of 1, if its weights are
/// folded too, and wastes fewer channels on padding.
struct Folding {
  int height = 0;  ///< Of the image before. 0 if nothing is folded.
  int width = 0;
  int channels = 0;
  int block_height = 1;
  int block_width = 1;
  int top = 0;  ///< The padding above the image, which the first block starts with.
  int left = 0;
  int folded_height = 0;
  int folded_width = 0;
  int part_channels = 0;  ///< What each pixel keeps, or is padded to.

  [[nodiscard]] constexpr ImageShape folded(std::int64_t rows) const {
    return {rows, folded_height, folded_width,
            std::int64_t{block_height} * block_width * part_channels};
  }

  /// Where an element of the folded image lies in its row before folding. -1 if it is padding.
  [[nodiscard]] constexpr std::int64_t source(int y, int x, int channel) const {
    const int part = channel / part_channels;
    const int c = channel % part_channels;
    y = y * block_height + part / block_width - top;
    x = x * block_width + part % block_width - left;
    const bool real = y >= 0 && y < height && x >= 0 && x < width && c < channels;
    return real ? (std::int64_t{y} * width + x) * channels + c : -1;
  }

  /// The same for offsets in whole tensors.
  [[nodiscard]] constexpr std::int64_t source(std::int64_t offset) const {
    const std::int64_t depth = folded(1).channels;
    const std::int64_t line = offset / depth / folded_width;
    const std::int64_t within =
        source(static_cast<int>(line % folded_height),
               static_cast<int>(offset / depth % folded_width), static_cast<int>(offset % depth));
    return within < 0 ? -1 : line / folded_height * row_elements() + within;
  }

  [[nodiscard]] constexpr std::int64_t row_elements() const {
    return std::int64_t{height} * width * channels;
  }
};

/// The three passes of a layer.
enum class PassKind : std::uint8_t { forward, input_gradient, weight_gradient };

/// y[rows][outputs] = x[rows][inputs] * transpose(w[outputs][inputs]).
struct LinearShape {
  std::int64_t rows = 0;
  std::int64_t inputs = 0;
  std::int64_t outputs = 0;
};

/// The padding is at most half the window, so every window holds a real pixel.
struct PoolShape {
  ImageShape input;
  Window window;

  [[nodiscard]] constexpr ImageShape output() const { return window.output(input, input.channels); }
  bool operator==(const PoolShape&) const = default;
};

/// The largest max-pooling window whose winner fits a byte.
constexpr int kMaxPoolWindow = 256;

struct UpsampleShape {
  ImageShape input;
  int factor_height = 1;
  int factor_width = 1;
};

}  // namespace millrace::core
