#pragma once

// The launchers of the CUDA kernels. Each enqueues the primitive of the same name in core/ops.hpp
// on the current device, and returns the status of the first launch that failed.

#include <cstddef>
#include <cstdint>

#include <cuda_runtime_api.h>

#include "core/primitives.hpp"

namespace millrace::cuda::kernels {

/// The most scratch memory that a launcher uses, whatever the shapes.
constexpr std::int64_t kScratchBytes = 4 << 20;

/// Where kernels run, and on which type of activations.
struct Queue {
  cudaStream_t stream = nullptr;
  DType dtype = DType::float32;  ///< Or bfloat16.
  int multiprocessors = 1;
  std::byte* scratch = nullptr;  ///< kScratchBytes of device memory.
};

/// The targets that the kernels were compiled for, as CMake spells them: "75-virtual 90-real".
const char* compiled_architectures();

cudaError_t add(const Queue& queue, std::int64_t count, core::Terms x, bool relu, void* y);
cudaError_t relu_backward(const Queue& queue, std::int64_t count, core::Terms dy, const void* y,
                          void* dx);
/// total += part, which has the activation type.
cudaError_t accumulate(const Queue& queue, std::int64_t count, const void* part, float* total);

cudaError_t add_bias(const Queue& queue, std::int64_t positions, std::int64_t channels,
                     const float* bias, void* y);
cudaError_t bias_gradient(const Queue& queue, std::int64_t positions, std::int64_t channels,
                          const void* dy, float* dbias);

cudaError_t batch_norm_forward(const Queue& queue, const core::BatchNormForward& args);
cudaError_t batch_norm_backward(const Queue& queue, const core::BatchNormBackward& args);

cudaError_t max_pool_forward(const Queue& queue, const core::PoolShape& shape, const void* x,
                             void* y, std::uint8_t* winners);
cudaError_t max_pool_backward(const Queue& queue, const core::PoolShape& shape, core::Terms dy,
                              const std::uint8_t* winners, void* dx);
cudaError_t average_pool_forward(const Queue& queue, const core::PoolShape& shape, const void* x,
                                 void* y);
cudaError_t average_pool_backward(const Queue& queue, const core::PoolShape& shape, core::Terms dy,
                                  void* dx);
cudaError_t upsample_forward(const Queue& queue, const core::UpsampleShape& shape, const void* x,
                             void* y);
cudaError_t upsample_backward(const Queue& queue, const core::UpsampleShape& shape, const void* dy,
                              void* dx);

cudaError_t transpose(const Queue& queue, std::int64_t rows, std::int64_t outer, std::int64_t inner,
                      const void* x, void* y);
cudaError_t copy_columns(const Queue& queue, const core::ColumnCopy& args);
cudaError_t convert_input(const Queue& queue, const core::InputConversion& args);

cudaError_t dropout_forward(const Queue& queue, const core::DropoutForward& args);
cudaError_t dropout_backward(const Queue& queue, std::int64_t count, float probability,
                             const void* dy, const std::uint8_t* mask, void* dx);

cudaError_t cross_entropy(const Queue& queue, const core::LossPass& args);
cudaError_t mse(const Queue& queue, const core::LossPass& args);

cudaError_t slice_squares(const Queue& queue, std::int64_t slice_count,
                          const core::ParameterSlice* slices, const float* gradients, double* sums);
cudaError_t sum(const Queue& queue, std::int64_t count, const double* values, double* total);
cudaError_t update(const Queue& queue, const core::Update& args);

// The rest serve the trial of cuDNN's engines, and are no primitives.

/// A tensor of fewer than 2^31 elements, of which element (a, b, c, d) is
/// scale * factors[0][a] * factors[1][b] * factors[2][c] * factors[3][d].
struct Separable {
  const float* factors[4] = {};  ///< In device memory.
  unsigned sizes[4] = {};
  float scale = 1;

  [[nodiscard]] std::int64_t elements() const {
    return std::int64_t{sizes[0]} * sizes[1] * sizes[2] * sizes[3];
  }
};

cudaError_t fill_separable(const Queue& queue, const Separable& tensor, void* y);
/// Uniform in [-1, 1).
cudaError_t fill_noise(const Queue& queue, std::int64_t count, void* y);
/// Sets *found to 1 if an element of y is NaN, or further than `tolerance` from the expected one.
cudaError_t find_mismatch(const Queue& queue, const Separable& expected, const void* y,
                          float tolerance, std::int32_t* found);

}  // namespace millrace::cuda::kernels
