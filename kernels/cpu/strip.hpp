#pragma once

// Loops over x[positions][channels] that keep a value or a sum for each channel.

#include <array>

#include "kernels/cpu/loops.hpp"
#include "kernels/cpu/pack.hpp"

namespace millrace::cpu {

constexpr Index kMaxLanes = 1024;

template <typename T>
struct alignas(64) Lanes : std::array<T, kMaxLanes> {};

/// Some channels of every position, seen as lines of at most kMaxLanes lanes. When there are few
/// channels a line folds several positions together, so that inner loops are always long.
struct Strip {
  Index positions = 0;
  Index stride = 0;  ///< The tensor's channel count.
  Range channels;
  Index fold = 1;

  [[nodiscard]] Index width() const { return channels.size(); }
  [[nodiscard]] Index lanes() const { return fold * width(); }

  /// value(c) for each lane, where c counts from the strip's first channel.
  template <typename Value>
  [[nodiscard]] Lanes<float> spread(Value value) const {
    Lanes<float> result;
    for (Index c = 0; c < width(); ++c) {
      result[c] = static_cast<float>(value(c));
    }
    for (Index copy = 1; copy < fold; ++copy) {
      std::copy_n(result.begin(), width(), result.begin() + copy * width());
    }
    return result;
  }

  /// Calls body(index in the tensor, lane) for each element at the given positions.
  template <typename Body>
  void visit(Range range, Body body) const {
    for (Index position = range.begin; position < range.end; position += fold) {
      const Index first = position * stride + channels.begin;
      const Index count = std::min(fold, range.end - position) * width();
#pragma omp simd
      for (Index lane = 0; lane < count; ++lane) {
        body(first + lane, lane);
      }
    }
  }
};

/// Where an element's flag lies in a mask.
struct MaskBit {
  Index byte = 0;
  int bit = 0;
};

/// A strip whose elements also have a flag each. A position's channels are cut into `parts`, which
/// take one bit each of the same bytes, so that no loop has to move flags between vector lanes.
struct MaskedStrip : Strip {
  int parts = 1;

  explicit MaskedStrip(const Strip& strip)
      : Strip(strip), parts(stride % core::kMaskChannels == 0 ? 4 : 1) {}

  /// Calls body(index in the tensor, lane, MaskBit). The first bit of a byte comes first.
  template <typename Body>
  void visit(Range range, Body body) const {
    const Index bytes = width() / parts;
    for (Index position = range.begin; position < range.end; ++position) {
      const Index first = position * stride + channels.begin;
      const Index first_byte = first / parts;
      const Index first_lane = (position - range.begin) % fold * width();
      for (int part = 0; part < parts; ++part) {
#pragma omp simd
        for (Index j = 0; j < bytes; ++j) {
          body(first + part * bytes + j, first_lane + part * bytes + j,
               MaskBit{first_byte + j, part});
        }
      }
    }
  }
};

template <typename Body>
void for_each_strip(Index positions, Index channels, Body body) {
  constexpr Index kShortestLine = 256;
  for_each_piece({0, channels}, kMaxLanes, [&](Range piece) {
    body(Strip{positions, channels, piece, divide_up(kShortestLine, channels)});
  });
}

template <typename AnyStrip, typename Body>
void for_each_element(const Context& context, const AnyStrip& strip, Body body) {
  parallel_for(context, strip.positions, strip.width(),
               [=](Range range) { strip.visit(range, body); });
}

/// The map from x to the normalised value, by lane. Both directions evaluate it here, so they agree
/// on its sign.
struct Normaliser {
  Lanes<float> mean;
  Lanes<float> gain;
  Lanes<float> shift;

  [[nodiscard]] float operator()(float x, Index lane) const {
    return (x - mean[lane]) * gain[lane] + shift[lane];
  }
  /// For a Pack of lanes.
  [[nodiscard]] Pack operator()(const Pack& x, Index lane) const {
    return (x - load_pack(&mean[lane])) * load_pack(&gain[lane]) + load_pack(&shift[lane]);
  }
};

/// Max pooling of some channels, of what a norm and a ReLU make of x.
void pool_normalised(const Context& context, const core::MaxPoolForward& args, Range channels,
                     const Normaliser& normalise);

struct Pair {
  float first = 0;
  float second = 0;
};

struct ChannelSums {
  Lanes<double> first;
  Lanes<double> second;
};

/// Sums in float over short blocks and in double across them, so that the error does not grow with
/// the number of positions.
template <typename AnyStrip, typename Term>
void sum_positions(AnyStrip strip, Range range, Term term, ChannelSums& sums) {
  constexpr Index kBlockLines = 32;
  const Index lanes = strip.lanes();
  std::fill_n(sums.first.begin(), lanes, 0.0);
  std::fill_n(sums.second.begin(), lanes, 0.0);
  Lanes<float> first;
  Lanes<float> second;
  const Index block = kBlockLines * strip.fold;
  for (Index begin = range.begin; begin < range.end; begin += block) {
    std::fill_n(first.begin(), lanes, 0.0F);
    std::fill_n(second.begin(), lanes, 0.0F);
    strip.visit({begin, std::min(begin + block, range.end)}, [&](Index i, Index lane, auto... bit) {
      const auto [a, b] = term(i, lane, bit...);
      first[lane] += a;
      second[lane] += b;
    });
    for (Index lane = 0; lane < lanes; ++lane) {
      sums.first[lane] += first[lane];
      sums.second[lane] += second[lane];
    }
  }
  for (Index copy = 1; copy < strip.fold; ++copy) {
    for (Index c = 0; c < strip.width(); ++c) {
      sums.first[c] += sums.first[copy * strip.width() + c];
      sums.second[c] += sums.second[copy * strip.width() + c];
    }
  }
}

/// Each channel's sums of the Pair term(index in the tensor, lane). The result lies in the scratch.
template <typename AnyStrip, typename Term>
const ChannelSums& sum_channels(const Context& context, const AnyStrip& strip, Term term) {
  static_assert(kMaxThreads * sizeof(ChannelSums) <= kMinimumScratchFloats * sizeof(float));
  auto* sums = reinterpret_cast<ChannelSums*>(context.scratch.data());
  const int parts = useful_threads(context, strip.positions, strip.width());
  context.team->run(parts, [&](int part) {
    const Range range = Range{0, strip.positions}.part(part, parts);
    vectorised([=] { sum_positions(strip, range, term, sums[part]); });
  });
  for (int part = 1; part < parts; ++part) {
    for (Index c = 0; c < strip.width(); ++c) {
      sums->first[c] += sums[part].first[c];
      sums->second[c] += sums[part].second[c];
    }
  }
  return *sums;
}

}  // namespace millrace::cpu
