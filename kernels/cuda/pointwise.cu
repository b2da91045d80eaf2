// The pointwise functions and their gradients, with the mapping of elementwise.cuh.

#include "kernels/cuda/pointwise.cuh"

#include "kernels/cuda/elementwise.cuh"

namespace millrace::cuda::kernels {
namespace {

/// Reads x and any terms of dy once, and writes the result once.
template <bool kBackward>
struct MapElements {
  core::Pointwise args;

  template <typename P>
  __device__ Both<P, TermPacks<P>> load(std::int64_t offset) const {
    return {P::load(args.x, offset),
            kBackward ? TermPacks<P>::load(args.dy, offset) : TermPacks<P>{}};
  }

  template <typename P>
  __device__ __forceinline__ void finish(std::int64_t offset,
                                         const Both<P, TermPacks<P>>& loaded) const {
    float values[P::kWidth];
#pragma unroll
    for (int i = 0; i < P::kWidth; ++i) {
      values[i] = loaded.first[i];
    }
    map_values<kBackward>(args.function, values);
    const P dy = kBackward ? loaded.second.total(args.dy) : P{};
    P::generate([&](int i) {
      return kBackward ? dy[i] * values[i] : values[i];
    }).store(args.result, offset);
  }
};

}  // namespace

cudaError_t run(const Queue& queue, const core::Pointwise& args) {
  return with_wide_pack(queue, [&]<typename P>(P) {
    return args.dy.first != nullptr
               ? launch_elementwise<P>(queue, args.count, MapElements<true>{args})
               : launch_elementwise<P>(queue, args.count, MapElements<false>{args});
  });
}

}  // namespace millrace::cuda::kernels
