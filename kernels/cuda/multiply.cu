// Products with a factor, with the mapping of pixels.cuh, and the gradient of a factor that the
// positions share, with that of columns.cuh.

#include "kernels/cuda/columns.cuh"
#include "kernels/cuda/pixels.cuh"

namespace millrace::cuda::kernels {
namespace {

/// Reads x once and writes y once. A factor that is shared comes from the caches.
template <typename P>
__global__ void __launch_bounds__(kBlockThreads) multiply_kernel(Image image, core::Multiply args) {
  for_each_pack<P>(image, [&](const Pixel& at, std::int64_t offset) {
    const P x = P::load(args.x, offset);
    if (args.by_channel != nullptr) {
      const Floats<P> factors = Floats<P>::load(args.by_channel, at.channel);
      P::generate([&](int i) { return x[i] * factors[i]; }).store(args.y, offset);
      return;
    }
    const bool shared = args.by_sample != nullptr;
    const P factors = P::load(shared ? args.by_sample : args.by_element,
                              shared ? at.row * image.channels + at.channel : offset);
    P::generate([&](int i) { return x[i] * factors[i]; }).store(args.y, offset);
  });
}

/// The block's sums of dy * x over its share of some positions. It reads each once.
template <typename P>
__device__ __forceinline__ void sum_products(const ColumnThread<P>& thread, core::Extent own,
                                             const core::ProductSums& args,
                                             Sum<float> (&sums)[P::kWidth]) {
  struct Loaded {
    P dy;
    P x;
    float mean;
    float inverse;
  };
  const std::int64_t group = thread.channel / args.shape.group_channels();
  batched<4>(
      own.begin, own.end, thread.step(),
      [&](std::int64_t at) {
        Loaded loaded{P::load(args.dy, thread.offset(at)), P::load(args.x, thread.offset(at)), 0,
                      1};
        if (args.mean != nullptr) {
          const std::int64_t entry = at / args.shape.positions * args.shape.groups + group;
          loaded.mean = load_global(args.mean + entry);
          loaded.inverse = load_global(args.inverse_deviation + entry);
        }
        return loaded;
      },
      [&](std::int64_t /*at*/, const Loaded& loaded) {
#pragma unroll
        for (int i = 0; i < P::kWidth; ++i) {
          sums[i].value =
              fmaf(loaded.dy[i], (loaded.x[i] - loaded.mean) * loaded.inverse, sums[i].value);
        }
      });
}

/// blockIdx.y strides over the samples.
template <typename P>
__global__ void __launch_bounds__(kBlockThreads)
    sample_sums_kernel(Columns columns, core::ProductSums args) {
  const ColumnThread<P> thread(columns);
  for (std::int64_t sample = blockIdx.y; sample < args.shape.samples; sample += gridDim.y) {
    Sum<float> sums[P::kWidth] = {};
    sum_products(thread,
                 thread.within({sample * columns.positions, (sample + 1) * columns.positions}, 0),
                 args, sums);
    const float total = thread.merge(sums).value;
    if (thread.owns_channel()) {
      ScalarOf<P>::generate([&](int /*i*/) {
        return total;
      }).store(args.by_sample, sample * columns.channels + columns.first + thread.owned_channel());
    }
  }
}

/// A first launch writes the partial sums, and a second `adds` them to the gradient.
template <typename P>
__global__ void __launch_bounds__(kBlockThreads, kColumnBlocks)
    channel_sums_kernel(Columns columns, core::ProductSums args, Sum<float>* partials, bool adds) {
  const ColumnThread<P> thread(columns);
  if (!adds) {
    thread.for_each_slab([&](unsigned slab, core::Extent own) {
      Sum<float> sums[P::kWidth] = {};
      sum_products(thread, own, args, sums);
      thread.store_partials(sums, slab, partials);
    });
    return;
  }
  const Sum<float> total = thread.merge_partials(0, partials);
  if (thread.owns_channel()) {
    float* entry = args.by_channel + columns.first + thread.owned_channel();
    store_global(entry, load_global(entry) + total.value);
  }
}

}  // namespace

cudaError_t run(const Queue& queue, const core::Multiply& args) {
  const core::GroupShape& shape = args.shape;
  return with_pack(queue, shape.channels, [&]<typename P>(P) {
    return launch_over_pixels<P>(queue, multiply_kernel<P>,
                                 {shape.samples, 1, shape.positions, shape.channels}, args);
  });
}

cudaError_t run(const Queue& queue, const core::ProductSums& args) {
  const core::GroupShape& shape = args.shape;
  return with_pack(queue, shape.group_channels(), [&]<typename P>(P) {
    if (args.by_sample != nullptr) {
      return for_each_span<P>(queue, {shape.positions, shape.channels}, [&](Columns columns) {
        columns.slabs = 1;  // A block takes all the positions of a sample.
        const std::int64_t most =
            divide_up(std::int64_t{4} * queue.multiprocessors, columns.grid.x);
        return launch(sample_sums_kernel<P>,
                      dim3(columns.grid.x, share_out(shape.samples, most, most)), kBlockThreads,
                      queue.stream, columns, args);
      });
    }
    return for_each_span<P>(
        queue, {shape.samples * shape.positions, shape.channels}, [&](const Columns& columns) {
          const auto go = [&](dim3 grid, bool adds) {
            return launch(channel_sums_kernel<P>, grid, kBlockThreads, queue.stream, columns, args,
                          partials_in<Sum<float>>(queue), adds);
          };
          const cudaError_t status = go(columns.grid, false);
          return status != cudaSuccess ? status : go(columns.grid.x, true);
        });
  });
}

}  // namespace millrace::cuda::kernels
