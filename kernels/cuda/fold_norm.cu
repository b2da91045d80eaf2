// Folds a norm's running statistics into the convolution before it.

#include "kernels/cuda/grid.cuh"

namespace millrace::cuda::kernels {
namespace {

/// A warp takes one filter at a time. It reads the master weights once, and writes the folded ones.
template <typename P>
__global__ void __launch_bounds__(kBlockThreads)
    fold_norm_kernel(core::NormalisedConvolution args, std::int64_t filter_elements) {
  using Floats = Pack<float, P::kWidth>;
  const core::Norm& norm = args.norm;
  const std::int64_t lane = threadIdx.x % kWarpThreads;
  for (std::int64_t filter = grid_thread() / kWarpThreads; filter < args.shape.out_channels;
       filter += grid_threads() / kWarpThreads) {
    const float gain = load_global(norm.scale + filter) /
                       sqrtf(load_global(norm.running_variance + filter) + norm.epsilon);
    if (lane == 0) {
      ScalarOf<P>::generate([&](int /*only*/) {
        return fmaf(-load_global(norm.running_mean + filter), gain,
                    load_global(norm.shift + filter));
      }).store(args.folded_bias, filter);
    }
    batched<8, std::int64_t>(
        filter * filter_elements + lane * P::kWidth, (filter + 1) * filter_elements,
        kWarpThreads * P::kWidth,
        [&](std::int64_t offset) { return Floats::load(args.master_weights, offset); },
        [&](std::int64_t offset, const Floats& weights) {
          P::generate([&](int i) { return weights[i] * gain; }).store(args.folded_weights, offset);
        });
  }
}

}  // namespace

cudaError_t fold_norm(const Queue& queue, const core::NormalisedConvolution& args) {
  const std::int64_t filter_elements = args.shape.weight_elements() / args.shape.out_channels;
  return with_pack(queue, filter_elements, [&]<typename P>(P) {
    // No access is wider than 16 bytes, so the floats set the width.
    using Narrowed = Pack<typename P::Element, P::kWidth == 1 ? 1 : 4>;
    return launch(fold_norm_kernel<Narrowed>,
                  blocks_for(queue, args.shape.out_channels * kWarpThreads), kBlockThreads,
                  queue.stream, args, filter_elements);
  });
}

}  // namespace millrace::cuda::kernels
