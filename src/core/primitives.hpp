#pragma once

// A primitive is the smallest piece of work that a device runs. Each is a struct of plain data that
// a kernel can take by value: it reads through its const pointers and writes through the others.
// `kName` names it in error messages.
//
// A `void*` is a dense tensor of the activation type: bfloat16 under Precision::bf16, else float.
// Arithmetic is fp32 and each stored result is rounded once, to nearest even. Every tensor starts
// on a 256-byte boundary. No output overlaps an input, unless the primitive says so.

#include <millrace/layer.hpp>
#include <millrace/model.hpp>

#include "core/shapes.hpp"

namespace millrace::core {

/// One pass of a layer that multiplies by its weights, which have the activation type.
///
///   pass              first   second   result
///   forward           x       w        y
///   input_gradient    dy      w        dx
///   weight_gradient   x       dy       dw, which is fp32 and is added to
template <typename ProductShape>
struct Product {
  ProductShape shape;
  PassKind pass = PassKind::forward;
  const void* first = nullptr;
  const void* second = nullptr;
  void* result = nullptr;
  /// For a convolution's weight gradient, if the shape is that of folded weights and dw is not.
  Folding folding{};
};

/// Needs Ops::prepare_conv first.
using Convolution = Product<ConvShape>;
using Linear = Product<LinearShape>;

/// y[position][channel] += bias[channel].
struct AddBias {
  static constexpr const char* kName = "add_bias";
  std::int64_t positions = 0;
  std::int64_t channels = 0;
  const float* bias = nullptr;
  void* y = nullptr;
};

/// Adds the column sums of dy to dbias.
struct BiasGradient {
  static constexpr const char* kName = "bias_gradient";
  std::int64_t positions = 0;
  std::int64_t channels = 0;
  const void* dy = nullptr;
  float* dbias = nullptr;
};

/// y = the sum of the terms, through a ReLU if asked. With one term and no ReLU it is a copy.
struct Add {
  static constexpr const char* kName = "add";
  std::int64_t count = 0;
  Terms x;
  bool relu = false;
  void* y = nullptr;
};

/// dx = dy where y > 0, else 0.
struct ReluBackward {
  static constexpr const char* kName = "relu_backward";
  std::int64_t count = 0;
  Terms dy;
  const void* y = nullptr;
  void* dx = nullptr;
};

/// result = function(x) or, if dy is given, dy times the function's slope at x.
struct Pointwise {
  static constexpr const char* kName = "pointwise";
  std::int64_t count = 0;
  Activation function{};
  const void* x = nullptr;
  Terms dy;
  void* result = nullptr;
};

/// y = x times the one factor that is given.
struct Multiply {
  static constexpr const char* kName = "multiply";
  GroupShape shape;
  const void* x = nullptr;
  void* y = nullptr;
  const void* by_element = nullptr;   ///< Shaped like x.
  const void* by_sample = nullptr;    ///< [samples][channels].
  const float* by_channel = nullptr;  ///< [channels].
};

/// The sums of dy * x over the positions: the gradient of a factor that they share.
struct ProductSums {
  static constexpr const char* kName = "product_sums";
  GroupShape shape;
  const void* dy = nullptr;
  const void* x = nullptr;
  void* by_sample = nullptr;    ///< Either this, [samples][channels],
  float* by_channel = nullptr;  ///< or this, to which the sums of all samples are added.
  /// Optional, with `by_channel`: x is first normalised by these, which are [samples][groups].
  const float* mean = nullptr;
  const float* inverse_deviation = nullptr;
};

/// Normalises each group of each sample, or if dy is given, computes the gradient of x.
struct GroupNorm {
  static constexpr const char* kName = "group_norm";
  GroupShape shape;
  float epsilon = 0;
  const void* x = nullptr;
  const void* dy = nullptr;
  const float* scale = nullptr;  ///< [channels]. Optional, together with the shift.
  const float* shift = nullptr;
  /// [samples][groups]. The forward pass writes both if they are given, and the other reads them.
  float* mean = nullptr;
  float* inverse_deviation = nullptr;
  void* result = nullptr;
};

/// Resizes, pads or crops images. Going backward, the source is the gradient of the maps' outputs,
/// and the result that of their inputs.
struct Resample {
  static constexpr const char* kName = "resample";
  std::int64_t rows = 0;
  std::int64_t channels = 0;
  AxisMap down;
  AxisMap across;
  bool backward = false;
  const void* source = nullptr;
  void* result = nullptr;

  [[nodiscard]] constexpr ImageShape image(bool of_outputs) const {
    return {rows, of_outputs ? down.outputs : down.inputs,
            of_outputs ? across.outputs : across.inputs, channels};
  }

  /// Calls visit(line, column, weight) for each pixel of the source that a result's pixel draws on.
  template <typename Visit>
  MILLRACE_HOST_DEVICE constexpr void for_each_source(int y, int x, Visit visit) const {
    const AxisMap::Span lines = backward ? down.outputs_of(y) : down.inputs_of(y);
    const AxisMap::Span columns = backward ? across.outputs_of(x) : across.inputs_of(x);
    for (int line = lines.first; line < lines.end; ++line) {
      const float share = backward ? down.weight(line, y) : down.weight(y, line);
      for (int column = columns.first; share > 0 && column < columns.end; ++column) {
        const float weight =
            share * (backward ? across.weight(column, x) : across.weight(x, column));
        if (weight > 0) {
          visit(line, column, weight);
        }
      }
    }
  }
};

struct MaxPoolForward {
  static constexpr const char* kName = "max_pool_forward";
  PoolShape shape;
  const void* x = nullptr;
  void* y = nullptr;
  /// Optional, shaped like y: kernel_row * window.width + kernel_column of the first largest entry.
  std::uint8_t* winners = nullptr;
};

struct MaxPoolBackward {
  static constexpr const char* kName = "max_pool_backward";
  PoolShape shape;
  Terms dy;
  const std::uint8_t* winners = nullptr;
  void* dx = nullptr;
};

/// Divides by PoolShape::area_from, so the padding counts.
struct AveragePoolForward {
  static constexpr const char* kName = "average_pool_forward";
  PoolShape shape;
  const void* x = nullptr;
  void* y = nullptr;
};

struct AveragePoolBackward {
  static constexpr const char* kName = "average_pool_backward";
  PoolShape shape;
  Terms dy;
  void* dx = nullptr;
};

struct UpsampleForward {
  static constexpr const char* kName = "upsample_forward";
  UpsampleShape shape;
  const void* x = nullptr;
  void* y = nullptr;
};

struct UpsampleBackward {
  static constexpr const char* kName = "upsample_backward";
  UpsampleShape shape;
  const void* dy = nullptr;
  void* dx = nullptr;
};

/// y[row][j][i] = x[row][i][j] for x[rows][outer][inner].
struct Transpose {
  static constexpr const char* kName = "transpose";
  std::int64_t rows = 0;
  std::int64_t outer = 0;
  std::int64_t inner = 0;
  const void* x = nullptr;
  void* y = nullptr;
};

constexpr int kMaxNormalisedChannels = 8;

/// y[p][c] = x[p][c] * scale[c] + shift[c], and 0 for the padding channels.
struct InputConversion {
  static constexpr const char* kName = "convert_input";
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
  /// If given, y is folded. Then `positions` and `padded_channels` are those of y.
  Folding folding{};
};

/// Copies `columns` entries of each position between tensors whose last dimensions differ.
struct ColumnCopy {
  static constexpr const char* kName = "copy_columns";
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
  static constexpr const char* kName = "dropout_forward";
  std::int64_t rows = 0;
  std::int64_t row_elements = 0;
  float probability = 0;  ///< In [0, 1).
  std::uint32_t layer = 0;
  const RandomKey* key = nullptr;
  const void* x = nullptr;
  void* y = nullptr;
  std::uint8_t* mask = nullptr;  ///< 1 where kept.
};

struct DropoutBackward {
  static constexpr const char* kName = "dropout_backward";
  std::int64_t count = 0;
  float probability = 0;
  const void* dy = nullptr;
  const std::uint8_t* mask = nullptr;
  void* dx = nullptr;
};

/// Over prediction[rows][positions][outputs]. Exactly one of `labels` and `targets` is given.
/// A row's loss is the mean over its positions (and outputs, for MSE), and a position is correct if
/// its first largest output is at the label.
struct LossOperands {
  std::int64_t rows = 0;
  std::int64_t positions = 0;
  std::int64_t outputs = 0;
  float weight = 1;  ///< Scales the gradient, not the score.
  const void* prediction = nullptr;
  const std::int64_t* labels = nullptr;  ///< [rows][positions], already known to be in range.
  const float* targets = nullptr;        ///< Shaped like the prediction; MSE only.
  RowScore* scores = nullptr;            ///< [rows].
  void* gradient = nullptr;              ///< Optional: of weight * the row's own loss.
  float smoothing = 0;  ///< PyTorch's label_smoothing. This and the rest are for cross-entropy.
  /// Optional: [rows] factors of the losses and gradients. With them, a position that has the
  /// `ignored_label` has no loss and no gradient, and is not correct.
  const float* row_scales = nullptr;
  std::int64_t ignored_label = 0;
};

struct CrossEntropy : LossOperands {
  static constexpr const char* kName = "cross_entropy";
};

struct MeanSquaredError : LossOperands {
  static constexpr const char* kName = "mse";
};

}  // namespace millrace::core
