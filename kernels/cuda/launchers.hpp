#pragma once

// The launchers of the CUDA kernels. Each `run` enqueues one primitive on the current device, and
// returns the status of the first launch that failed.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <cuda_runtime_api.h>

#include "core/norm_primitives.hpp"
#include "core/optimizer_primitives.hpp"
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
  std::int64_t cache_bytes = 0;  ///< What kernels can count on, of the L2 cache.
};

/// The targets that the kernels were compiled for, as CMake spells them: "75-virtual 90-real".
const char* compiled_architectures();

cudaError_t run(const Queue& queue, const core::AddBias& args);
cudaError_t run(const Queue& queue, const core::BiasGradient& args);
cudaError_t run(const Queue& queue, const core::BatchNormForward& args);
cudaError_t run(const Queue& queue, const core::BatchNormBackward& args);
cudaError_t run(const Queue& queue, const core::Add& args);
cudaError_t run(const Queue& queue, const core::ReluBackward& args);
cudaError_t run(const Queue& queue, const core::Pointwise& args);
cudaError_t run(const Queue& queue, const core::Multiply& args);
cudaError_t run(const Queue& queue, const core::ProductSums& args);
cudaError_t run(const Queue& queue, const core::GroupNorm& args);
cudaError_t run(const Queue& queue, const core::Resample& args);
cudaError_t run(const Queue& queue, const core::MaxPoolForward& args);
cudaError_t run(const Queue& queue, const core::MaxPoolBackward& args);
cudaError_t run(const Queue& queue, const core::AveragePoolForward& args);
cudaError_t run(const Queue& queue, const core::AveragePoolBackward& args);
cudaError_t run(const Queue& queue, const core::UpsampleForward& args);
cudaError_t run(const Queue& queue, const core::UpsampleBackward& args);
cudaError_t run(const Queue& queue, const core::Transpose& args);
cudaError_t run(const Queue& queue, const core::InputConversion& args);
cudaError_t run(const Queue& queue, const core::ColumnCopy& args);
cudaError_t run(const Queue& queue, const core::DropoutForward& args);
cudaError_t run(const Queue& queue, const core::DropoutBackward& args);
cudaError_t run(const Queue& queue, const core::CrossEntropy& args);
cudaError_t run(const Queue& queue, const core::MeanSquaredError& args);
cudaError_t run(const Queue& queue, const core::SliceSquares& args);
cudaError_t run(const Queue& queue, const core::Sum& args);
cudaError_t run(const Queue& queue, const core::Update& args);

/// Writes the primitive's folded weights and bias.
cudaError_t fold_norm(const Queue& queue, const core::NormalisedConvolution& args);

/// The variants that can win on this GPU, the likeliest first.
std::vector<core::NormVariant> norm_variants(const Queue& queue, const core::NormProblem& problem);

core::NormProblem problem_of(const core::BatchNormForward& args);
core::NormProblem problem_of(const core::BatchNormBackward& args);

/// total += part, which has the activation type.
struct Addition {
  std::int64_t count = 0;
  const void* part = nullptr;
  float* total = nullptr;
};

/// In one launch. There are at most core::kMostWaitingGradients, and no two have the same total.
cudaError_t accumulate(const Queue& queue, std::span<const Addition> additions);
/// Where the part is folded and the total is not.
cudaError_t accumulate(const Queue& queue, const Addition& addition, const core::Folding& folding);

// The rest serve the trials at start-up, and are no primitives.

/// A tensor of fewer than 2^31 elements, of which element (a, b, c, d) is
/// scale * factors[0][a] * factors[1][b] * factors[2][c] * factors[3][d].
struct Separable {
  const float* factors[4] = {};  ///< In device memory.
  unsigned sizes[4] = {};
  float scale = 1;
  float shift = 0;    ///< Added to that,
  bool relu = false;  ///< before a ReLU.

  [[nodiscard]] std::int64_t elements() const {
    return std::int64_t{sizes[0]} * sizes[1] * sizes[2] * sizes[3];
  }
};

cudaError_t fill_separable(const Queue& queue, const Separable& tensor, void* y);
/// Uniform in [-1, 1).
cudaError_t fill_noise(const Queue& queue, std::int64_t count, void* y);
/// Sets *found to 1 if the two differ in any bit of their `words` times 4 bytes.
cudaError_t find_difference(const Queue& queue, std::int64_t words, const void* first,
                            const void* second, std::int32_t* found);
/// Sets *found to 1 if an element of y is NaN, or further than `tolerance` from the expected one.
cudaError_t find_mismatch(const Queue& queue, const Separable& expected, const void* y,
                          float tolerance, std::int32_t* found);

}  // namespace millrace::cuda::kernels
