#pragma once

// The CPU kernels, in fp32. Each computes what its namesake in core/ops.hpp describes, and returns
// when it is done.

#include <cstdint>
#include <span>

#include "core/primitives.hpp"
#include "kernels/cpu/team.hpp"

namespace millrace::cpu {

constexpr std::int64_t kMinimumScratchFloats = 1 << 20;

/// What a kernel may use while it runs.
struct Context {
  Team* team = nullptr;
  /// At least kMinimumScratchFloats. It changes a convolution's rounding only when it is too small
  /// for every thread's preferred tile.
  std::span<float> scratch;
};

// A linear layer is a 1x1 convolution. Channel counts and patch sizes must fit an int.
void conv_forward(const Context& context, const core::ConvShape& shape, const float* x,
                  const float* w, float* y);
void conv_input_gradient(const Context& context, const core::ConvShape& shape, const float* dy,
                         const float* w, float* dx);
void conv_weight_gradient(const Context& context, const core::ConvShape& shape, const float* x,
                          const float* dy, float* dw);

void add_bias(const Context& context, std::int64_t positions, std::int64_t channels,
              const float* bias, float* y);
void bias_gradient(const Context& context, std::int64_t positions, std::int64_t channels,
                   const float* dy, float* dbias);
void add(const Context& context, std::int64_t count, core::Terms x, bool relu, float* y);
void relu_backward(const Context& context, std::int64_t count, core::Terms dy, const float* y,
                   float* dx);
/// Replaces entries [begin, end) of every buffer by their sum, taken in the buffers' order.
void sum_in_place(std::span<float* const> buffers, std::int64_t begin, std::int64_t end);
/// The same sum of two or more buffers, written to `result` alone, which may be one of them.
void sum_into(std::span<float* const> buffers, float* result, std::int64_t begin, std::int64_t end);

void batch_norm_forward(const Context& context, const core::BatchNormForward& args);
void batch_norm_backward(const Context& context, const core::BatchNormBackward& args);

void max_pool_forward(const Context& context, const core::PoolShape& shape, const float* x,
                      float* y, std::uint8_t* winners);
void max_pool_backward(const Context& context, const core::PoolShape& shape, core::Terms dy,
                       const std::uint8_t* winners, float* dx);
void average_pool_forward(const Context& context, const core::PoolShape& shape, const float* x,
                          float* y);
void average_pool_backward(const Context& context, const core::PoolShape& shape, core::Terms dy,
                           float* dx);
void upsample_forward(const Context& context, const core::UpsampleShape& shape, const float* x,
                      float* y);
void upsample_backward(const Context& context, const core::UpsampleShape& shape, const float* dy,
                       float* dx);

void transpose(const Context& context, std::int64_t rows, std::int64_t outer, std::int64_t inner,
               const float* x, float* y);
void copy_columns(const Context& context, const core::ColumnCopy& args);
void convert_input(const Context& context, const core::InputConversion& args);

void dropout_forward(const Context& context, const core::DropoutForward& args);
void dropout_backward(const Context& context, std::int64_t count, float probability,
                      const float* dy, const std::uint8_t* mask, float* dx);

void cross_entropy(const Context& context, const core::LossPass& args);
void mse(const Context& context, const core::LossPass& args);

void slice_squares(const Context& context, std::int64_t slice_count,
                   const core::ParameterSlice* slices, const float* gradients, double* sums);
void sum(const Context& context, std::int64_t count, const double* values, double* total);
void update(const Context& context, const core::Update& args);

}  // namespace millrace::cpu
