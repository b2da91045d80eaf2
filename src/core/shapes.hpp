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
  int dilation_height = 1;  ///< Only a convolution is dilated.
  int dilation_width = 1;
  int extra_height = 0;  ///< 1 if pooling has a last window that reaches past the padding.
  int extra_width = 0;

  [[nodiscard]] constexpr bool dilated() const { return dilation_height > 1 || dilation_width > 1; }
  [[nodiscard]] constexpr ImageShape output(const ImageShape& input, std::int64_t channels) const {
    return {
        input.rows,
        slack(input.height, height, pad_height, dilation_height) / stride_height + 1 + extra_height,
        slack(input.width, width, pad_width, dilation_width) / stride_width + 1 + extra_width,
        channels};
  }
  /// How far a window can move along a padded axis.
  static constexpr std::int64_t slack(std::int64_t size, int taps, int pad, int dilation) {
    return size + 2 * std::int64_t{pad} - std::int64_t{taps - 1} * dilation - 1;
  }
  bool operator==(const Window&) const = default;
};

/// A cross-correlation. Each group of the output's channels reads its own group of the input's.
/// Weights are [out_channels][window.height][window.width][input.channels / groups].
struct ConvShape {
  ImageShape input;
  std::int64_t out_channels = 0;
  Window window;
  std::int64_t groups = 1;

  [[nodiscard]] constexpr ImageShape output() const { return window.output(input, out_channels); }
  [[nodiscard]] constexpr ImageShape weights() const {
    return {out_channels, window.height, window.width, input.channels / groups};
  }
  [[nodiscard]] constexpr std::int64_t weight_elements() const { return weights().elements(); }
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
  /// What a mean divides by, in the window that starts at this pixel: its size, less what lies past
  /// the padding.
  [[nodiscard]] constexpr float area_from(std::int64_t top, std::int64_t left) const {
    const std::int64_t high = input.height + window.pad_height - top;
    const std::int64_t wide = input.width + window.pad_width - left;
    return static_cast<float>(high < window.height ? high : window.height) *
           static_cast<float>(wide < window.width ? wide : window.width);
  }
  bool operator==(const PoolShape&) const = default;
};

/// The largest max-pooling window whose winner fits a byte.
constexpr int kMaxPoolWindow = 256;

struct UpsampleShape {
  ImageShape input;
  int factor_height = 1;
  int factor_width = 1;
};

/// How the pixels on one axis of an output draw on those of an input. Output `o` lies at
/// (step * o + start) / unit of the input. The arithmetic is whole, so both directions agree
/// exactly.
struct AxisMap {
  int inputs = 1;
  int outputs = 1;
  int step = 1;
  int start = 0;
  int unit = 1;
  /// It blends its two neighbours, and the edges repeat. Otherwise it takes the pixel that it lies
  /// in, or 0 if there is none.
  bool blends = false;

  struct Span {
    int first = 0;
    int end = 0;
  };

  [[nodiscard]] constexpr float weight(int output, int input) const {
    const int at = step * output + start;
    if (!blends) {
      return at >= input * unit && at < (input + 1) * unit ? 1.0F : 0.0F;
    }
    const int away = within(at, (inputs - 1) * unit) - input * unit;
    return static_cast<float>(within(unit - (away < 0 ? -away : away), unit)) /
           static_cast<float>(unit);
  }

  /// All inputs that have a weight in an output are among these.
  [[nodiscard]] constexpr Span inputs_of(int output) const {
    const int at = (step * output + start) / unit;
    return {within(at, inputs), within(at + (blends ? 2 : 1), inputs)};
  }

  /// Likewise the outputs in which an input has a weight.
  [[nodiscard]] constexpr Span outputs_of(int input) const {
    if (step == 0) {
      return {0, outputs};
    }
    return {within(((input - (blends ? 1 : 0)) * unit - start) / step, outputs),
            within(((input + 1) * unit - start - 1) / step + 1, outputs)};
  }

  static constexpr int within(int value, int most) {
    return value < 0 ? 0 : value > most ? most : value;
  }
};

/// Up to this size, an AxisMap of a resizing stays within 32 bits.
constexpr int kMaxResizedSide = 16384;

/// Of x[samples][positions][channels], whose channels lie in equal groups.
struct GroupShape {
  std::int64_t samples = 0;
  std::int64_t positions = 0;
  std::int64_t channels = 0;
  std::int64_t groups = 1;

  [[nodiscard]] constexpr std::int64_t group_channels() const { return channels / groups; }
  [[nodiscard]] constexpr std::int64_t elements() const { return samples * positions * channels; }
};

}  // namespace millrace::core
