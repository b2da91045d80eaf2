// Batch norm + residual add + ReLU. Each direction passes over the tensors twice: once for the
// channels' sums and once for the result.

#include <cmath>

#include "kernels/cpu/strip.hpp"

namespace millrace::cpu {
namespace {

struct Moments {
  Lanes<double> mean;
  Lanes<double> variance;
};

/// The map from x to the normalised value, by lane. Both directions evaluate it here, so they agree
/// on its sign.
struct Normaliser {
  Lanes<float> mean;
  Lanes<float> gain;
  Lanes<float> shift;

  [[nodiscard]] float operator()(float x, Index lane) const {
    return (x - mean[lane]) * gain[lane] + shift[lane];
  }
};

/// All four arrays start at the strip's first channel.
Normaliser make_normaliser(const Strip& strip, const float* mean, const float* inverse_deviation,
                           const float* scale, const float* shift) {
  return {strip.spread([&](Index c) { return mean[c]; }),
          strip.spread([&](Index c) { return scale[c] * inverse_deviation[c]; }),
          strip.spread([&](Index c) { return shift[c]; })};
}

/// Replaces a guess of the mean by the moments, from sums around that guess. Returns whether the
/// guess was near enough for the variance to be accurate.
bool refine(const Context& context, const Strip& strip, const float* x, Moments& moments) {
  const Lanes<float> pivot = strip.spread([&](Index c) { return moments.mean[c]; });
  const ChannelSums& sums = sum_channels(context, strip, [x, &pivot](Index i, Index lane) {
    const float distance = x[i] - pivot[lane];
    return Pair{distance, distance * distance};
  });
  const double share = 1 / static_cast<double>(strip.positions);
  int far = 0;
  for (Index c = 0; c < strip.width(); ++c) {
    const double offset = sums.first[c] * share;
    const double variance = sums.second[c] * share - offset * offset;
    moments.mean[c] = pivot[c] + offset;
    moments.variance[c] = variance < 0 ? 0 : variance;
    far += offset * offset > 4 * variance ? 1 : 0;
  }
  return far == 0;
}

/// A few positions guess the mean well enough for one pass, unless they include an outlier.
Moments measure(const Context& context, const Strip& strip, const float* x) {
  constexpr Index kSamples = 7;
  Moments moments;
  std::fill_n(moments.mean.begin(), strip.width(), 0.0);
  for (Index sample = 0; sample < kSamples; ++sample) {
    const Index position = strip.positions * (2 * sample + 1) / (2 * kSamples);
    const float* line = x + position * strip.stride + strip.channels.begin;
    for (Index c = 0; c < strip.width(); ++c) {
      moments.mean[c] += line[c] * (1.0 / kSamples);
    }
  }
  if (!refine(context, strip, x, moments)) {
    refine(context, strip, x, moments);
  }
  return moments;
}

void update_running(const core::BatchNormForward& args, const Strip& strip,
                    const Moments& moments) {
  const double weight = args.momentum;
  const double unbias = static_cast<double>(args.positions) /
                        static_cast<double>(std::max<Index>(args.positions - 1, 1));
  float* mean = args.running_mean + strip.channels.begin;
  float* variance = args.running_variance + strip.channels.begin;
  for (Index c = 0; c < strip.width(); ++c) {
    mean[c] = static_cast<float>((1 - weight) * mean[c] + weight * moments.mean[c]);
    variance[c] =
        static_cast<float>((1 - weight) * variance[c] + weight * unbias * moments.variance[c]);
  }
}

/// Finds the statistics that the mode calls for, and stores those that it should.
Normaliser prepare_forward(const Context& context, const core::BatchNormForward& args,
                           const Strip& strip) {
  const Index first = strip.channels.begin;
  const auto invert = [&](double variance) { return 1 / std::sqrt(variance + args.epsilon); };
  if (args.mode == Mode::evaluate) {
    const Lanes<float> inverse =
        strip.spread([&](Index c) { return invert(args.running_variance[first + c]); });
    return make_normaliser(strip, args.running_mean + first, inverse.data(), args.scale + first,
                           args.shift + first);
  }
  const Moments moments = measure(context, strip, static_cast<const float*>(args.x));
  for (Index c = 0; c < strip.width(); ++c) {
    args.mean[first + c] = static_cast<float>(moments.mean[c]);
    args.inverse_deviation[first + c] = static_cast<float>(invert(moments.variance[c]));
  }
  if (args.mode == Mode::train) {
    update_running(args, strip, moments);
  }
  return make_normaliser(strip, args.mean + first, args.inverse_deviation + first,
                         args.scale + first, args.shift + first);
}

/// Hands `body` a function of (index, lane) that gives the gradient behind the ReLU.
template <typename Body>
void with_gradient(const core::BatchNormBackward& args, const Normaliser& normalise, Body body) {
  const auto* x = static_cast<const float*>(args.x);
  const auto* y = static_cast<const float*>(args.y);
  with_terms(args.dy, [&](auto dy) {
    if (!args.relu) {
      body([dy](Index i, Index) { return dy(i); });
    } else if (y != nullptr) {
      body([dy, y](Index i, Index) {
        const float gradient = dy(i);
        return y[i] > 0 ? gradient : 0;
      });
    } else {
      body([dy, x, &normalise](Index i, Index lane) {
        const float gradient = dy(i);
        return normalise(x[i], lane) > 0 ? gradient : 0;
      });
    }
  });
}

/// The sums of the gradient and of its product with the centred input. Also writes dresidual.
const ChannelSums& sum_gradients(const Context& context, const core::BatchNormBackward& args,
                                 const Strip& strip, const Normaliser& normalise) {
  const auto* x = static_cast<const float*>(args.x);
  auto* dresidual = static_cast<float*>(args.dresidual);
  const ChannelSums* sums = nullptr;
  with_gradient(args, normalise, [&](auto gradient) {
    with_flag(dresidual != nullptr, [&](auto store) {
      sums = &sum_channels(context, strip, [=, &normalise](Index i, Index lane) {
        const float value = gradient(i, lane);
        const float centred = x[i] - normalise.mean[lane];
        if (store) {
          dresidual[i] = value;
        }
        return Pair{value, value * centred};
      });
    });
  });
  return *sums;
}

void backward_strip(const Context& context, core::BatchNormBackward args, const Strip& strip) {
  const Index first = strip.channels.begin;
  const float* inverse = args.inverse_deviation + first;
  const Normaliser normalise =
      make_normaliser(strip, args.mean + first, inverse, args.scale + first, args.shift + first);
  const ChannelSums& sums = sum_gradients(context, args, strip, normalise);
  for (Index c = 0; c < strip.width(); ++c) {
    args.dshift[first + c] += static_cast<float>(sums.first[c]);
    args.dscale[first + c] += static_cast<float>(sums.second[c] * inverse[c]);
  }
  if (args.dx == nullptr) {
    return;
  }
  if (args.dresidual != nullptr) {
    // It holds the summed and masked gradient: one tensor to read instead of three.
    args.dy = {args.dresidual};
    args.relu = false;
  }
  const double share = 1 / static_cast<double>(strip.positions);
  const Lanes<float> level = strip.spread([&](Index c) { return sums.first[c] * share; });
  const Lanes<float> slope =
      strip.spread([&](Index c) { return sums.second[c] * share * inverse[c] * inverse[c]; });
  const auto* x = static_cast<const float*>(args.x);
  auto* dx = static_cast<float*>(args.dx);
  with_gradient(args, normalise, [&](auto gradient) {
    for_each_element(context, strip, [=, &normalise, &level, &slope](Index i, Index lane) {
      const float centred = x[i] - normalise.mean[lane];
      dx[i] = (gradient(i, lane) - level[lane] - centred * slope[lane]) * normalise.gain[lane];
    });
  });
}

}  // namespace

void run(const Context& context, const core::BatchNormForward& args) {
  const auto* x = static_cast<const float*>(args.x);
  const auto* residual = static_cast<const float*>(args.residual);
  auto* y = static_cast<float*>(args.y);
  for_each_strip(args.positions, args.channels, [&](const Strip& strip) {
    const Normaliser normalise = prepare_forward(context, args, strip);
    with_flag(residual != nullptr, [&](auto has_residual) {
      with_flag(args.relu, [&](auto relu) {
        for_each_element(context, strip, [=, &normalise](Index i, Index lane) {
          const float normalised = normalise(x[i], lane);
          const float value = has_residual ? normalised + residual[i] : normalised;
          y[i] = relu ? rectify(value) : value;
        });
      });
    });
  });
}

void run(const Context& context, const core::BatchNormBackward& args) {
  for_each_strip(args.positions, args.channels,
                 [&](const Strip& strip) { backward_strip(context, args, strip); });
}

}  // namespace millrace::cpu
