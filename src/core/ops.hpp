#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/primitives.hpp"

namespace millrace::core {

struct ConvEngine {
  std::string name;
  bool winograd = false;  ///< Its transforms cost a few digits.
};

/// The primitives of one stream, in one precision. Each call enqueues work and returns; none
/// allocates device memory or waits, so all but `prepare_conv` can be captured in a graph.
///
/// A result depends only on the arguments' values and shapes, the kind of device and its thread
/// count: not on addresses, on earlier calls, or on which optional outputs were asked for. A NaN in
/// an input reaches the output, through ReLU and max pooling too. Weights have the activation type
/// and their gradients are fp32.
class Ops {
 public:
  Ops() = default;
  Ops(const Ops&) = delete;
  Ops& operator=(const Ops&) = delete;
  virtual ~Ops() = default;

  /// Chooses how to run a convolution pass. Called before that pass is first used; it may wait and
  /// allocate. Throws InvalidArgument if the device cannot run it within the workspace.
  virtual void prepare_conv(const ConvShape& shape, ConvPass pass) = 0;
  /// For the self-test, on a device that has several engines for a convolution. Runs a prepared
  /// pass with the next of them from now on, and returns it. Once all have had a turn it goes back
  /// to the chosen one, and returns nothing.
  virtual std::optional<ConvEngine> next_conv_engine(const ConvShape& /*shape*/,
                                                     ConvPass /*pass*/) {
    return std::nullopt;
  }
  virtual void conv_forward(const ConvShape& shape, const void* x, const void* w, void* y) = 0;
  virtual void conv_input_gradient(const ConvShape& shape, const void* dy, const void* w,
                                   void* dx) = 0;
  /// Adds to dw.
  virtual void conv_weight_gradient(const ConvShape& shape, const void* x, const void* dy,
                                    float* dw) = 0;

  virtual void linear_forward(const LinearShape& shape, const void* x, const void* w, void* y) = 0;
  virtual void linear_input_gradient(const LinearShape& shape, const void* dy, const void* w,
                                     void* dx) = 0;
  /// Adds to dw.
  virtual void linear_weight_gradient(const LinearShape& shape, const void* x, const void* dy,
                                      float* dw) = 0;

  /// y[position][channel] += bias[channel].
  virtual void add_bias(std::int64_t positions, std::int64_t channels, const float* bias,
                        void* y) = 0;
  /// Adds the column sums of dy to dbias.
  virtual void bias_gradient(std::int64_t positions, std::int64_t channels, const void* dy,
                             float* dbias) = 0;

  virtual void batch_norm_forward(const BatchNormForward& args) = 0;
  virtual void batch_norm_backward(const BatchNormBackward& args) = 0;

  /// y = the sum of the terms, through a ReLU if asked. With one term and no ReLU it is a copy.
  virtual void add(std::int64_t count, Terms x, bool relu, void* y) = 0;
  /// dx = dy where y > 0, else 0.
  virtual void relu_backward(std::int64_t count, Terms dy, const void* y, void* dx) = 0;

  /// `winners` (optional, shaped like y) gets kernel_row * window.width + kernel_column of the
  /// first largest entry.
  virtual void max_pool_forward(const PoolShape& shape, const void* x, void* y,
                                std::uint8_t* winners) = 0;
  virtual void max_pool_backward(const PoolShape& shape, Terms dy, const std::uint8_t* winners,
                                 void* dx) = 0;
  /// Divides by the whole window, padding included. A window as large as the image is global
  /// average pooling.
  virtual void average_pool_forward(const PoolShape& shape, const void* x, void* y) = 0;
  virtual void average_pool_backward(const PoolShape& shape, Terms dy, void* dx) = 0;
  virtual void upsample_forward(const UpsampleShape& shape, const void* x, void* y) = 0;
  virtual void upsample_backward(const UpsampleShape& shape, const void* dy, void* dx) = 0;

  /// y[row][j][i] = x[row][i][j] for x[rows][outer][inner].
  virtual void transpose(std::int64_t rows, std::int64_t outer, std::int64_t inner, const void* x,
                         void* y) = 0;
  virtual void copy_columns(const ColumnCopy& args) = 0;
  virtual void convert_input(const InputConversion& args) = 0;

  virtual void dropout_forward(const DropoutForward& args) = 0;
  virtual void dropout_backward(std::int64_t count, float probability, const void* dy,
                                const std::uint8_t* mask, void* dx) = 0;

  virtual void cross_entropy(const LossPass& args) = 0;
  virtual void mse(const LossPass& args) = 0;

  /// sums[i] = the sum of squares of slice i. `sums` needs only 8-byte alignment.
  virtual void slice_squares(std::int64_t slice_count, const ParameterSlice* slices,
                             const float* gradients, double* sums) = 0;
  /// *total = the sum of the values, in an order that depends on `count` alone.
  virtual void sum(std::int64_t count, const double* values, double* total) = 0;
  /// One launch.
  virtual void update(const Update& args) = 0;
};

}  // namespace millrace::core
