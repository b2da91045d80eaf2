// Norms over groups of one sample's channels, and the sums that give their scale's gradient. Each
// sum is taken by one thread, in double.

#include <cmath>

#include "kernels/cpu/loops.hpp"

namespace millrace::cpu {
namespace {

/// One group of one sample: a run of channels at each position.
struct Group {
  Group(const core::GroupShape& shape, Index number)
      : positions(shape.positions),
        stride(shape.channels),
        channels{number % shape.groups * shape.group_channels(),
                 (number % shape.groups + 1) * shape.group_channels()},
        start(number / shape.groups * positions * stride) {}

  Index positions;
  Index stride;
  Range channels;
  Index start;

  /// Calls body(index in the tensor, channel) for each element.
  template <typename Body>
  void visit(Body body) const {
    for (Index line = start; line < start + positions * stride; line += stride) {
#pragma omp simd
      for (Index c = channels.begin; c < channels.end; ++c) {
        body(line + c, c);
      }
    }
  }

  template <typename Term>
  [[nodiscard]] float mean_of(Term term) const {
    double sum = 0;
    for (Index line = start; line < start + positions * stride; line += stride) {
#pragma omp simd reduction(+ : sum)
      for (Index c = channels.begin; c < channels.end; ++c) {
        sum += term(line + c, c);
      }
    }
    return static_cast<float>(sum / static_cast<double>(positions * channels.size()));
  }
};

template <bool kAffine>
void normalise_group(const core::GroupNorm& args, Index number) {
  const Group group(args.shape, number);
  const auto* x = static_cast<const float*>(args.x);
  const auto* dy = static_cast<const float*>(args.dy);
  const float* scale = args.scale;
  const float* shift = args.shift;
  auto* result = static_cast<float*>(args.result);
  if (dy != nullptr) {
    const float mean = args.mean[number];
    const float inverse = args.inverse_deviation[number];
    const auto gradient = [=](Index i, Index c) { return kAffine ? dy[i] * scale[c] : dy[i]; };
    const float level = group.mean_of(gradient);
    const float slope = inverse * inverse * group.mean_of([=](Index i, Index c) {
      return gradient(i, c) * (x[i] - mean);
    });
    group.visit([=](Index i, Index c) {
      result[i] = (gradient(i, c) - level - (x[i] - mean) * slope) * inverse;
    });
    return;
  }
  const float mean = group.mean_of([=](Index i, Index) { return x[i]; });
  const float inverse = 1 / std::sqrt(args.epsilon + group.mean_of([=](Index i, Index) {
                          return (x[i] - mean) * (x[i] - mean);
                        }));
  if (args.mean != nullptr) {
    args.mean[number] = mean;
    args.inverse_deviation[number] = inverse;
  }
  group.visit([=](Index i, Index c) {
    const float normal = (x[i] - mean) * inverse;
    result[i] = kAffine ? normal * scale[c] + shift[c] : normal;
  });
}

constexpr Index kSummedChannels = 64;

/// Adds one sample's products, in some channels, to `sums`.
void add_sample_products(const core::ProductSums& args, Index sample, Range channels,
                         double* sums) {
  const core::GroupShape& shape = args.shape;
  float mean[kSummedChannels];
  float inverse[kSummedChannels];
  for (Index c = 0; c < channels.size();) {
    const Index group = (channels.begin + c) / shape.group_channels();
    const Index end =
        std::min(channels.size(), (group + 1) * shape.group_channels() - channels.begin);
    const bool given = args.mean != nullptr;
    std::fill(mean + c, mean + end, given ? args.mean[sample * shape.groups + group] : 0);
    std::fill(inverse + c, inverse + end,
              given ? args.inverse_deviation[sample * shape.groups + group] : 1);
    c = end;
  }
  for (Index position = 0; position < shape.positions; ++position) {
    const Index first = (sample * shape.positions + position) * shape.channels + channels.begin;
    const float* dy = static_cast<const float*>(args.dy) + first;
    const float* x = static_cast<const float*>(args.x) + first;
#pragma omp simd
    for (Index c = 0; c < channels.size(); ++c) {
      sums[c] += dy[c] * ((x[c] - mean[c]) * inverse[c]);
    }
  }
}

}  // namespace

void run(const Context& context, const core::GroupNorm& args) {
  const core::GroupShape& shape = args.shape;
  with_flag(args.scale != nullptr, [&](auto affine) {
    parallel_for(context, shape.samples * shape.groups, shape.positions * shape.group_channels(),
                 [=](Range range) {
                   for (Index number = range.begin; number < range.end; ++number) {
                     normalise_group<affine()>(args, number);
                   }
                 });
  });
}

void run(const Context& context, const core::ProductSums& args) {
  const core::GroupShape& shape = args.shape;
  const Index strips = divide_up(shape.channels, kSummedChannels);
  const Index results = args.by_sample != nullptr ? shape.samples : 1;
  parallel_for(context, results * strips, shape.elements() / results / strips, [=](Range range) {
    for (Index item = range.begin; item < range.end; ++item) {
      const Index first = item % strips * kSummedChannels;
      const Range channels{first, std::min(shape.channels, first + kSummedChannels)};
      const Range samples = Range{0, shape.samples}.part(item / strips, results);
      double sums[kSummedChannels] = {};
      for (Index sample = samples.begin; sample < samples.end; ++sample) {
        add_sample_products(args, sample, channels, sums);
      }
      for (Index c = channels.begin; c < channels.end; ++c) {
        const auto sum = static_cast<float>(sums[c - first]);
        if (args.by_sample != nullptr) {
          static_cast<float*>(args.by_sample)[samples.begin * shape.channels + c] = sum;
        } else {
          args.by_channel[c] += sum;
        }
      }
    }
  });
}

}  // namespace millrace::cpu
