// Adds the weight gradients that cuDNN wrote to their fp32 sums. Each kernel reads a part once, and
// reads and writes its total once.

#include "core/device.hpp"
#include "kernels/cuda/elementwise.cuh"
#include "kernels/cuda/pixels.cuh"

namespace millrace::cuda::kernels {
namespace {

struct Additions {
  Addition entries[core::kMostWaitingGradients];
};

template <typename T>
struct Accumulate {
  const void* part;
  float* total;

  template <typename P>
  __device__ Both<Pack<T, P::kWidth>, P> load(std::int64_t offset) const {
    return {Pack<T, P::kWidth>::load(part, offset), P::load(total, offset)};
  }

  template <typename P>
  __device__ void finish(std::int64_t offset, const Both<Pack<T, P::kWidth>, P>& loaded) const {
    P::generate([&](int i) { return loaded.second[i] + loaded.first[i]; }).store(total, offset);
  }
};

/// blockIdx.y picks the addition, which has the mapping of elementwise.cuh.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads) accumulate_kernel(Additions additions) {
  Addition own;
  // An index that varies would move the arguments to local memory.
#pragma unroll
  for (unsigned index = 0; index < core::kMostWaitingGradients; ++index) {
    if (index == blockIdx.y) {
      own = additions.entries[index];
    }
  }
  run_elementwise<Pack<float, 4>>(own.count, Accumulate<T>{own.part, own.total});
}

/// A thread takes one element of the part at a time, with the mapping of pixels.cuh.
template <typename Scalar>
__global__ void __launch_bounds__(kBlockThreads)
    unfold_kernel(Image folded, core::Folding folding, Addition addition) {
  for_each_pack<Scalar>(folded, [&](const Pixel& at, std::int64_t offset) {
    if (const std::int64_t source = folding.source(at.y, at.x, at.channel); source >= 0) {
      float* total = addition.total + at.row * folding.row_elements() + source;
      store_global(total, load_global(total) + Scalar::load(addition.part, offset)[0]);
    }
  });
}

}  // namespace

cudaError_t accumulate(const Queue& queue, std::span<const Addition> additions) {
  Additions list;
  std::ranges::copy(additions, list.entries);
  const std::int64_t longest = std::ranges::max(additions, {}, &Addition::count).count;
  const dim3 grid(blocks_for(queue, longest / 4), static_cast<unsigned>(additions.size()));
  return with_wide_pack(queue, [&]<typename P>(P) {
    return launch(accumulate_kernel<typename P::Element>, grid, kBlockThreads, queue.stream, list);
  });
}

cudaError_t accumulate(const Queue& queue, const Addition& addition, const core::Folding& folding) {
  const core::ImageShape shape = folding.folded(addition.count / folding.folded(1).elements());
  return with_wide_pack(queue, [&]<typename P>(P) {
    return launch_over_pixels<ScalarOf<P>>(queue, unfold_kernel<ScalarOf<P>>, shape, folding,
                                           addition);
  });
}

}  // namespace millrace::cuda::kernels
