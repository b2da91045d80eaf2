// Batch norm's backward pass, as a Direction of batch_norm.cuh. With g the gradient behind the
// pooling and the ReLU, and d = x - mean:
//
//   dresidual = g      dshift += sum(g)      dscale += sum(g d) * inverse_deviation
//   dx = (g - mean(g) - d * mean(g d) * inverse_deviation^2) * scale * inverse_deviation
//
// The first half takes the sums and writes dresidual, and the second writes dx. A shortcut's norm
// has the same g, so it only adds its own x and dx.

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
struct GradientChannel {
  Normaliser normaliser;
  float constant;
  float slope;
};

/// What a pass reads at one position.
template <typename P, Form kForm>
struct BackwardOperands {
  /// With fewer operands, more positions fit in the registers.
  static constexpr int kBatch = kForm == Form::plain ? 4 : kForm == Form::pooled ? 1 : 2;
  static constexpr int kWindows = kForm == Form::pooled ? 4 : 1;

  P inputs[2];
  Prize<P> prizes[kWindows];  ///< Without pooling, the one has only dy.
  int entries[kWindows];      ///< The pixel's place in each window that holds it, or -1.
  unsigned mask;

  static __device__ __forceinline__ BackwardOperands load(const core::BatchNormBackward& args,
                                                          const ColumnThread<P>& thread,
                                                          std::int64_t at) {
    BackwardOperands loaded{};
    loaded.inputs[0] = P::load(args.norm.x, thread.offset(at));
    if constexpr (kForm == Form::shortcut) {
      loaded.inputs[1] = P::load(args.shortcut.x, thread.offset(at));
    }
    if constexpr (kForm == Form::pooled) {
      loaded.load_windows(args, thread, pixel_at(args.pool.input, at));
    } else if constexpr (kForm == Form::plain) {
      loaded.prizes[0].dy.first = P::load(args.dy.first, thread.offset(at));
    } else {
      loaded.prizes[0].dy = TermPacks<P>::load(args.dy, thread.offset(at));
      loaded.mask = args.mask != nullptr ? load_global(args.mask + thread.place_by_tile(at)) : 0;
    }
    return loaded;
  }

  __device__ __forceinline__ void load_windows(const core::BatchNormBackward& args,
                                               const ColumnThread<P>& thread, const Pixel& pixel) {
    const core::Window& window = args.pool.window;
    const core::ImageShape output = args.pool.output();
    const Interval lines = covering(pixel.y, window.height, window.stride_height, window.pad_height,
                                    static_cast<int>(output.height));
    const Interval columns = covering(pixel.x, window.width, window.stride_width, window.pad_width,
                                      static_cast<int>(output.width));
#pragma unroll
    for (int k = 0; k < kWindows; ++k) {
      const int y = lines.first + k / 2;
      const int x = columns.first + k % 2;
      entries[k] = -1;
      if (y < lines.end && x < columns.end) {
        prizes[k] =
            Prize<P>::load(args.dy, args.winners,
                           thread.offset((pixel.row * output.height + y) * output.width + x));
        entries[k] = (pixel.y + window.pad_height - y * window.stride_height) * window.width +
                     pixel.x + window.pad_width - x * window.stride_width;
      }
    }
  }

  /// The gradient of the ReLU's output.
  __device__ __forceinline__ P upstream(core::Terms dy) const {
    if constexpr (kForm != Form::pooled) {
      return kForm == Form::plain ? prizes[0].dy.first : prizes[0].dy.total(dy);
    }
    float sums[P::kWidth] = {};
#pragma unroll
    for (int k = 0; k < kWindows; ++k) {
      if (entries[k] >= 0) {
        prizes[k].pay(dy, entries[k], sums);
      }
    }
    return P::generate([&](int i) { return sums[i]; });
  }

  __device__ __forceinline__ void gradient(const core::BatchNormBackward& args,
                                           const ColumnThread<P>& thread,
                                           const GradientChannel* channels,
                                           float (&g)[P::kWidth]) const {
    const bool saved = kForm == Form::shortcut || (kForm == Form::joined && args.mask != nullptr);
    const P total = upstream(args.dy);
    if constexpr (kForm == Form::mapped) {
#pragma unroll
      for (int i = 0; i < P::kWidth; ++i) {
        g[i] = channels[thread.slot(i)].normaliser(inputs[0][i]);
      }
      map_values<true>(args.function, g);
#pragma unroll
      for (int i = 0; i < P::kWidth; ++i) {
        g[i] *= total[i];
      }
    } else {
#pragma unroll
      for (int i = 0; i < P::kWidth; ++i) {
        const bool passes = saved ? (mask >> i & 1U) != 0
                                  : channels[thread.slot(i)].normaliser(inputs[0][i]) > 0.0F;
        g[i] = !args.relu || passes ? total[i] : 0.0F;
      }
    }
  }
};

template <typename P, Form kForm>
struct NormBackward {
  static constexpr int kNorms = kForm == Form::shortcut ? 2 : 1;
  static constexpr bool kBooksOtherRanks = false;
  using Value = GradientSums;
  using Channel = GradientChannel;
  using Channels = Channel[kNorms][kMaxTileChannels];
  using Thread = ColumnThread<P>;

  core::BatchNormBackward args;

  __device__ const core::NormGradient& norm(int index) const {
    return index == 0 ? args.norm : args.shortcut;
  }

  __device__ void start(const Thread& thread, int index, Channel& channel) const {
    const core::NormGradient& own = norm(index);
    const std::int64_t c = thread.columns.first + thread.owned_channel();
    const std::int64_t entry = thread.columns.entry(blockIdx.z, thread.owned_channel());
    channel = {{load_global(own.mean + entry),
                load_global(own.scale + c) * load_global(own.inverse_deviation + entry),
                load_global(own.shift + c)}};
  }

  __device__ void sum(const Thread& thread, const Channels& channels, Value* partials) const {
    using Operands = BackwardOperands<P, kForm>;
    thread.for_each_slab([&](unsigned slab, core::Extent own) {
      GradientSums sums[kNorms][P::kWidth] = {};
      batched<Operands::kBatch>(
          own.begin, own.end, thread.step(),
          [&](std::int64_t at) { return Operands::load(args, thread, at); },
          [&](std::int64_t at, const Operands& operands) {
            float g[P::kWidth];
            operands.gradient(args, thread, channels[0], g);
#pragma unroll
            for (int k = 0; k < kNorms * P::kWidth; ++k) {
              const int index = k / P::kWidth;
              const int i = k % P::kWidth;
              const float mean = channels[index][thread.slot(i)].normaliser.mean;
              GradientSums& to = sums[index][i];
              to.plain = index == 0 ? to.plain + g[i] : sums[0][i].plain;
              to.weighted = fmaf(g[i], operands.inputs[index][i] - mean, to.weighted);
            }
            if (kForm == Form::joined && args.dresidual != nullptr) {
              P::generate([&](int i) { return g[i]; }).store(args.dresidual, thread.offset(at));
            }
          });
#pragma unroll
      for (int index = 0; index < kNorms; ++index) {
        thread.store_partials(sums[index], slab, partials + index * kMaxPartials);
      }
    });
  }

  __device__ void settle(const Thread& thread, int index, const Settlement& whose,
                         const GradientSums& total, Channel& channel) const {
    const core::NormGradient& own = norm(index);
    const std::int64_t c = thread.columns.first + thread.owned_channel();
    const std::int64_t entry =
        thread.columns.entry(static_cast<unsigned>(whose.piece), thread.owned_channel());
    const float inverse = load_global(own.inverse_deviation + entry);
    if (whose.books && args.half != core::Half::second) {
      store_global(own.dscale + c, fmaf(total.weighted, inverse, load_global(own.dscale + c)));
      store_global(own.dshift + c, load_global(own.dshift + c) + total.plain);
    }
    if (args.half == core::Half::first) {
      publish(args.shape, args.table, entry, {total.plain, total.weighted});
    } else if (whose.piece == blockIdx.z && !args.frozen) {
      const auto count =
          static_cast<float>(args.shape.runs.run(whose.run).size() * args.shape.positions);
      channel.constant = total.plain / count;
      channel.slope = total.weighted * inverse * inverse / count;
    }
  }

  __device__ void apply(const Thread& thread, const Channels& channels) const {
    if (kForm == Form::joined && args.dresidual != nullptr) {
      // That is g itself, so one read replaces those of the terms and the mask.
      write_gradients<Form::plain>({.dy = {args.dresidual}, .norm = args.norm}, thread, channels);
    } else {
      write_gradients<kForm>(args, thread, channels);
    }
  }

  template <Form kSource>
  __device__ __forceinline__ void write_gradients(const core::BatchNormBackward& source,
                                                  const Thread& thread,
                                                  const Channels& channels) const {
    using Operands = BackwardOperands<P, kSource>;
    thread.template walk_back<Operands::kBatch>(
        thread.columns.piece(blockIdx.z),
        [&](std::int64_t at) { return Operands::load(source, thread, at); },
        [&](std::int64_t at, const Operands& operands) {
          float g[P::kWidth];
          operands.gradient(source, thread, channels[0], g);
#pragma unroll
          for (int index = 0; index < kNorms; ++index) {
            const P dx = P::generate([&](int i) {
              const Channel& channel = channels[index][thread.slot(i)];
              const float distance = operands.inputs[index][i] - channel.normaliser.mean;
              return fmaf(-distance, channel.slope, g[i] - channel.constant) *
                     channel.normaliser.gain;
            });
            dx.store(norm(index).dx, thread.offset(at));
          }
        });
  }
};

}  // namespace

cudaError_t run(const Queue& queue, const core::BatchNormBackward& args) {
  const bool joined = args.dy.second != nullptr || problem_of(args).residual;
  const Form form = args.pool.input.channels > 0        ? Form::pooled
                    : args.shortcut.x != nullptr        ? Form::shortcut
                    : args.function != Activation::relu ? Form::mapped
                    : joined                            ? Form::joined
                                                        : Form::plain;
  const bool applies = args.half != core::Half::first && args.norm.dx != nullptr;
  return launch_form<NormBackward>(queue, form, {args.half != core::Half::second, true, applies},
                                   args);
}

}  // namespace millrace::cuda::kernels
