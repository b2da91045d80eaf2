// Batch norm + residual + ReLU, with the mapping of columns.cuh: a pass for the statistics, a small
// kernel that finishes them, and a pass that applies them. Evaluation needs only the last.

#include "kernels/cuda/batch_norm.cuh"
#include "kernels/cuda/elementwise.cuh"

namespace millrace::cuda::kernels {
namespace {

/// Statistics of some values of a channel, merged by Chan's formula.
struct Moments {
  float count;
  float mean;     ///< Less the channel's first value, so that a large mean costs no digits.
  float squares;  ///< The sum of squared distances from the mean.

  __device__ __forceinline__ void merge(const Moments& other) {
    if (other.count > 0.0F) {
      const float share = other.count / (count + other.count);
      const float distance = other.mean - mean;
      squares += other.squares + distance * (distance * (count * share));
      mean += distance * share;
      count += other.count;
    }
  }

  __device__ __forceinline__ Moments shuffled(int mask) const {
    return {__shfl_xor_sync(kWholeWarp, count, mask), __shfl_xor_sync(kWholeWarp, mean, mask),
            __shfl_xor_sync(kWholeWarp, squares, mask)};
  }
};

/// Reads x once. A thread sums the distances of its values from its own first one, so an outlier
/// that comes first harms only that thread's share.
template <typename P>
__global__ void __launch_bounds__(kBlockThreads, kColumnBlocks)
    batch_norm_statistics_kernel(Columns columns, const void* x, Moments* partials) {
  ColumnThread<P> thread(columns);
  const auto load = [&](std::int64_t at) {
    return P::load(x, at * columns.channels + thread.channel);
  };
  const bool busy = thread.first_position < thread.end_position;
  const P own_first = busy ? load(thread.first_position) : P{};
  thread.first_position += thread.step;

  unsigned count = 1;
  float sums[P::kWidth] = {};
  float squares[P::kWidth] = {};
  thread.template walk<8>(load, [&](std::int64_t /*at*/, const P& pack) {
    ++count;
#pragma unroll
    for (int i = 0; i < P::kWidth; ++i) {
      const float distance = pack[i] - own_first[i];
      sums[i] += distance;
      squares[i] = fmaf(distance, distance, squares[i]);
    }
  });

  float channel_first[P::kWidth];
  thread.share(channel_first, [&](int c) { return ScalarOf<P>::load(x, columns.first + c)[0]; });
  Moments moments[P::kWidth] = {};
  if (busy) {
#pragma unroll
    for (int i = 0; i < P::kWidth; ++i) {
      const float mean = sums[i] / static_cast<float>(count);
      moments[i] = {static_cast<float>(count), own_first[i] - channel_first[i] + mean,
                    rectify(fmaf(-mean, sums[i], squares[i]))};
    }
  }
  thread.store_partials(moments, partials);
}

template <typename Scalar>
struct FinishStatistics {
  core::BatchNormForward args;

  __device__ void operator()(const Columns& columns, int c, const Moments& total) const {
    const std::int64_t channel = columns.first + c;
    const auto count = static_cast<float>(columns.positions);
    const float mean = Scalar::load(args.x, channel)[0] + total.mean;
    store_global(args.mean + channel, mean);
    store_global(args.inverse_deviation + channel,
                 1.0F / sqrtf(total.squares / count + args.epsilon));
    if (args.mode == Mode::train) {
      blend(args.running_mean + channel, mean);
      blend(args.running_variance + channel, total.squares / fmaxf(count - 1.0F, 1.0F));
    }
  }

  __device__ void blend(float* running, float value) const {
    store_global(running,
                 fmaf(args.momentum, value, (1.0F - args.momentum) * load_global(running)));
  }
};

__device__ Normaliser forward_normaliser(const core::BatchNormForward& args, std::int64_t channel) {
  const bool running = args.mode == Mode::evaluate;
  const float inverse_deviation =
      running ? 1.0F / sqrtf(load_global(args.running_variance + channel) + args.epsilon)
              : load_global(args.inverse_deviation + channel);
  return {load_global((running ? args.running_mean : args.mean) + channel),
          load_global(args.scale + channel) * inverse_deviation, load_global(args.shift + channel)};
}

/// Reads x and the residual once, and writes y once.
template <typename P, bool kResidual>
__global__ void __launch_bounds__(kBlockThreads, kColumnBlocks)
    batch_norm_apply_kernel(Columns columns, core::BatchNormForward args) {
  const ColumnThread<P> thread(columns);
  Normaliser normalisers[P::kWidth];
  thread.share(normalisers, [&](int c) { return forward_normaliser(args, columns.first + c); });
  thread.template walk<(kResidual ? 4 : 8)>(
      [&](std::int64_t at) {
        const std::int64_t offset = reversed_offset(columns, thread, at);
        return Both<P, P>{P::load(args.x, offset),
                          kResidual ? P::load(args.residual, offset) : P{}};
      },
      [&](std::int64_t at, const Both<P, P>& loaded) {
        const P y = P::generate([&](int i) {
          const float normal = normalisers[i](loaded.first[i]);
          const float value = kResidual ? normal + loaded.second[i] : normal;
          return args.relu ? rectify(value) : value;
        });
        y.store(args.y, reversed_offset(columns, thread, at));
      });
}

template <typename P>
cudaError_t normalise_span(const Queue& queue, const Columns& columns,
                           const core::BatchNormForward& args) {
  if (args.mode != Mode::evaluate) {
    cudaError_t status = launch(batch_norm_statistics_kernel<P>, columns.grid(), kBlockThreads,
                                queue.stream, columns, args.x, partials_in<Moments>(queue));
    if (status == cudaSuccess) {
      status = finish_columns<Moments>(queue, columns, FinishStatistics<ScalarOf<P>>{args});
    }
    if (status != cudaSuccess) {
      return status;
    }
  }
  return launch(args.residual != nullptr ? batch_norm_apply_kernel<P, true>
                                         : batch_norm_apply_kernel<P, false>,
                columns.grid(), kBlockThreads, queue.stream, columns, args);
}

}  // namespace

cudaError_t run(const Queue& queue, const core::BatchNormForward& args) {
  return with_pack(queue, args.channels, [&]<typename P>(P) {
    return for_each_span<P>(queue, args.positions, args.channels, [&](const Columns& columns) {
      return normalise_span<P>(queue, columns, args);
    });
  });
}

}  // namespace millrace::cuda::kernels
