// Group norm and layer norm, in both directions. A team of threads takes one group of one sample: a
// warp if the group is small, else a block. It reads the group from memory once, and again from the
// caches for the later passes. No sum depends on another sample, or on how many there are.

#include "kernels/cuda/grid.cuh"

namespace millrace::cuda::kernels {
namespace {

/// The most packs in a group that a warp takes.
constexpr std::int64_t kWarpGroupPacks = 512;

template <typename P>
struct GroupTeam {
  const core::GroupNorm& args;
  int threads;
  std::int64_t start;  ///< Of the group's sample.
  int first_channel;

  /// What a thread reads at one place.
  struct Loaded {
    P x;
    P dy;
    int channel;
    std::int64_t offset;
  };

  /// Calls use(Loaded) for each of the thread's packs.
  template <bool kBackward, typename Use>
  __device__ __forceinline__ void visit(Use use) const {
    const auto run = static_cast<unsigned>(args.shape.group_channels() / P::kWidth);
    batched<2, unsigned>(
        threadIdx.x % threads, static_cast<unsigned>(args.shape.positions) * run, threads,
        [&](unsigned pack) {
          const int channel = first_channel + static_cast<int>(pack % run) * P::kWidth;
          const std::int64_t offset = start + pack / run * args.shape.channels + channel;
          return Loaded{P::load(args.x, offset), kBackward ? P::load(args.dy, offset) : P{},
                        channel, offset};
        },
        [&](unsigned /*pack*/, const Loaded& loaded) { use(loaded); });
  }

  /// Gives every thread the mean over the group, from the threads' sums.
  [[nodiscard]] __device__ __forceinline__ float mean_of(float sum) const {
    Sum<float> total{sum};
    if (threads == kWarpThreads) {
      total = merge_lanes(total, 1, kWarpThreads);
    } else {
      total = merge_block(total);
      total = broadcast([&] { return total; });
    }
    return total.value / static_cast<float>(args.shape.positions * args.shape.group_channels());
  }

  __device__ __forceinline__ void forward(std::int64_t number) const {
    // Distances from the first value, so that a large mean costs no digits.
    const float pivot = ScalarOf<P>::load(args.x, start + first_channel)[0];
    const auto mean_distance = [&](float from, bool squared) {
      float sum = 0;
      visit<false>([&](const Loaded& at) {
#pragma unroll
        for (int i = 0; i < P::kWidth; ++i) {
          sum = fmaf(at.x[i] - from, squared ? at.x[i] - from : 1.0F, sum);
        }
      });
      return mean_of(sum);
    };
    const float mean = pivot + mean_distance(pivot, false);
    const float inverse = 1.0F / sqrtf(mean_distance(mean, true) + args.epsilon);
    if (args.mean != nullptr && threadIdx.x % threads == 0) {
      store_global(args.mean + number, mean);
      store_global(args.inverse_deviation + number, inverse);
    }
    visit<false>([&](const Loaded& at) {
      const bool affine = args.scale != nullptr;
      const Floats<P> scale = affine ? Floats<P>::load(args.scale, at.channel) : Floats<P>{};
      const Floats<P> shift = affine ? Floats<P>::load(args.shift, at.channel) : Floats<P>{};
      P::generate([&](int i) {
        return fmaf((at.x[i] - mean) * inverse, affine ? scale[i] : 1.0F, shift[i]);
      }).store(args.result, at.offset);
    });
  }

  /// With g = dy * scale and d = x - mean: dx = (g - mean(g) - d * mean(g d) * inverse^2) *
  /// inverse.
  __device__ __forceinline__ void backward(std::int64_t number) const {
    const float mean = load_global(args.mean + number);
    const float inverse = load_global(args.inverse_deviation + number);
    const auto gradient_at = [&](const Loaded& at) {
      const bool affine = args.scale != nullptr;
      const Floats<P> scale = affine ? Floats<P>::load(args.scale, at.channel) : Floats<P>{};
      return [=, dy = at.dy](int i) { return affine ? dy[i] * scale[i] : dy[i]; };
    };
    float plain = 0;
    float weighted = 0;
    visit<true>([&](const Loaded& at) {
      const auto gradient = gradient_at(at);
#pragma unroll
      for (int i = 0; i < P::kWidth; ++i) {
        plain += gradient(i);
        weighted = fmaf(gradient(i), at.x[i] - mean, weighted);
      }
    });
    const float level = mean_of(plain);
    const float slope = mean_of(weighted) * inverse * inverse;
    visit<true>([&](const Loaded& at) {
      const auto gradient = gradient_at(at);
      P::generate([&](int i) {
        return fmaf(mean - at.x[i], slope, gradient(i) - level) * inverse;
      }).store(args.result, at.offset);
    });
  }
};

template <typename P>
__global__ void __launch_bounds__(kBlockThreads, 2)
    group_norm_kernel(core::GroupNorm args, int threads) {
  const core::GroupShape& shape = args.shape;
  for (std::int64_t number = grid_thread() / threads; number < shape.samples * shape.groups;
       number += grid_threads() / threads) {
    const GroupTeam<P> team{args, threads, number / shape.groups * shape.positions * shape.channels,
                            static_cast<int>(number % shape.groups * shape.group_channels())};
    args.dy != nullptr ? team.backward(number) : team.forward(number);
  }
}

}  // namespace

cudaError_t run(const Queue& queue, const core::GroupNorm& args) {
  const core::GroupShape& shape = args.shape;
  return with_pack(queue, shape.group_channels(), [&]<typename P>(P) {
    const int threads = shape.positions * shape.group_channels() <= kWarpGroupPacks * P::kWidth
                            ? kWarpThreads
                            : kBlockThreads;
    const std::int64_t most = std::int64_t{4} * queue.multiprocessors;
    return launch(
        group_norm_kernel<P>,
        share_out(divide_up(shape.samples * shape.groups * threads, kBlockThreads), most, most),
        kBlockThreads, queue.stream, args, threads);
  });
}

}  // namespace millrace::cuda::kernels
