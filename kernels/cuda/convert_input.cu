// Turns an uploaded batch into activations. Each kernel reads x once and writes y once.

#include "kernels/cuda/elementwise.cuh"
#include "kernels/cuda/pixels.cuh"

namespace millrace::cuda::kernels {
namespace {

/// For an input whose channels are all alike and not padded, with the mapping of elementwise.cuh.
template <typename Source>
struct ConvertUniformly {
  float scale;
  float shift;
  const void* x;
  void* y;

  template <typename P>
  __device__ Pack<Source, P::kWidth> load(std::int64_t offset) const {
    return Pack<Source, P::kWidth>::load(x, offset);
  }

  template <typename P>
  __device__ void finish(std::int64_t offset, const Pack<Source, P::kWidth>& loaded) const {
    const auto convert = [&](int i) { return fmaf(static_cast<float>(loaded[i]), scale, shift); };
    P::generate(convert).store(y, offset);
  }
};

/// A thread makes one pack of y at a time, which may span pixels: three channels fill no pack. It
/// gathers single elements of x, and a warp's are neighbours. Unless y is folded, `padded` has a
/// row for each position.
template <typename P, typename Source, bool kFolds>
__global__ void __launch_bounds__(kBlockThreads, kFolds ? 2 : 4)
    convert_input_kernel(Image padded, core::InputConversion args) {
  __shared__ float scale[core::kMaxNormalisedChannels];
  __shared__ float shift[core::kMaxNormalisedChannels];
  if (threadIdx.x == 0) {
#pragma unroll
    for (int c = 0; c < core::kMaxNormalisedChannels; ++c) {
      scale[c] = args.scale[c];
      shift[c] = args.shift[c];
    }
  }
  __syncthreads();
  const core::Folding& folding = args.folding;
  const std::int64_t count = args.positions * args.padded_channels;
  for_each_pack<P>(padded, [&](Pixel at, std::int64_t offset) {
    Pack<Source, 1> loaded[P::kWidth] = {};
    int entries[P::kWidth];
#pragma unroll
    for (int i = 0; i < P::kWidth; ++i) {
      entries[i] = -1;
      const std::int64_t source = kFolds ? folding.source(at.y, at.x, at.channel)
                                  : at.channel < args.channels ? at.channel
                                                               : -1;
      if (at.row < padded.rows && source >= 0) {
        const std::int64_t row_elements = kFolds ? folding.row_elements() : args.channels;
        loaded[i] = Pack<Source, 1>::load(args.x, at.row * row_elements + source);
        entries[i] = !args.per_channel ? 0
                     : kFolds          ? at.channel % folding.part_channels
                                       : at.channel;
      }
      if constexpr (kFolds) {
        padded.advance(at, {0, 0, 0, 1});
      } else if (++at.channel == padded.channels) {
        at.channel = 0;
        ++at.row;
      }
    }
    const P pack = P::generate([&](int i) {
      const int entry = entries[i];
      return entry < 0 ? 0.0F : fmaf(static_cast<float>(loaded[i][0]), scale[entry], shift[entry]);
    });
    if (offset + P::kWidth <= count) {
      pack.store(args.y, offset);
      return;
    }
#pragma unroll
    for (int i = 0; i < P::kWidth; ++i) {
      if (offset + i < count) {
        ScalarOf<P>::generate([&](int /*only*/) { return pack[i]; }).store(args.y, offset + i);
      }
    }
  });
}

template <typename Source>
cudaError_t convert_from(const Queue& queue, const core::InputConversion& args) {
  return with_wide_pack(queue, [&]<typename P>(P) {
    if (const core::Folding& folding = args.folding; folding.height > 0) {
      return launch_over_pixels<P>(queue, convert_input_kernel<P, Source, true>,
                                   folding.folded(args.positions / folding.folded(1).pixels()),
                                   args);
    }
    if (!args.per_channel && args.channels == args.padded_channels) {
      // No access is wider than 16 bytes, so a float input sets the width.
      using Narrowed = Pack<typename P::Element, sizeof(Source) == 4 ? 4 : P::kWidth>;
      return launch_elementwise<Narrowed>(
          queue, args.positions * args.channels,
          ConvertUniformly<Source>{args.scale[0], args.shift[0], args.x, args.y});
    }
    return launch_over_pixels<P>(queue, convert_input_kernel<P, Source, false>,
                                 {args.positions, 1, 1, args.padded_channels}, args);
  });
}

}  // namespace

cudaError_t run(const Queue& queue, const core::InputConversion& args) {
  return args.dtype == DType::uint8 ? convert_from<std::uint8_t>(queue, args)
                                    : convert_from<float>(queue, args);
}

}  // namespace millrace::cuda::kernels
