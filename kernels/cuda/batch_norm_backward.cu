// The gradient of batch norm + residual + ReLU, with the mapping of columns.cuh. With g the sum of
// dy's terms behind the ReLU's mask, and d = x - mean:
//
//   dresidual = g      dshift += sum(g)      dscale += sum(g d) * inverse_deviation
//   dx = (g - mean(g) - d * mean(g d) * inverse_deviation^2) * scale * inverse_deviation
//
// One pass takes the sums, a small kernel finishes them, and a second pass writes dx.

#include "kernels/cuda/batch_norm.cuh"

namespace millrace::cuda::kernels {
namespace {

struct alignas(8) GradientSums {
  float plain;     ///< Of g.
  float weighted;  ///< Of g d.

  static __device__ GradientSums of(std::int64_t /*count*/, const core::PieceSums& sums) {
    return {sums.first, sums.second};
  }

  __device__ __forceinline__ void merge(const GradientSums& other) {
    plain += other.plain;
    weighted += other.weighted;
  }

  __device__ __forceinline__ GradientSums shuffled(int mask) const {
    return {__shfl_xor_sync(kWholeWarp, plain, mask), __shfl_xor_sync(kWholeWarp, weighted, mask)};
  }
};

/// dx = (g - constant - d * slope) * gain.
struct alignas(8) Correction {
  float constant;
  float slope;
};

/// What a pass reads at one position. Without kMany there is no y and no second term, so twice as
/// many positions fit in the registers.
template <typename P, bool kMany>
struct BackwardOperands {
  static constexpr int kBatch = kMany ? 2 : 4;

  TermPacks<P> dy;
  P x;
  P y;

  static __device__ __forceinline__ BackwardOperands load(const core::BatchNormBackward& args,
                                                          std::int64_t offset) {
    return {TermPacks<P>::load({args.dy.first, kMany ? args.dy.second : nullptr}, offset),
            P::load(args.x, offset), P::load_optional(kMany ? args.y : nullptr, offset)};
  }

  __device__ __forceinline__ void gradient(const core::BatchNormBackward& args,
                                           const Normaliser (&normalisers)[P::kWidth],
                                           float (&g)[P::kWidth]) const {
    const P total = kMany ? dy.total(args.dy) : dy.first;
#pragma unroll
    for (int i = 0; i < P::kWidth; ++i) {
      const float output = kMany && args.y != nullptr ? y[i] : normalisers[i](x[i]);
      g[i] = !args.relu || output > 0.0F ? total[i] : 0.0F;
    }
  }
};

__device__ Normaliser backward_normaliser(const core::BatchNormBackward& args,
                                          const Columns& columns, int c) {
  const std::int64_t entry = columns.entry(blockIdx.z, c);
  return {load_global(args.mean + entry),
          load_global(args.scale + columns.first + c) * load_global(args.inverse_deviation + entry),
          load_global(args.shift + columns.first + c)};
}

/// Reads dy's terms, x and y once, and writes dresidual once.
template <typename P, bool kMany>
__global__ void __launch_bounds__(kBlockThreads, kColumnBlocks)
    batch_norm_sums_kernel(Columns columns, core::BatchNormBackward args, GradientSums* partials) {
  using Operands = BackwardOperands<P, kMany>;
  const ColumnThread<P> thread(columns);
  Normaliser normalisers[P::kWidth];
  thread.share(normalisers, [&](int c) { return backward_normaliser(args, columns, c); });
  const auto offset = [&](std::int64_t at) { return at * columns.channels + thread.channel; };
  GradientSums sums[P::kWidth] = {};
  thread.template walk<Operands::kBatch>(
      [&](std::int64_t at) { return Operands::load(args, offset(at)); },
      [&](std::int64_t at, const Operands& operands) {
        float g[P::kWidth];
        operands.gradient(args, normalisers, g);
#pragma unroll
        for (int i = 0; i < P::kWidth; ++i) {
          sums[i].plain += g[i];
          sums[i].weighted = fmaf(g[i], operands.x[i] - normalisers[i].mean, sums[i].weighted);
        }
        if (args.dresidual != nullptr) {
          P::generate([&](int i) { return g[i]; }).store(args.dresidual, offset(at));
        }
      });
  thread.store_partials(sums, partials);
}

struct FinishGradientSums {
  core::BatchNormBackward args;
  Correction* corrections;  ///< [piece][channel of the span].

  __device__ void operator()(const Columns& columns, unsigned piece, int c,
                             const GradientSums& total) const {
    const std::int64_t channel = columns.first + c;
    const std::int64_t entry = columns.entry(piece, c);
    const float dscale = total.weighted * load_global(args.inverse_deviation + entry);
    store_global(args.dscale + channel, load_global(args.dscale + channel) + dscale);
    store_global(args.dshift + channel, load_global(args.dshift + channel) + total.plain);
    if (args.half == core::Half::first) {
      publish(args.shape, args.table, entry, {total.plain, total.weighted});
    } else {
      settle(columns, runs_of(args.shape, columns).begin + piece, c, total);
    }
  }

  /// Takes the sums of a whole run.
  __device__ void settle(const Columns& columns, std::int64_t run, int c,
                         const GradientSums& total) const {
    const auto piece = static_cast<unsigned>(run - runs_of(args.shape, columns).begin);
    const auto count = static_cast<float>(args.shape.runs.run(run).size() * args.shape.positions);
    const float inverse = load_global(args.inverse_deviation + columns.entry(piece, c));
    store_global(corrections + piece * columns.count + c,
                 args.frozen
                     ? Correction{}
                     : Correction{total.plain / count, total.weighted * inverse * inverse / count});
  }
};

/// Reads dy's terms, x and y once, and writes dx once.
template <typename P, bool kMany>
__global__ void __launch_bounds__(kBlockThreads, kColumnBlocks)
    batch_norm_input_gradient_kernel(Columns columns, core::BatchNormBackward args,
                                     const Correction* all_corrections) {
  using Operands = BackwardOperands<P, kMany>;
  const ColumnThread<P> thread(columns);
  Normaliser normalisers[P::kWidth];
  thread.share(normalisers, [&](int c) { return backward_normaliser(args, columns, c); });
  Correction corrections[P::kWidth];
  thread.share(corrections, [&](int c) {
    return load_global(all_corrections + blockIdx.z * columns.count + c);
  });
  thread.template walk<Operands::kBatch>(
      [&](std::int64_t at) { return Operands::load(args, reversed_offset(columns, thread, at)); },
      [&](std::int64_t at, const Operands& operands) {
        float g[P::kWidth];
        operands.gradient(args, normalisers, g);
        const P dx = P::generate([&](int i) {
          const float distance = operands.x[i] - normalisers[i].mean;
          return fmaf(-distance, corrections[i].slope, g[i] - corrections[i].constant) *
                 normalisers[i].gain;
        });
        dx.store(args.dx, reversed_offset(columns, thread, at));
      });
}

bool has_many_operands(const core::BatchNormBackward& args) {
  return args.dy.second != nullptr || args.y != nullptr;
}

template <typename P>
cudaError_t differentiate_span(const Queue& queue, const Columns& columns,
                               core::BatchNormBackward args) {
  static_assert(kMaxSpanChannels * sizeof(Correction) <= kScratchBytes / 2);
  auto* corrections = reinterpret_cast<Correction*>(queue.scratch + kScratchBytes / 2);
  const FinishGradientSums finish{args, corrections};
  cudaError_t status =
      args.half == core::Half::second
          ? merge_pieces<GradientSums>(queue, columns, runs_of(args.shape, columns), finish)
          : launch(has_many_operands(args) ? batch_norm_sums_kernel<P, true>
                                           : batch_norm_sums_kernel<P, false>,
                   columns.grid(), kBlockThreads, queue.stream, columns, args,
                   partials_in<GradientSums>(queue));
  if (status == cudaSuccess && args.half != core::Half::second) {
    status = finish_columns<GradientSums>(queue, columns, finish);
  }
  if (status != cudaSuccess || args.dx == nullptr || args.half == core::Half::first) {
    return status;
  }
  if (args.dresidual != nullptr) {
    // That is g itself, so one read replaces those of the terms and the mask.
    args.dy = {args.dresidual, nullptr};
    args.y = nullptr;
    args.relu = false;
  }
  return launch(has_many_operands(args) ? batch_norm_input_gradient_kernel<P, true>
                                        : batch_norm_input_gradient_kernel<P, false>,
                columns.grid(), kBlockThreads, queue.stream, columns, args,
                static_cast<const Correction*>(corrections));
}

}  // namespace

cudaError_t run(const Queue& queue, const core::BatchNormBackward& args) {
  return with_pack(queue, args.shape.channels, [&]<typename P>(P) {
    return for_each_span<P>(queue, args.shape, [&](const Columns& columns) {
      return differentiate_span<P>(queue, columns, args);
    });
  });
}

}  // namespace millrace::cuda::kernels
