// The sums behind gradient clipping. They are in double precision, so no square overflows.

#include "kernels/cuda/grid.cuh"

namespace millrace::cuda::kernels {
namespace {

/// A block takes one slice at a time, and a thread every 256th pack of it. Reads each gradient
/// once.
__global__ void __launch_bounds__(kBlockThreads)
    slice_squares_kernel(std::int64_t slice_count, const core::ParameterSlice* slices,
                         const float* gradients, double* sums) {
  using P = Pack<float, 4>;
  for (std::int64_t index = blockIdx.x; index < slice_count; index += gridDim.x) {
    const core::ParameterSlice slice = broadcast([&] { return load_global(slices + index); });
    Sum<double> total{};
    batched<8, int>(
        static_cast<int>(threadIdx.x) * P::kWidth, slice.count, kBlockThreads * P::kWidth,
        [&](int element) { return P::load(gradients, slice.offset + element); },
        [&](int /*element*/, const P& pack) {
#pragma unroll
          for (int i = 0; i < P::kWidth; ++i) {
            const double value = pack[i];
            total.value += value * value;
          }
        });
    total = merge_block(total);
    if (threadIdx.x == 0) {
      store_global(sums + index, total.value);
    }
  }
}

/// One block, in which a thread takes every 256th value. Reads each once.
__global__ void __launch_bounds__(kBlockThreads)
    sum_kernel(std::int64_t count, const double* values, double* result) {
  Sum<double> total{};
  batched<8, std::int64_t>(
      threadIdx.x, count, kBlockThreads,
      [&](std::int64_t index) { return load_global(values + index); },
      [&](std::int64_t /*index*/, double value) { total.value += value; });
  total = merge_block(total);
  if (threadIdx.x == 0) {
    store_global(result, total.value);
  }
}

}  // namespace

cudaError_t run(const Queue& queue, const core::SliceSquares& args) {
  return launch(slice_squares_kernel, blocks_for(queue, args.slice_count * kBlockThreads),
                kBlockThreads, queue.stream, args.slice_count, args.slices, args.gradients,
                args.sums);
}

cudaError_t run(const Queue& queue, const core::Sum& args) {
  return launch(sum_kernel, 1, kBlockThreads, queue.stream, args.count, args.values, args.total);
}

}  // namespace millrace::cuda::kernels
