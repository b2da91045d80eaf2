#pragma once

// The arguments of the primitives in ops.hpp, as plain data that kernels can take by value.
//
// A `void*` is a dense tensor of the activation type: bfloat16 under Precision::bf16, else float.
// Arithmetic is fp32 and each stored result is rounded once, to nearest even. Every tensor starts
// on a 256-byte boundary. No output overlaps an input.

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
/// activation type before use, so it equals what `Ops::add` would have stored.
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

enum class ConvPass : std::uint8_t { forward, input_gradient, weight_gradient };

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

enum class Mode : std::uint8_t {
  train,
  recompute,  ///< The results of `train`, without its effect on running statistics.
  evaluate,
};

/// y = relu(normalise(x) * scale + shift + residual) over x[positions][channels].
struct BatchNormForward {
  std::int64_t positions = 0;
  std::int64_t channels = 0;
  Mode mode = Mode::train;
  bool relu = false;
  float momentum = 0;  ///< The weight of the new statistics. The running variance is unbiased.
  float epsilon = 0;
  const void* x = nullptr;
  const void* residual = nullptr;  ///< Optional.
  const float* scale = nullptr;
  const float* shift = nullptr;
  float* running_mean = nullptr;
  float* running_variance = nullptr;
  float* mean = nullptr;               ///< Written for the backward pass; null when evaluating.
  float* inverse_deviation = nullptr;  ///< Likewise.
  void* y = nullptr;
};

struct BatchNormBackward {
  std::int64_t positions = 0;
  std::int64_t channels = 0;
  bool relu = false;
  Terms dy;
  const void* x = nullptr;
  /// Given only when a residual went through the ReLU. Without it the ReLU's mask is recomputed
  /// from x, with exactly the forward pass's arithmetic.
  const void* y = nullptr;
  const float* scale = nullptr;
  const float* shift = nullptr;
  const float* mean = nullptr;
  const float* inverse_deviation = nullptr;
  void* dx = nullptr;         ///< Optional.
  void* dresidual = nullptr;  ///< Optional.
  float* dscale = nullptr;    ///< Added to.
  float* dshift = nullptr;    ///< Added to.
};

constexpr int kMaxNormalisedChannels = 8;

/// y[p][c] = x[p][c] * scale[c] + shift[c], and 0 for the padding channels.
struct InputConversion {
  std::int64_t positions = 0;
  std::int64_t channels = 0;
  std::int64_t padded_channels = 0;
  DType dtype = DType::float32;  ///< Of x: uint8 or float32.
  /// If false, entry 0 serves every channel. If true, channels <= kMaxNormalisedChannels.
  bool per_channel = false;
  float scale[kMaxNormalisedChannels] = {1};
  float shift[kMaxNormalisedChannels] = {};
  const void* x = nullptr;
  void* y = nullptr;
};

/// Copies `columns` entries of each position between tensors whose last dimensions differ.
struct ColumnCopy {
  std::int64_t positions = 0;
  std::int64_t columns = 0;
  const void* source = nullptr;
  std::int64_t source_width = 0;
  std::int64_t source_offset = 0;
  void* destination = nullptr;
  std::int64_t destination_width = 0;
  std::int64_t destination_offset = 0;
};

/// Lives in device memory, so that a captured graph draws new numbers at each replay.
struct RandomKey {
  std::uint64_t seed = 0;
  std::uint64_t first_row = 0;  ///< How many rows the whole run has drawn for before this one.
};

/// Element e of a row is kept if `keeps` in random.hpp says so, and scaled by 1 / (1 -
/// probability).
struct DropoutForward {
  std::int64_t rows = 0;
  std::int64_t row_elements = 0;
  float probability = 0;  ///< In [0, 1).
  std::uint32_t layer = 0;
  const RandomKey* key = nullptr;
  const void* x = nullptr;
  void* y = nullptr;
  std::uint8_t* mask = nullptr;  ///< 1 where kept.
};

struct RowScore {
  float loss = 0;            ///< The mean over the row's positions (and outputs, for MSE).
  std::int32_t correct = 0;  ///< Positions whose first largest output is at the label.
};

/// Over prediction[rows][positions][outputs]. Exactly one of `labels` and `targets` is given.
struct LossPass {
  std::int64_t rows = 0;
  std::int64_t positions = 0;
  std::int64_t outputs = 0;
  float weight = 1;  ///< Scales the gradient, not the score.
  const void* prediction = nullptr;
  const std::int64_t* labels = nullptr;  ///< [rows][positions], already known to be in range.
  const float* targets = nullptr;        ///< Shaped like the prediction; MSE only.
  RowScore* scores = nullptr;            ///< [rows].
  void* gradient = nullptr;              ///< Optional: of weight * the row's own loss.
};

/// Parameters start at multiples of this many elements of their stage's flat buffers.
constexpr std::int64_t kParameterAlignment = 128;
constexpr std::int32_t kSliceElements = 8192;
constexpr int kMaxParameterGroups = 16;
/// A cohort is the parameters that have had the same number of updates, which Adam's bias
/// correction depends on. Each thawing of frozen parameters adds one.
constexpr int kMaxCohorts = 64;

/// A piece of one parameter. Pieces do not depend on the cut, so neither do sums over them.
struct ParameterSlice {
  std::int64_t offset = 0;  ///< In elements; a multiple of 4.
  std::int32_t count = 0;   ///< A multiple of 4, at most kSliceElements. Padding holds zeros.
  std::int16_t group = 0;
  std::int16_t cohort = 0;
};

enum class OptimizerKind : std::uint8_t { sgd, adam, adamw };

/// What changes from step to step. Lives in device memory, so that graphs do not freeze it.
struct UpdateScalars {
  struct Group {
    float learning_rate = 0;
    float weight_decay = 0;
  };

  struct Cohort {
    float bias_correction1 = 1;       ///< 1 - beta1^t.
    float root_bias_correction2 = 1;  ///< sqrt(1 - beta2^t).
  };

  float gradient_scale = 1;  ///< 1 / the accumulated rows.
  float max_norm = 0;        ///< 0: no clipping.
  float beta1 = 0;           ///< SGD's momentum.
  float beta2 = 0;
  float one_minus_beta1 = 0;
  float one_minus_beta2 = 0;
  float epsilon = 0;
  Group groups[kMaxParameterGroups];
  Cohort cohorts[kMaxCohorts];
};

/// One step of torch.optim's SGD, Adam or AdamW on g = gradient * gradient_scale * clip, where
/// clip = min(1, max_norm / (sqrt(*squared_norm) * gradient_scale + 1e-6)) if max_norm > 0.
struct Update {
  OptimizerKind kind = OptimizerKind::sgd;
  std::int64_t slice_count = 0;
  const ParameterSlice* slices = nullptr;
  const UpdateScalars* scalars = nullptr;
  const double* squared_norm = nullptr;  ///< Read only if max_norm > 0.
  float* weights = nullptr;
  float* gradients = nullptr;          ///< Set to zero.
  float* first_moment = nullptr;       ///< Null for SGD without momentum.
  float* second_moment = nullptr;      ///< Null for SGD.
  void* rounded_weights = nullptr;     ///< The bfloat16 copy; null in the other precisions.
  std::int32_t* not_finite = nullptr;  ///< Set to 1 if some g is not finite. Never cleared.
};

}  // namespace millrace::core
