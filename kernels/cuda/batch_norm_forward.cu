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

  static __device__ Moments of(std::int64_t count, const core::PieceSums& sums) {
    return {static_cast<float>(count), sums.first, sums.second};
  }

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

template <typename Scalar>
__device__ float first_value(const Columns& columns, const void* x, unsigned piece, int c) {
  return Scalar::load(x, columns.piece(piece).begin * columns.channels + columns.first + c)[0];
}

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
  thread.share(channel_first,
               [&](int c) { return first_value<ScalarOf<P>>(columns, x, blockIdx.z, c); });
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
  float fading;

  __device__ void operator()(const Columns& columns, unsigned piece, int c, Moments total) const {
    total.mean += first_value<Scalar>(columns, args.x, piece, c);
    if (args.half == core::Half::first) {
      publish(args.shape, args.table, columns.entry(piece, c), {total.mean, total.squares});
    } else {
      settle(columns, runs_of(args.shape, columns).begin + piece, c, total);
    }
  }

  /// Takes the moments of a whole run.
  __device__ void settle(const Columns& columns, std::int64_t run, int c,
                         const Moments& total) const {
    const auto count = static_cast<float>(args.shape.runs.run(run).size() * args.shape.positions);
    if (const core::Extent own = runs_of(args.shape, columns); run >= own.begin && run < own.end) {
      const std::int64_t entry = columns.entry(static_cast<unsigned>(run - own.begin), c);
      store_global(args.mean + entry, total.mean);
      store_global(args.inverse_deviation + entry,
                   1.0F / sqrtf(total.squares / count + args.epsilon));
    }
    if (args.mode == Mode::train) {
      blend(args.running_mean + columns.first + c, run, total.mean);
      blend(args.running_variance + columns.first + c, run,
            total.squares / fmaxf(count - 1.0F, 1.0F));
    }
  }

  __device__ void blend(float* running, std::int64_t run, float value) const {
    const core::Runs& runs = args.shape.runs;
    const float before = run == 0 && runs.starts_from_zero ? 0.0F : load_global(running);
    const float after = fmaf(args.momentum, value, (1.0F - args.momentum) * before);
    store_global(running, run + 1 == runs.count() ? fading * after : after);
  }
};

__device__ Normaliser forward_normaliser(const core::BatchNormForward& args, const Columns& columns,
                                         int c) {
  const std::int64_t channel = columns.first + c;
  const std::int64_t entry = columns.entry(blockIdx.z, c);
  const bool running = args.mode == Mode::evaluate;
  const float mean = load_global(running ? args.running_mean + channel : args.mean + entry);
  const float inverse_deviation =
      running ? 1.0F / sqrtf(load_global(args.running_variance + channel) + args.epsilon)
              : load_global(args.inverse_deviation + entry);
  if (running && args.mean != nullptr && blockIdx.y == 0) {
    store_global(args.mean + entry, mean);
    store_global(args.inverse_deviation + entry, inverse_deviation);
  }
  return {mean, load_global(args.scale + channel) * inverse_deviation,
          load_global(args.shift + channel)};
}

/// Reads x and the residual once, and writes y once.
template <typename P, bool kResidual>
__global__ void __launch_bounds__(kBlockThreads, kColumnBlocks)
    batch_norm_apply_kernel(Columns columns, core::BatchNormForward args) {
  const ColumnThread<P> thread(columns);
  Normaliser normalisers[P::kWidth];
  thread.share(normalisers, [&](int c) { return forward_normaliser(args, columns, c); });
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
cudaError_t take_statistics(const Queue& queue, const Columns& columns,
                            const core::BatchNormForward& args) {
  const FinishStatistics<ScalarOf<P>> finish{args, args.fading()};
  if (args.half == core::Half::second) {
    // The first and the last launch also blend in the runs of the other ranks.
    const core::Extent own = runs_of(args.shape, columns);
    const bool last = columns.first_piece + columns.pieces == args.shape.pieces();
    return merge_pieces<Moments>(
        queue, columns,
        {columns.first_piece == 0 ? 0 : own.begin, last ? args.shape.runs.count() : own.end},
        finish);
  }
  const cudaError_t status = launch(batch_norm_statistics_kernel<P>, columns.grid(), kBlockThreads,
                                    queue.stream, columns, args.x, partials_in<Moments>(queue));
  return status != cudaSuccess ? status : finish_columns<Moments>(queue, columns, finish);
}

template <typename P>
cudaError_t normalise_span(const Queue& queue, const Columns& columns,
                           const core::BatchNormForward& args) {
  const cudaError_t status =
      args.mode == Mode::evaluate ? cudaSuccess : take_statistics<P>(queue, columns, args);
  if (status != cudaSuccess || args.half == core::Half::first) {
    return status;
  }
  return launch(args.residual != nullptr ? batch_norm_apply_kernel<P, true>
                                         : batch_norm_apply_kernel<P, false>,
                columns.grid(), kBlockThreads, queue.stream, columns, args);
}

}  // namespace

cudaError_t run(const Queue& queue, const core::BatchNormForward& args) {
  return with_pack(queue, args.shape.channels, [&]<typename P>(P) {
    return for_each_span<P>(queue, args.shape, [&](const Columns& columns) {
      return normalise_span<P>(queue, columns, args);
    });
  });
}

}  // namespace millrace::cuda::kernels
