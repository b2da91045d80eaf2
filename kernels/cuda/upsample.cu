// Nearest upsampling, with the mapping of pixels.cuh over the small image.

#include "kernels/cuda/pixels.cuh"

namespace millrace::cuda::kernels {
namespace {

struct Factors {
  int height;
  int width;

  /// The offset, in the large image, of the first copy of a pixel on one of its lines.
  [[nodiscard]] __device__ std::int64_t offset(const Image& small, const Pixel& at,
                                               int line) const {
    const std::int64_t large_line = (at.row * small.height + at.y) * height + line;
    return (large_line * small.width + at.x) * width * small.channels + at.channel;
  }
};

/// Reads x once and writes y once.
template <typename P>
__global__ void __launch_bounds__(kBlockThreads)
    upsample_forward_kernel(Image small, Factors factors, const void* x, void* y) {
  for_each_pack<P>(small, [&](const Pixel& at, std::int64_t offset) {
    const P pack = P::load(x, offset);
    for (int line = 0; line < factors.height; ++line) {
      const std::int64_t start = factors.offset(small, at, line);
      // Unrolled, the loop's remainder gets 4-byte stores from nvcc 13.0.
#pragma unroll 1
      for (int copy = 0; copy < factors.width; ++copy) {
        pack.store(y, start + std::int64_t{copy} * small.channels);
      }
    }
  });
}

/// Reads dy once and writes dx once.
template <typename P>
__global__ void __launch_bounds__(kBlockThreads)
    upsample_backward_kernel(Image small, Factors factors, const void* dy, void* dx) {
  for_each_pack<P>(small, [&](const Pixel& at, std::int64_t offset) {
    float sums[P::kWidth] = {};
    for (int line = 0; line < factors.height; ++line) {
      const std::int64_t start = factors.offset(small, at, line);
      batched<2>(
          0, factors.width, 1,
          [&](int copy) { return P::load(dy, start + std::int64_t{copy} * small.channels); },
          [&](int /*copy*/, const P& pack) {
#pragma unroll
            for (int i = 0; i < P::kWidth; ++i) {
              sums[i] += pack[i];
            }
          });
    }
    P::generate([&](int i) { return sums[i]; }).store(dx, offset);
  });
}

}  // namespace

cudaError_t run(const Queue& queue, const core::UpsampleForward& args) {
  return with_pack(queue, args.shape.input.channels, [&]<typename P>(P) {
    return launch_over_pixels<P>(queue, upsample_forward_kernel<P>, args.shape.input,
                                 Factors{args.shape.factor_height, args.shape.factor_width}, args.x,
                                 args.y);
  });
}

cudaError_t run(const Queue& queue, const core::UpsampleBackward& args) {
  return with_pack(queue, args.shape.input.channels, [&]<typename P>(P) {
    return launch_over_pixels<P>(queue, upsample_backward_kernel<P>, args.shape.input,
                                 Factors{args.shape.factor_height, args.shape.factor_width},
                                 args.dy, args.dx);
  });
}

}  // namespace millrace::cuda::kernels
