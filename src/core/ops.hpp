#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>

#include "core/norm_primitives.hpp"
#include "core/optimizer_primitives.hpp"
#include "core/primitives.hpp"

namespace millrace::core {

/// A base for objects that are used through a pointer and never copied.
class Interface {
 public:
  Interface() = default;
  Interface(const Interface&) = delete;
  Interface& operator=(const Interface&) = delete;
  virtual ~Interface() = default;
};

/// Every backend has a `run` for each of these.
using Primitive =
    std::variant<Convolution, Linear, AddBias, BiasGradient, BatchNormForward, BatchNormBackward,
                 NormalisedConvolution, Add, ReluBackward, Pointwise, Multiply, ProductSums,
                 GroupNorm, Resample, MaxPoolForward, MaxPoolBackward, AveragePoolForward,
                 AveragePoolBackward, UpsampleForward, UpsampleBackward, Transpose, InputConversion,
                 ColumnCopy, DropoutForward, DropoutBackward, CrossEntropy, MeanSquaredError,
                 SliceSquares, Sum, Update>;

struct ConvEngine {
  std::string name;
  bool winograd = false;  ///< Its transforms cost a few digits.
};

/// Runs primitives on one stream, in one precision.
///
/// A result depends only on the arguments' values and shapes, the kind of device and its thread
/// count: not on addresses, on earlier calls, or on which optional outputs were asked for. A NaN in
/// an input reaches the output, through ReLU and max pooling too.
class Ops : public Interface {
 public:
  /// Enqueues the work and returns. It neither allocates device memory nor waits, so it can be
  /// captured in a graph.
  virtual void run(const Primitive& primitive) = 0;

  /// Calls `enqueue`, which calls `run`. Meanwhile a convolution's weight gradient may run beside
  /// the primitives that follow, so its operands must stay until the next one starts. What it adds
  /// to dw may arrive as late as the end of this call, and no two may have the same dw.
  virtual void overlap(const std::function<void()>& enqueue) { enqueue(); }

  /// Says that no weights change from here to the next such call. Meanwhile the device may keep
  /// them in `memory`, in the form that its products need. It is enqueued like a primitive.
  virtual void keep_weights(std::span<std::byte> /*memory*/) {}

  /// Lets the device choose a NormVariant. It may wait and allocate.
  virtual void prepare_norm(const NormProblem& /*problem*/) {}
  /// Chooses how to run a convolution pass. Called before that pass is first used; it may wait and
  /// allocate. Throws InvalidArgument if the device cannot run it within the workspace.
  virtual void prepare_conv(const ConvShape& shape, PassKind pass) = 0;
  /// The same for a NormalisedConvolution.
  virtual void prepare_normalised_conv(const ConvShape& shape, const Epilogue& /*epilogue*/) {
    prepare_conv(shape, PassKind::forward);
  }
  /// For the self-test, on a device that has several engines for a convolution. Runs a prepared
  /// pass with the next of them from now on, and returns it. Once all have had a turn it goes back
  /// to the chosen one, and returns nothing.
  virtual std::optional<ConvEngine> next_conv_engine(const ConvShape& /*shape*/,
                                                     PassKind /*pass*/) {
    return std::nullopt;
  }
};

}  // namespace millrace::core
