#include "core/random.hpp"
#include "kernels/cuda/elementwise.cuh"

namespace millrace::cuda::kernels {
namespace {

/// Multiplies rather than selects, so that a NaN in a dropped element still shows.
template <typename P>
__device__ __forceinline__ P apply_mask(const P& values, const BytesOf<P>& mask, float scale) {
  return P::generate([&](int i) { return values[i] * (mask[i] != 0 ? scale : 0.0F); });
}

/// blockIdx.y strides over the rows, and the threads of blockIdx.x over a row's packs. Reads x
/// once, and writes y and a byte for each element.
template <typename P>
__global__ void __launch_bounds__(kBlockThreads)
    dropout_forward_kernel(core::DropoutForward args, float scale) {
  const core::RandomKey key = broadcast([&] { return load_global(args.key); });
  for (std::int64_t row = blockIdx.y; row < args.rows; row += gridDim.y) {
    const std::uint64_t row_key = core::dropout_key(key.seed, args.layer, key.first_row + row);
    const std::int64_t start = row * args.row_elements;
    batched<2, std::int64_t>(
        grid_thread() * P::kWidth, args.row_elements, grid_threads() * P::kWidth,
        [&](std::int64_t element) { return P::load(args.x, start + element); },
        [&](std::int64_t element, const P& pack) {
          const auto mask = BytesOf<P>::generate(
              [&](int i) { return core::keeps(row_key, element + i, args.probability) ? 1 : 0; });
          apply_mask(pack, mask, scale).store(args.y, start + element);
          mask.store(args.mask, start + element);
        });
  }
}

/// Has the mapping of elementwise.cuh. Reads dy and the mask once, and writes dx once.
struct DropoutGradient {
  float scale;
  const void* dy;
  const std::uint8_t* mask;
  void* dx;

  template <typename P>
  __device__ Both<P, BytesOf<P>> load(std::int64_t offset) const {
    return {P::load(dy, offset), BytesOf<P>::load(mask, offset)};
  }

  template <typename P>
  __device__ void finish(std::int64_t offset, const Both<P, BytesOf<P>>& loaded) const {
    apply_mask(loaded.first, loaded.second, scale).store(dx, offset);
  }
};

}  // namespace

cudaError_t run(const Queue& queue, const core::DropoutForward& args) {
  return with_pack(queue, args.row_elements, [&]<typename P>(P) {
    const unsigned across = blocks_for(queue, args.row_elements / P::kWidth);
    const std::int64_t most = divide_up(std::int64_t{4} * queue.multiprocessors, across);
    return launch(dropout_forward_kernel<P>, dim3(across, share_out(args.rows, most, most)),
                  kBlockThreads, queue.stream, args, 1.0F / (1.0F - args.probability));
  });
}

cudaError_t run(const Queue& queue, const core::DropoutBackward& args) {
  return with_wide_pack(queue, [&]<typename P>(P) {
    return launch_elementwise<P>(
        queue, args.count,
        DropoutGradient{1.0F / (1.0F - args.probability), args.dy, args.mask, args.dx});
  });
}

}  // namespace millrace::cuda::kernels
