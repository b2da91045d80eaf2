#include "kernels/cuda/pixels.cuh"

namespace millrace::cuda::kernels {
namespace {

constexpr int kTransposeTile = kWarpThreads;

/// A block moves one 32 x 32 tile at a time through shared memory, a warp to a line, so that both
/// sides are contiguous. `tiles` counts them as [row][outer][inner]. Reads x once and writes y
/// once.
template <typename Scalar>
__global__ void __launch_bounds__(kBlockThreads)
    transpose_kernel(Image tiles, std::int64_t outer, std::int64_t inner, const void* x, void* y) {
  // The extra column spreads a column's entries over the banks.
  __shared__ Scalar tile[kTransposeTile][kTransposeTile + 1];
  const auto lane = static_cast<int>(threadIdx.x % kWarpThreads);
  const auto warp = static_cast<int>(threadIdx.x / kWarpThreads);
  for_each_element(tiles, blockIdx.x, gridDim.x, [&](const Pixel& at, std::int64_t /*offset*/) {
    const std::int64_t i = std::int64_t{at.y} * kTransposeTile;
    const std::int64_t j = std::int64_t{at.x} * kTransposeTile;
#pragma unroll
    for (int k = 0; k < kTransposeTile; k += kBlockWarps) {
      const int line = warp + k;
      if (i + line < outer && j + lane < inner) {
        tile[line][lane] = Scalar::load(x, (at.row * outer + i + line) * inner + j + lane);
      }
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kTransposeTile; k += kBlockWarps) {
      const int line = warp + k;
      if (j + line < inner && i + lane < outer) {
        tile[lane][line].store(y, (at.row * inner + j + line) * outer + i + lane);
      }
    }
    __syncthreads();
  });
}

}  // namespace

cudaError_t run(const Queue& queue, const core::Transpose& args) {
  const core::ImageShape tiles{args.rows, divide_up(args.outer, kTransposeTile),
                               divide_up(args.inner, kTransposeTile), 1};
  return with_wide_pack(queue, [&]<typename P>(P) {
    return launch(transpose_kernel<ScalarOf<P>>,
                  blocks_for(queue, tiles.elements() * kBlockThreads), kBlockThreads, queue.stream,
                  Image::of(tiles), args.outer, args.inner, args.x, args.y);
  });
}

}  // namespace millrace::cuda::kernels
