// A bias and its gradient, with the mapping of columns.cuh.

#include "kernels/cuda/columns.cuh"

namespace millrace::cuda::kernels {
namespace {

/// Reads and writes y once.
template <typename P>
__global__ void __launch_bounds__(kBlockThreads, kColumnBlocks)
    add_bias_kernel(Columns columns, const float* bias, void* y) {
  const ColumnThread<P> thread(columns);
  float biases[P::kWidth];
  thread.share(biases, [&](int c) { return load_global(bias + columns.first + c); });
  const auto offset = [&](std::int64_t at) { return at * columns.channels + thread.channel; };
  thread.template walk<8>(
      [&](std::int64_t at) { return P::load(y, offset(at)); },
      [&](std::int64_t at, const P& pack) {
        P::generate([&](int i) { return pack[i] + biases[i]; }).store(y, offset(at));
      });
}

/// Reads dy once.
template <typename P>
__global__ void __launch_bounds__(kBlockThreads, kColumnBlocks)
    bias_gradient_kernel(Columns columns, const void* dy, Sum<float>* partials) {
  const ColumnThread<P> thread(columns);
  Sum<float> sums[P::kWidth] = {};
  thread.template walk<8>(
      [&](std::int64_t at) { return P::load(dy, at * columns.channels + thread.channel); },
      [&](std::int64_t /*at*/, const P& pack) {
#pragma unroll
        for (int i = 0; i < P::kWidth; ++i) {
          sums[i].value += pack[i];
        }
      });
  thread.store_partials(sums, partials);
}

struct AddToBiasGradient {
  float* dbias;

  __device__ void operator()(const Columns& columns, unsigned /*piece*/, int c,
                             const Sum<float>& total) const {
    float* entry = dbias + columns.first + c;
    store_global(entry, load_global(entry) + total.value);
  }
};

}  // namespace

cudaError_t run(const Queue& queue, const core::AddBias& args) {
  return with_pack(queue, args.channels, [&]<typename P>(P) {
    return for_each_span<P>(queue, {args.positions, args.channels}, [&](const Columns& columns) {
      return launch(add_bias_kernel<P>, columns.grid(), kBlockThreads, queue.stream, columns,
                    args.bias, args.y);
    });
  });
}

cudaError_t run(const Queue& queue, const core::BiasGradient& args) {
  return with_pack(queue, args.channels, [&]<typename P>(P) {
    return for_each_span<P>(queue, {args.positions, args.channels}, [&](const Columns& columns) {
      const cudaError_t status =
          launch(bias_gradient_kernel<P>, columns.grid(), kBlockThreads, queue.stream, columns,
                 args.dy, partials_in<Sum<float>>(queue));
      return status != cudaSuccess
                 ? status
                 : finish_columns<Sum<float>>(queue, columns, AddToBiasGradient{args.dbias});
    });
  });
}

}  // namespace millrace::cuda::kernels
