// Max pooling, with the mapping of pixels.cuh.

#include "kernels/cuda/pooling.cuh"

namespace millrace::cuda::kernels {
namespace {

/// A thread makes one pack of y. It reads that pack's window, whose overlap with its neighbours'
/// comes from the caches, and writes y and a byte for each winner.
template <typename P>
__global__ void __launch_bounds__(kBlockThreads)
    max_pool_forward_kernel(Image output, Image input, core::Window window, const void* x, void* y,
                            std::uint8_t* winners) {
  for_each_pack<P>(output, [&](const Pixel& at, std::int64_t offset) {
    WindowMaximum<P> largest;
    for_each_in_window<P>(input, window, x, at,
                          [&](int entry, const P& pack) { largest.offer(entry, pack); });
    largest.store(y, winners, offset);
  });
}

/// A thread gathers one pack of dx from the windows that hold it, so nothing is scattered or
/// cleared first. It reads dy's terms and the winners of those windows, and writes dx once.
template <typename P>
__global__ void __launch_bounds__(kBlockThreads)
    max_pool_backward_kernel(Image input, Image output, core::Window window, core::Terms dy,
                             const std::uint8_t* winners, void* dx) {
  for_each_pack<P>(input, [&](const Pixel& at, std::int64_t offset) {
    float sums[P::kWidth] = {};
    for_each_covering(
        output, window, at, [&](std::int64_t from) { return Prize<P>::load(dy, winners, from); },
        [&](int entry, const Prize<P>& prize) { prize.pay(dy, entry, sums); });
    P::generate([&](int i) { return sums[i]; }).store(dx, offset);
  });
}

}  // namespace

cudaError_t run(const Queue& queue, const core::MaxPoolForward& args) {
  if (!Image::holds(args.shape.input)) {
    return cudaErrorInvalidValue;
  }
  return with_pack(queue, args.shape.input.channels, [&]<typename P>(P) {
    return launch_over_pixels<P>(queue, max_pool_forward_kernel<P>, args.shape.output(),
                                 Image::of(args.shape.input), args.shape.window, args.x, args.y,
                                 args.winners);
  });
}

cudaError_t run(const Queue& queue, const core::MaxPoolBackward& args) {
  return with_pack(queue, args.shape.input.channels, [&]<typename P>(P) {
    return launch_over_pixels<P>(queue, max_pool_backward_kernel<P>, args.shape.input,
                                 Image::of(args.shape.output()), args.shape.window, args.dy,
                                 args.winners, args.dx);
  });
}

}  // namespace millrace::cuda::kernels
