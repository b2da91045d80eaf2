// A bias and its gradient, with the mapping of columns.cuh.

#include "kernels/cuda/columns.cuh"

namespace millrace::cuda::kernels {
namespace {

/// Reads and writes y once.
template <typename P>
__global__ void __launch_bounds__(kBlockThreads, kColumnBlocks)
    add_bias_kernel(Columns columns, const float* bias, void* y) {
  const ColumnThread<P> thread(columns);
  float biases[P::kWidth] = {};
#pragma unroll
  for (int i = 0; i < P::kWidth; ++i) {
    if (thread.channel < columns.first + columns.count) {
      biases[i] = load_global(bias + thread.channel + i);
    }
  }
  thread.template walk_back<8>(
      columns.piece(0), [&](std::int64_t at) { return P::load(y, thread.offset(at)); },
      [&](std::int64_t at, const P& pack) {
        P::generate([&](int i) { return pack[i] + biases[i]; }).store(y, thread.offset(at));
      });
}

/// Reads dy once, if it is given, for the partial sums. Adds those to dbias, if that is given.
template <typename P>
__global__ void __launch_bounds__(kBlockThreads, kColumnBlocks)
    bias_gradient_kernel(Columns columns, const void* dy, Sum<float>* partials, float* dbias) {
  const ColumnThread<P> thread(columns);
  if (dy != nullptr) {
    thread.for_each_slab([&](unsigned slab, core::Extent own) {
      Sum<float> sums[P::kWidth] = {};
      batched<8>(
          own.begin, own.end, thread.step(),
          [&](std::int64_t at) { return P::load(dy, thread.offset(at)); },
          [&](std::int64_t /*at*/, const P& pack) {
#pragma unroll
            for (int i = 0; i < P::kWidth; ++i) {
              sums[i].value += pack[i];
            }
          });
      thread.store_partials(sums, slab, partials);
    });
  }
  if (dbias != nullptr) {
    const Sum<float> total = thread.merge_partials(0, partials);
    if (thread.owns_channel()) {
      float* entry = dbias + columns.first + thread.owned_channel();
      store_global(entry, load_global(entry) + total.value);
    }
  }
}

}  // namespace

cudaError_t run(const Queue& queue, const core::AddBias& args) {
  return with_pack(queue, args.channels, [&]<typename P>(P) {
    return for_each_span<P>(queue, {args.positions, args.channels}, [&](const Columns& columns) {
      return launch(add_bias_kernel<P>, columns.grid, kBlockThreads, queue.stream, columns,
                    args.bias, args.y);
    });
  });
}

cudaError_t run(const Queue& queue, const core::BiasGradient& args) {
  return with_pack(queue, args.channels, [&]<typename P>(P) {
    return for_each_span<P>(queue, {args.positions, args.channels}, [&](const Columns& columns) {
      const auto go = [&](dim3 grid, const void* dy, float* dbias) {
        return launch(bias_gradient_kernel<P>, grid, kBlockThreads, queue.stream, columns, dy,
                      partials_in<Sum<float>>(queue), dbias);
      };
      if (columns.grid.y == 1) {
        return go(columns.grid, args.dy, args.dbias);
      }
      const cudaError_t status = go(columns.grid, args.dy, nullptr);
      return status != cudaSuccess ? status : go(columns.grid.x, nullptr, args.dbias);
    });
  });
}

}  // namespace millrace::cuda::kernels
