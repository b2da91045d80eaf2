// Batch norm's forward pass, as a Direction of batch_norm.cuh. The first half reads x for the
// statistics. The second reads x and the residual, and writes y. Evaluation needs only the second.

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
      squares += fmaf(distance, distance * (count * share), other.squares);
      mean = fmaf(distance, share, mean);
      count += other.count;
    }
  }

  __device__ __forceinline__ Moments shuffled(int mask) const {
    return {__shfl_xor_sync(kWholeWarp, count, mask), __shfl_xor_sync(kWholeWarp, mean, mask),
            __shfl_xor_sync(kWholeWarp, squares, mask)};
  }
};

template <typename P, Form kForm>
struct NormForward {
  static constexpr int kNorms = kForm == Form::shortcut ? 2 : 1;
  static constexpr bool kBooksOtherRanks = true;
  using Value = Moments;
  using Channel = Normaliser;
  using Channels = Channel[kNorms][kMaxTileChannels];
  using Thread = ColumnThread<P>;

  core::BatchNormForward args;
  Both<float, float> fading;  ///< Of the norm, and of the shortcut.

  __device__ const core::Norm& norm(int index) const {
    return index == 0 ? args.norm : args.shortcut;
  }

  __device__ float first_value(const Thread& thread, int index, std::int64_t piece) const {
    const Columns& columns = thread.columns;
    const std::int64_t position = columns.piece(static_cast<unsigned>(piece)).begin;
    return ScalarOf<P>::load(
        norm(index).x, position * columns.channels + columns.first + thread.owned_channel())[0];
  }

  /// Makes a channel's Normaliser, and saves its statistics if asked.
  __device__ Normaliser conclude(const Thread& thread, int index, float mean, float variance,
                                 bool saves) const {
    const core::Norm& own = norm(index);
    const std::int64_t channel = thread.columns.first + thread.owned_channel();
    const float inverse = 1.0F / sqrtf(variance + own.epsilon);
    if (saves) {
      const std::int64_t entry = thread.columns.entry(blockIdx.z, thread.owned_channel());
      store_global(own.mean + entry, mean);
      store_global(own.inverse_deviation + entry, inverse);
    }
    return {mean, load_global(own.scale + channel) * inverse, load_global(own.shift + channel)};
  }

  /// Until the statistics are known, `mean` holds the channel's first value.
  __device__ void start(const Thread& thread, int index, Channel& channel) const {
    const core::Norm& own = norm(index);
    const std::int64_t c = thread.columns.first + thread.owned_channel();
    channel = args.mode != Mode::evaluate
                  ? Normaliser{first_value(thread, index, blockIdx.z)}
                  : conclude(thread, index, load_global(own.running_mean + c),
                             load_global(own.running_variance + c),
                             own.mean != nullptr && blockIdx.y == 0);
  }

  /// A thread sums the distances of its values from its own first one, so an outlier that comes
  /// first harms only that thread's share.
  __device__ void sum(const Thread& thread, const Channels& channels, Moments* partials) const {
#pragma unroll 1
    for (int index = 0; index < kNorms; ++index) {
      const void* x = index == 0 ? args.norm.x : args.shortcut.x;
      const auto load = [&](std::int64_t at) { return P::load(x, thread.offset(at)); };
      thread.for_each_slab([&](unsigned slab, core::Extent own) {
        const P first = own.size() > 0 ? load(own.begin) : P{};
        unsigned count = 1;
        float sums[P::kWidth] = {};
        float squares[P::kWidth] = {};
        batched<8>(own.begin + thread.step(), own.end, thread.step(), load,
                   [&](std::int64_t /*at*/, const P& pack) {
                     ++count;
#pragma unroll
                     for (int i = 0; i < P::kWidth; ++i) {
                       const float distance = pack[i] - first[i];
                       sums[i] += distance;
                       squares[i] = fmaf(distance, distance, squares[i]);
                     }
                   });
        Moments moments[P::kWidth] = {};
        if (own.size() > 0) {
#pragma unroll
          for (int i = 0; i < P::kWidth; ++i) {
            const float mean = sums[i] / static_cast<float>(count);
            moments[i] = {static_cast<float>(count),
                          first[i] - channels[index][thread.slot(i)].mean + mean,
                          rectify(fmaf(-mean, sums[i], squares[i]))};
          }
        }
        thread.store_partials(moments, slab, partials + index * kMaxPartials);
      });
    }
  }

  __device__ void settle(const Thread& thread, int index, const Settlement& whose, Moments total,
                         Channel& channel) const {
    const core::Runs& runs = args.shape.runs;
    if (args.half != core::Half::second) {
      total.mean += first_value(thread, index, whose.piece);
    }
    if (args.half == core::Half::first) {
      publish(args.shape, args.table,
              thread.columns.entry(static_cast<unsigned>(whose.piece), thread.owned_channel()),
              {total.mean, total.squares});
      return;
    }
    const auto count = static_cast<float>(runs.run(whose.run).size() * args.shape.positions);
    if (whose.piece == blockIdx.z) {
      channel = conclude(thread, index, total.mean, total.squares / count, blockIdx.y == 0);
    }
    if (whose.books && args.mode == Mode::train) {
      const core::Norm& own = norm(index);
      const float last = index == 0 ? fading.first : fading.second;
      const auto blend = [&](float* running, float value) {
        running += thread.columns.first + thread.owned_channel();
        const float before = whose.run == 0 && runs.starts_from_zero ? 0.0F : load_global(running);
        const float after = fmaf(own.momentum, value, (1.0F - own.momentum) * before);
        store_global(running, whose.run + 1 == runs.count() ? last * after : after);
      };
      blend(own.running_mean, total.mean);
      blend(own.running_variance, total.squares / fmaxf(count - 1.0F, 1.0F));
    }
  }

  __device__ __forceinline__ P result(const Thread& thread, const Channels& channels, const P& x,
                                      P residual) const {
    if constexpr (kForm == Form::mapped) {
      float values[P::kWidth];
#pragma unroll
      for (int i = 0; i < P::kWidth; ++i) {
        values[i] = channels[0][thread.slot(i)](x[i]);
      }
      map_values<false>(args.function, values);
      return P::generate([&](int i) { return values[i]; });
    }
    if constexpr (kForm == Form::shortcut) {
      residual = P::generate([&](int i) { return channels[1][thread.slot(i)](residual[i]); });
    }
    return P::generate([&](int i) {
      const float normal = channels[0][thread.slot(i)](x[i]);
      const float value = kJoins ? normal + residual[i] : normal;
      return args.relu ? rectify(value) : value;
    });
  }

  __device__ void apply(const Thread& thread, const Channels& channels) const {
    if constexpr (kForm == Form::pooled) {
      pool(thread, channels);
    } else {
      const void* second = kForm == Form::shortcut ? args.shortcut.x : args.residual;
      thread.template walk_back<(kForm == Form::plain ? 8 : 4)>(
          thread.columns.piece(blockIdx.z),
          [&](std::int64_t at) {
            return Both<P, P>{P::load(args.norm.x, thread.offset(at)),
                              kJoins ? P::load(second, thread.offset(at)) : P{}};
          },
          [&](std::int64_t at, const Both<P, P>& loaded) {
            const P y = result(thread, channels, loaded.first, loaded.second);
            y.store(args.y, thread.offset(at));
            if (kJoins && args.mask != nullptr) {
              unsigned bits = 0;
#pragma unroll
              for (int i = 0; i < P::kWidth; ++i) {
                bits |= y[i] > 0.0F ? 1U << i : 0U;
              }
              store_global(args.mask + thread.place_by_tile(at), static_cast<std::uint8_t>(bits));
            }
          });
    }
  }

  /// Walks over the positions of y, and loads each one's whole window at once.
  __device__ void pool(const Thread& thread, const Channels& channels) const {
    struct Loaded {
      P packs[9];
      unsigned real;  ///< A bit for each of them.
    };
    const core::Window& window = args.pool.window;
    const core::ImageShape& input = args.pool.input;
    const core::ImageShape output = args.pool.output();
    const core::Extent piece = thread.columns.piece(blockIdx.z);
    thread.template walk_back<1>(
        {piece.begin / args.shape.positions * output.pixels(),
         piece.end / args.shape.positions * output.pixels()},
        [&](std::int64_t at) {
          const Pixel pixel = pixel_at(output, at);
          Loaded loaded{};
#pragma unroll
          for (int tap = 0; tap < 9; ++tap) {
            const int y = pixel.y * window.stride_height - window.pad_height + tap / 3;
            const int x = pixel.x * window.stride_width - window.pad_width + tap % 3;
            if (tap / 3 < window.height && tap % 3 < window.width && y >= 0 && y < input.height &&
                x >= 0 && x < input.width) {
              loaded.packs[tap] = P::load(
                  args.norm.x, thread.offset((pixel.row * input.height + y) * input.width + x));
              loaded.real |= 1U << tap;
            }
          }
          return loaded;
        },
        [&](std::int64_t at, const Loaded& loaded) {
          WindowMaximum<P> largest;
#pragma unroll
          for (int tap = 0; tap < 9; ++tap) {
            if ((loaded.real >> tap & 1U) != 0) {
              largest.offer(tap / 3 * window.width + tap % 3,
                            result(thread, channels, loaded.packs[tap], {}));
            }
          }
          largest.store(args.y, args.winners, thread.offset(at));
        });
  }

  static constexpr bool kJoins = kForm == Form::joined || kForm == Form::shortcut;
};

}  // namespace

cudaError_t run(const Queue& queue, const core::BatchNormForward& args) {
  const Form form = args.pool.input.channels > 0        ? Form::pooled
                    : args.shortcut.x != nullptr        ? Form::shortcut
                    : args.residual != nullptr          ? Form::joined
                    : args.function != Activation::relu ? Form::mapped
                                                        : Form::plain;
  const bool measures = args.mode != Mode::evaluate;
  const core::Runs& runs = args.shape.runs;
  return launch_form<NormForward>(
      queue, form,
      {measures && args.half != core::Half::second, measures, args.half != core::Half::first}, args,
      Both<float, float>{args.norm.fading(runs), args.shortcut.fading(runs)});
}

}  // namespace millrace::cuda::kernels
