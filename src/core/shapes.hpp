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
};

/// The largest max-pooling window whose winner fits a byte.
constexpr int kMaxPoolWindow = 256;

struct UpsampleShape {
  ImageShape input;
  int factor_height = 1;
  int factor_width = 1;
};

}  // namespace millrace::core
