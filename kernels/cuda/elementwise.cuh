#pragma once

#include "kernels/cuda/grid.cuh"

namespace millrace::cuda::kernels {

/// Thread t takes packs t, t + threads... of a flat tensor, four in flight, and element t of the
/// tail that fills no pack. An Operation has load<P>(offset) and finish<P>(offset, loaded).
template <typename P, typename Operation>
__device__ __forceinline__ void run_elementwise(std::int64_t count, const Operation& operation) {
  const std::int64_t whole = count / P::kWidth * P::kWidth;
  batched<4, std::int64_t>(
      grid_thread() * P::kWidth, whole, grid_threads() * P::kWidth,
      [&](std::int64_t offset) { return operation.template load<P>(offset); },
      [&](std::int64_t offset, const auto& loaded) {
        operation.template finish<P>(offset, loaded);
      });
  const std::int64_t tail = whole + grid_thread();
  if (tail < count) {
    operation.template finish<ScalarOf<P>>(tail, operation.template load<ScalarOf<P>>(tail));
  }
}

template <typename P, typename Operation>
__global__ void __launch_bounds__(kBlockThreads)
    elementwise_kernel(std::int64_t count, Operation operation) {
  run_elementwise<P>(count, operation);
}

template <typename P, typename Operation>
cudaError_t launch_elementwise(const Queue& queue, std::int64_t count, const Operation& operation) {
  return launch(elementwise_kernel<P, Operation>, blocks_for(queue, count / P::kWidth),
                kBlockThreads, queue.stream, count, operation);
}

template <typename First, typename Second>
struct Both {
  First first;
  Second second;
};

}  // namespace millrace::cuda::kernels
