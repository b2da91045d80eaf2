// Grouped, depthwise and dilated convolutions. The forward pass and the input gradient are the same
// loop, in which each pixel of the result gathers from its taps in a source. The weight gradient
// walks the taps of the forward pass. All three take eight pixels and one Pack of channels at a
// time.

#include <vector>

#include "kernels/cpu/convolution.hpp"
#include "kernels/cpu/loops.hpp"
#include "kernels/cpu/pack.hpp"

namespace millrace::cpu::grouped {
namespace {

constexpr int kPixels = 8;
/// A weight's sum is added to its gradient after this many pixels, which bounds the rounding.
constexpr Index kPixelsInASum = 4096;

/// One direction of a convolution.
struct Flow {
  Flow(const core::ConvShape& shape, bool is_backward)
      : window(shape.window),
        backward(is_backward),
        source(backward ? shape.output() : shape.input),
        result(backward ? shape.input : shape.output()),
        depth(source.channels / shape.groups),
        width(result.channels / shape.groups),
        taps(Index{window.height} * window.width) {}

  core::Window window;
  bool backward;
  core::ImageShape source;
  core::ImageShape result;
  Index depth;  ///< A group's channels in the source,
  Index width;  ///< and in the result.
  Index taps;

  [[nodiscard]] Index packs() const { return divide_up(result.channels, kPackWidth); }
  [[nodiscard]] Index lanes(Index pack) const {
    return std::min<Index>(kPackWidth, result.channels - pack * kPackWidth);
  }
  /// Packed weights are [pack][tap][depth][lanes].
  [[nodiscard]] Index pack_start(Index pack) const { return pack * kPackWidth * taps * depth; }

  /// Calls visit(packed index, index in the weights) for all weights of a pack.
  template <typename Visit>
  void for_each_weight(Index pack, Visit visit) const {
    const Index count = lanes(pack);
    for (Index lane = 0; lane < count; ++lane) {
      const Index channel = pack * kPackWidth + lane;
      const Index first = backward ? channel / width * depth * taps * width + channel % width
                                   : channel * taps * depth;
      for (Index tap = 0; tap < taps; ++tap) {
        for (Index d = 0; d < depth; ++d) {
          visit(pack_start(pack) + (tap * depth + d) * count + lane,
                first + (backward ? (d * taps + tap) * width : tap * depth + d));
        }
      }
    }
  }

  /// Where a tap lies in the source, on one axis. Negative if it meets no pixel.
  [[nodiscard]] Index reach(Index at, Index offset, int stride, Index size) const {
    Index found = backward ? at - offset : at * stride + offset;
    if (backward && stride > 1) {
      found = found % stride == 0 ? found / stride : -1;
    }
    return found < size ? found : -1;
  }
};

/// Where each tap of some pixels of the result lies in the source.
class Sources {
 public:
  struct Tap {
    Index number = 0;
    const float* pixels[kPixels] = {};  ///< Zeros stand in for the padding.
  };

  Sources(const Flow& flow, const float* source)
      : flow_(flow),
        source_(source),
        zeros_(flow.source.channels),
        taps_(flow.taps),
        columns_(flow.window.width) {}

  /// Leaves out the taps that meet nothing but padding.
  std::span<const Tap> locate(Range pixels) {
    const core::Window& window = flow_.window;
    const core::ImageShape& from = flow_.source;
    for (Tap& tap : taps_) {
      tap.number = -1;
      std::fill_n(tap.pixels, kPixels, zeros_.data());
    }
    for (Index pixel = pixels.begin; pixel < pixels.end; ++pixel) {
      const Index line = pixel / flow_.result.width;
      const Index row = line / flow_.result.height;
      for (Index j = 0; j < window.width; ++j) {
        columns_[j] =
            flow_.reach(pixel % flow_.result.width, j * window.dilation_width - window.pad_width,
                        window.stride_width, from.width);
      }
      for (Index i = 0; i < window.height; ++i) {
        const Index y =
            flow_.reach(line % flow_.result.height, i * window.dilation_height - window.pad_height,
                        window.stride_height, from.height);
        for (Index j = 0; y >= 0 && j < window.width; ++j) {
          if (columns_[j] >= 0) {
            Tap& tap = taps_[i * window.width + j];
            tap.number = i * window.width + j;
            tap.pixels[pixel - pixels.begin] =
                source_ + ((row * from.height + y) * from.width + columns_[j]) * from.channels;
          }
        }
      }
    }
    return {taps_.begin(), std::remove_if(taps_.begin(), taps_.end(),
                                          [](const Tap& tap) { return tap.number < 0; })};
  }

 private:
  const Flow& flow_;
  const float* source_;
  std::vector<float> zeros_;
  std::vector<Tap> taps_;
  std::vector<Index> columns_;
};

/// Hands `body` a function of a source's pixel and a place in a group. It gives, for each of a
/// pack's channels, that entry of the channel's own group.
template <typename Body>
void with_operand(const Flow& flow, Index pack, Body body) {
  const Index first = pack * kPackWidth;
  const auto start = [&](Index lane) {
    return std::min(first + lane, flow.result.channels - 1) / flow.width * flow.depth;
  };
  if (flow.width == 1 && flow.depth == 1 && flow.lanes(pack) == kPackWidth) {
    body([first](const float* pixel, Index /*d*/) { return load_pack(pixel + first); });
  } else if (flow.width % kPackWidth == 0) {
    body([at = start(0)](const float* pixel, Index d) { return pixel[at + d] - Pack{}; });
  } else if (flow.width % (kPackWidth / 2) == 0) {
    body([low = start(0), high = start(kPackWidth / 2)](const float* pixel, Index d) {
      return shuffle<0, 1, 2, 3, 12, 13, 14, 15>(pixel[low + d] - Pack{}, pixel[high + d] - Pack{});
    });
  } else {
    Index starts[kPackWidth];
    for (int lane = 0; lane < kPackWidth; ++lane) {
      starts[lane] = start(lane);
    }
    body([&starts](const float* pixel, Index d) {
      Pack operand{};
      for (int lane = 0; lane < kPackWidth; ++lane) {
        operand[lane] = pixel[starts[lane] + d];
      }
      return operand;
    });
  }
}

Pack load_lanes(const float* source, Index lanes) {
  if (lanes == kPackWidth) {
    return load_pack(source);
  }
  Pack pack{};
  std::memcpy(&pack, source, lanes * sizeof(float));
  return pack;
}

void store_lanes(float* destination, Pack pack, Index lanes) {
  if (lanes == kPackWidth) {
    store_pack(destination, pack);
  } else {
    std::memcpy(destination, &pack, lanes * sizeof(float));
  }
}

void gather(const Context& context, const Flow& flow, const float* source, const float* w,
            float* result) {
  float* packed = context.scratch.data();
  const Index weights = flow.result.channels * flow.taps * flow.depth;
  parallel_for(context, flow.packs(), weights / flow.packs(), [=](Range packs) {
    for (Index pack = packs.begin; pack < packs.end; ++pack) {
      flow.for_each_weight(pack, [=](Index to, Index from) { packed[to] = w[from]; });
    }
  });
  std::fill_n(packed + weights, kPackWidth, 0.0F);  // A last, narrow pack reads on into this.
  const Index total = flow.result.pixels();
  parallel_for(context, divide_up(total, kPixels), weights, [=](Range blocks) {
    Sources sources(flow, source);
    for (Index block = blocks.begin; block < blocks.end; ++block) {
      const Range pixels{block * kPixels, std::min(total, (block + 1) * kPixels)};
      const std::span<const Sources::Tap> taps = sources.locate(pixels);
      for (Index pack = 0; pack < flow.packs(); ++pack) {
        with_operand(flow, pack, [&](auto operand) {
          const Index lanes = flow.lanes(pack);
          Pack sums[kPixels] = {};
          for (const Sources::Tap& tap : taps) {
            const float* own = packed + flow.pack_start(pack) + tap.number * flow.depth * lanes;
            for (Index d = 0; d < flow.depth; ++d) {
              const Pack weight = load_pack(own + d * lanes);
#pragma GCC unroll 8
              for (int p = 0; p < kPixels; ++p) {
                sums[p] += operand(tap.pixels[p], d) * weight;
              }
            }
          }
          float* first = result + pixels.begin * flow.result.channels + pack * kPackWidth;
#pragma GCC unroll 8
          for (int p = 0; p < kPixels; ++p) {
            if (p < pixels.size()) {
              store_lanes(first + p * flow.result.channels, sums[p], lanes);
            }
          }
        });
      }
    }
  });
}

/// Adds some pixels' products to the packed sums of one pack.
void add_products(const Flow& flow, Index pack, Range pixels, std::span<const Sources::Tap> taps,
                  const float* dy, float* packed) {
  with_operand(flow, pack, [&](auto operand) {
    const Index lanes = flow.lanes(pack);
    const float* first = dy + pixels.begin * flow.result.channels + pack * kPackWidth;
    Pack gradients[kPixels];
#pragma GCC unroll 8
    for (int p = 0; p < kPixels; ++p) {
      gradients[p] =
          p < pixels.size() ? load_lanes(first + p * flow.result.channels, lanes) : Pack{};
    }
    for (const Sources::Tap& tap : taps) {
      float* own = packed + flow.pack_start(pack) + tap.number * flow.depth * lanes;
      for (Index d = 0; d < flow.depth; ++d) {
        Pack sum = load_lanes(own + d * lanes, lanes);
#pragma GCC unroll 8
        for (int p = 0; p < kPixels; ++p) {
          sum += operand(tap.pixels[p], d) * gradients[p];
        }
        store_lanes(own + d * lanes, sum, lanes);
      }
    }
  });
}

/// The threads divide the channels, so every sum has a fixed order.
void add_weight_gradient(const Context& context, const Flow& flow, const float* x, const float* dy,
                         float* dw) {
  float* packed = context.scratch.data();
  const Index total = flow.result.pixels();
  parallel_for(context, flow.packs(), total * flow.taps * flow.depth, [=](Range packs) {
    Sources sources(flow, x);
    for_each_piece({0, total}, kPixelsInASum, [&](Range part) {
      std::fill(
          packed + flow.pack_start(packs.begin),
          packed + std::min(packs.end * kPackWidth, flow.result.channels) * flow.taps * flow.depth,
          0.0F);
      for (Index first = part.begin; first < part.end; first += kPixels) {
        const Range pixels{first, std::min(part.end, first + kPixels)};
        const std::span<const Sources::Tap> taps = sources.locate(pixels);
        for (Index pack = packs.begin; pack < packs.end; ++pack) {
          add_products(flow, pack, pixels, taps, dy, packed);
        }
      }
      for (Index pack = packs.begin; pack < packs.end; ++pack) {
        flow.for_each_weight(pack, [=](Index from, Index to) { dw[to] += packed[from]; });
      }
    });
  });
}

}  // namespace

void run(const Context& context, const core::Convolution& args) {
  (args.pass == core::PassKind::weight_gradient ? add_weight_gradient : gather)(
      context, Flow(args.shape, args.pass == core::PassKind::input_gradient),
      static_cast<const float*>(args.first), static_cast<const float*>(args.second),
      static_cast<float*>(args.result));
}

}  // namespace millrace::cpu::grouped
