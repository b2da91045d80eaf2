// Resizing, padding and cropping, with the mapping of pixels.cuh over the result.

#include "kernels/cuda/pixels.cuh"

namespace millrace::cuda::kernels {
namespace {

/// A thread gathers one pack of the result, in either direction, so nothing is scattered.
template <typename P>
__global__ void __launch_bounds__(kBlockThreads)
    resample_kernel(Image result, Image source, core::Resample args) {
  for_each_pack<P>(result, [&](const Pixel& at, std::int64_t offset) {
    float sums[P::kWidth] = {};
    args.for_each_source(at.y, at.x, [&](int line, int column, float weight) {
      const P pack = P::load(args.source, source.offset({at.row, line, column, at.channel}));
#pragma unroll
      for (int i = 0; i < P::kWidth; ++i) {
        sums[i] = fmaf(weight, pack[i], sums[i]);
      }
    });
    P::generate([&](int i) { return sums[i]; }).store(args.result, offset);
  });
}

}  // namespace

cudaError_t run(const Queue& queue, const core::Resample& args) {
  return with_pack(queue, args.channels, [&]<typename P>(P) {
    return launch_over_pixels<P>(queue, resample_kernel<P>, args.image(!args.backward),
                                 Image::of(args.image(args.backward)), args);
  });
}

}  // namespace millrace::cuda::kernels
