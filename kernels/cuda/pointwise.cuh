#pragma once

#include "core/pointwise.hpp"
#include "kernels/cuda/pack.cuh"

namespace millrace::cuda::kernels {

/// Replaces each of `values` by the function's value at it or, with kSlope, by its slope. All
/// threads take the same branch.
template <bool kSlope, int N>
__device__ __forceinline__ void map_values(Activation function, float (&values)[N]) {
  core::with_activation(function,
                        [&]<Activation kFunction>(std::integral_constant<Activation, kFunction>) {
#pragma unroll
                          for (int i = 0; i < N; ++i) {
                            const core::Tangent tangent = core::tangent<kFunction>(values[i]);
                            values[i] = kSlope ? tangent.slope : tangent.value;
                          }
                        });
}

}  // namespace millrace::cuda::kernels
