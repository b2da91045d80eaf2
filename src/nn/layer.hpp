#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <millrace/model.hpp>

#include "core/device.hpp"

namespace millrace::nn {

using core::PassKind;

/// A parameter or a running statistic. `shape` is PyTorch's, and `strides` say where each of its
/// elements lies among the `stored` ones. The rest of those are zero.
struct StateSpec {
  std::string name;  ///< Within the layer: "weight". If empty, it has the layer's own name.
  Shape shape;
  Shape strides;
  std::int64_t stored = 0;
  Initializer initializer;
};

/// One value per channel.
StateSpec vector_state(std::string name, std::int64_t size, Initializer initializer);

/// A tensor that the forward pass writes for the backward pass alone, or a pass's workspace.
struct SavedSpec {
  std::int64_t row_bytes = 0;
  std::int64_t fixed_bytes = 0;
  bool activations = false;      ///< It has the activation type, and the sizes are those in fp32.
  std::int64_t piece_bytes = 0;  ///< For each piece of a run; see core::Runs.

  /// In micro-batches that hold up to `pieces` pieces.
  [[nodiscard]] SavedSpec in(Precision precision, std::int64_t pieces = 1) const {
    const int shrink = activations && precision == Precision::bf16 ? 2 : 1;
    return {row_bytes / shrink, fixed_bytes / shrink + pieces * piece_bytes};
  }
  [[nodiscard]] std::int64_t bytes(std::int64_t rows) const {
    return fixed_bytes + rows * row_bytes;
  }
};

/// What a gradient pass reads beside the output's gradient.
struct Reads {
  std::size_t inputs = 0;  ///< How many of the inputs, counted from the first.
  bool output = false;
  bool saved = false;
  bool key = false;
};

struct AddRecipe {};
struct MultiplyRecipe {};
struct FlattenRecipe {};
struct ConcatRecipe {};

struct DropoutRecipe {
  float probability = 0;
};

struct NormRecipe {
  BatchNormOptions options;
  bool frozen = false;    ///< It uses and keeps its running statistics, also in training.
  bool residual = false;  ///< A second input is added before the ReLU.
  bool relu = false;
  /// The second input goes through a norm of its own, whose state follows this one's.
  std::optional<BatchNormOptions> shortcut{};
  core::PoolShape pool{};                  ///< Max pooling after the ReLU, if it has channels.
  Activation function = Activation::relu;  ///< See core::BatchNormForward.

  [[nodiscard]] bool maps() const { return function != Activation::relu; }
};

struct MaxPoolRecipe {
  core::PoolShape shape;
};

struct AveragePoolRecipe {
  core::PoolShape shape;
};

/// What a layer computes, for `fuse` to build it again in another form, and for exporting it. A
/// user's layer has none.
using Recipe =
    std::variant<std::monostate, InputOptions, Conv2dOptions, LinearOptions, NormRecipe,
                 GroupNormOptions, LayerNormOptions, Activation, AddRecipe, MultiplyRecipe,
                 ScaleOptions, MaxPoolRecipe, AveragePoolRecipe, FlattenRecipe, DropoutRecipe,
                 ConcatRecipe, Resizing, Margins, CrossEntropyOptions>;

/// What a pass costs per row, beyond moving each of its operands once.
struct PassCost {
  double flops = 0;
  double extra_elements = 0;
  /// Above 0 if those are read by a second half, after a first half that moves this many.
  double first_half_elements = 0;
  int kernels = 1;  ///< On a GPU, however many the rows.
};

/// All that the planner knows about a layer.
struct Signature {
  Shape output;
  std::vector<StateSpec> parameters;
  std::vector<StateSpec> statistics;
  std::vector<SavedSpec> saved;
  bool always_saves = false;    ///< It gets the saved tensors also when evaluating.
  bool folds_weights = false;   ///< It is a convolution that reads a folded image.
  bool counts_batches = false;  ///< Its state has PyTorch's num_batches_tracked.
  /// Above 0 if it takes statistics over runs of rows: the size of its sums for one piece.
  std::int64_t piece_sum_bytes = 0;
  SavedSpec workspace;  ///< Only a user's layer asks for one.
  Reads input_gradient_reads{.saved = true};
  Reads weight_gradient_reads{.inputs = 1};
  /// A layer that has parameters but no weight-gradient pass adds their gradients in the
  /// input-gradient pass.
  bool has_weight_pass = false;
  bool takes_two_terms = false;  ///< Its output's gradient may come as two core::Terms.
  bool random = false;
  std::int64_t fewest_rows = 1;  ///< In a run.
  std::int64_t least_label = 0;  ///< A loss takes labels from this up to `classes`.
  std::int64_t classes = 0;
  Support support{.cuda = true, .bf16 = true};
  Recipe recipe;
  std::string settings;  ///< The options that change no shape, as text, for processes to compare.
  std::array<PassCost, 3> costs{};

  [[nodiscard]] PassCost& cost(PassKind pass) { return costs[static_cast<std::size_t>(pass)]; }
  [[nodiscard]] const PassCost& cost(PassKind pass) const {
    return costs[static_cast<std::size_t>(pass)];
  }
};

/// The device addresses for one pass over one micro-batch. What the signature does not ask for is
/// null, as are the saved tensors when evaluating and the gradients that nobody needs.
struct Pass {
  core::Ops* ops = nullptr;
  Mode mode = Mode::train;
  std::int64_t rows = 0;
  std::vector<const void*> inputs;
  void* output = nullptr;
  std::vector<void*> saved;
  core::Terms output_gradient;
  std::vector<void*> input_gradients;
  std::vector<const float*> parameters;
  const void* weight = nullptr;  ///< The first parameter in the activation type.
  std::vector<float*> gradients;
  std::vector<float*> statistics;
  const core::RandomKey* key = nullptr;
  // For a layer that takes statistics.
  core::Runs runs;
  core::Half half = core::Half::both;
  core::PieceSums* table = nullptr;
  // A user's layer has these in place of `ops`.
  const DeviceInfo* device = nullptr;
  core::Stream* stream = nullptr;
  Precision precision = Precision::fp32;
  void* workspace = nullptr;
};

/// Immutable, so that every replica and micro-batch can share it.
class Layer : public core::Interface {
 public:
  [[nodiscard]] const Signature& signature() const { return signature_; }

  /// Called for each pass and number of rows before it first runs. The Pass has no addresses yet.
  virtual void prepare(PassKind /*kind*/, const Pass& /*pass*/) const {}
  virtual void forward(const Pass& pass) const = 0;
  virtual void input_gradient(const Pass& /*pass*/) const {}
  virtual void weight_gradient(const Pass& /*pass*/) const {}

  void run(PassKind kind, const Pass& pass) const;

 protected:
  Signature& declare() { return signature_; }

 private:
  Signature signature_;
};

using LayerPointer = std::shared_ptr<const Layer>;

/// Throws InvalidArgument unless the window fits the image that it slides over.
core::Window make_window(const core::ImageShape& input, Size2d kernel, Size2d stride,
                         Size2d padding, Size2d dilation = 1);

/// Throws InvalidArgument unless `shape` is {height, width, channels}.
core::ImageShape image_row(const Shape& shape);

/// The product of all sizes but the last.
std::int64_t positions_of(const Shape& shape);

inline core::ImageShape with_rows(core::ImageShape shape, std::int64_t rows) {
  shape.rows = rows;
  return shape;
}

inline Shape row_shape(const core::ImageShape& shape) {
  return {shape.height, shape.width, shape.channels};
}

}  // namespace millrace::nn
