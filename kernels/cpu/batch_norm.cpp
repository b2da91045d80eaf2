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

/// A tensor from one of its elements on. Null stays null.
template <typename T, typename Void>
T* advanced(Void* tensor, Index elements) {
  return tensor == nullptr ? nullptr : static_cast<T*>(tensor) + elements;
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

/// One piece of a run, in some channels.
struct Piece {
  Strip strip;
  Index run = 0;
  Index first_element = 0;  ///< In the tensors.
  Index line = 0;           ///< Where the strip starts in [pieces][channels].
  double run_positions = 0;
};

/// Calls `body` for each of the given runs, in order. A piece is empty if other ranks hold its run.
template <typename Body>
void for_each_norm_piece(const core::NormShape& shape, core::Extent runs, Body body) {
  const int rank = shape.runs.rank;
  for (Index run = runs.begin; run < runs.end; ++run) {
    const core::Extent rows = shape.runs.piece(run, rank);
    for_each_strip(rows.size() * shape.positions, shape.channels, [&](const Strip& strip) {
      body(Piece{strip, run, rows.begin * shape.positions * shape.channels,
                 (run - shape.runs.held(rank).begin) * shape.channels + strip.channels.begin,
                 static_cast<double>(shape.runs.run(run).size() * shape.positions)});
    });
  }
}

void clear_own_table(const core::NormShape& shape, core::PieceSums* table) {
  const Index size = shape.runs.most_pieces() * shape.channels;
  std::fill_n(table + shape.runs.rank * size, size, core::PieceSums{});
}

core::PieceSums* table_line(const core::NormShape& shape, core::PieceSums* table,
                            const Piece& piece, int rank) {
  return table + shape.table_line(piece.run, rank) + piece.strip.channels.begin;
}

/// Calls body(its positions, its sums) for each rank that holds a piece of the same run.
template <typename Body>
void for_each_holder(const core::NormShape& shape, core::PieceSums* table, const Piece& piece,
                     Body body) {
  for (int rank = 0; rank < shape.runs.ranks; ++rank) {
    if (const Index rows = shape.runs.piece(piece.run, rank).size(); rows > 0) {
      body(static_cast<double>(rows * shape.positions), table_line(shape, table, piece, rank));
    }
  }
}

/// A run's moments from those of its pieces.
Moments merge_pieces(const core::BatchNormForward& args, const Piece& piece) {
  Moments moments{};
  for_each_holder(args.shape, args.table, piece, [&](double count, const core::PieceSums* sums) {
    for (Index c = 0; c < piece.strip.width(); ++c) {
      moments.mean[c] += sums[c].first * count / piece.run_positions;
    }
  });
  for_each_holder(args.shape, args.table, piece, [&](double count, const core::PieceSums* sums) {
    for (Index c = 0; c < piece.strip.width(); ++c) {
      const double distance = sums[c].first - moments.mean[c];
      moments.variance[c] += (sums[c].second + count * distance * distance) / piece.run_positions;
    }
  });
  return moments;
}

void update_running(const core::BatchNormForward& args, const Piece& piece,
                    const Moments& moments) {
  const core::Runs& runs = args.shape.runs;
  const double fading = piece.run + 1 == runs.count() ? args.fading() : 1;
  const double kept = piece.run == 0 && runs.starts_from_zero ? 0 : fading * (1.0 - args.momentum);
  const double weight = fading * args.momentum;
  const double unbias = piece.run_positions / std::max(piece.run_positions - 1, 1.0);
  float* mean = args.running_mean + piece.strip.channels.begin;
  float* variance = args.running_variance + piece.strip.channels.begin;
  for (Index c = 0; c < piece.strip.width(); ++c) {
    mean[c] = static_cast<float>(kept * mean[c] + weight * moments.mean[c]);
    variance[c] = static_cast<float>(kept * variance[c] + weight * unbias * moments.variance[c]);
  }
}

/// The statistics that the mode calls for.
Moments moments_of(const Context& context, const core::BatchNormForward& args, const Piece& piece) {
  if (args.mode == Mode::evaluate) {
    Moments moments;
    const Range channels = piece.strip.channels;
    std::copy_n(args.running_mean + channels.begin, channels.size(), moments.mean.begin());
    std::copy_n(args.running_variance + channels.begin, channels.size(), moments.variance.begin());
    return moments;
  }
  return args.half == core::Half::second
             ? merge_pieces(args, piece)
             : measure(context, piece.strip,
                       static_cast<const float*>(args.x) + piece.first_element);
}

void normalise_piece(const Context& context, const core::BatchNormForward& args, const Piece& piece,
                     const Moments& moments) {
  const Strip& strip = piece.strip;
  const Lanes<float> mean = strip.spread([&](Index c) { return moments.mean[c]; });
  const Lanes<float> inverse =
      strip.spread([&](Index c) { return 1 / std::sqrt(moments.variance[c] + args.epsilon); });
  if (args.mean != nullptr) {
    std::copy_n(mean.begin(), strip.width(), args.mean + piece.line);
    std::copy_n(inverse.begin(), strip.width(), args.inverse_deviation + piece.line);
  }
  const Normaliser normalise =
      make_normaliser(strip, mean.data(), inverse.data(), args.scale + strip.channels.begin,
                      args.shift + strip.channels.begin);
  const float* x = advanced<const float>(args.x, piece.first_element);
  const float* residual = advanced<const float>(args.residual, piece.first_element);
  float* y = advanced<float>(args.y, piece.first_element);
  with_flag(residual != nullptr, [&](auto has_residual) {
    with_flag(args.relu, [&](auto relu) {
      for_each_element(context, strip, [=, &normalise](Index i, Index lane) {
        const float normalised = normalise(x[i], lane);
        const float value = has_residual ? normalised + residual[i] : normalised;
        y[i] = relu ? rectify(value) : value;
      });
    });
  });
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

core::BatchNormBackward from_element(core::BatchNormBackward args, Index first) {
  for (const void** input : {&args.dy.first, &args.dy.second, &args.x, &args.y}) {
    *input = advanced<const float>(*input, first);
  }
  args.dx = advanced<float>(args.dx, first);
  args.dresidual = advanced<float>(args.dresidual, first);
  return args;
}

/// A run's sums from those of its pieces. The result lies in the scratch.
const ChannelSums& add_pieces(const Context& context, const core::BatchNormBackward& args,
                              const Piece& piece) {
  ChannelSums& total = *reinterpret_cast<ChannelSums*>(context.scratch.data()) = {};
  for_each_holder(args.shape, args.table, piece, [&](double, const core::PieceSums* sums) {
    for (Index c = 0; c < piece.strip.width(); ++c) {
      total.first[c] += sums[c].first;
      total.second[c] += sums[c].second;
    }
  });
  return total;
}

/// The tensors of `args` start at the piece.
void differentiate_piece(const Context& context, core::BatchNormBackward args, const Piece& piece) {
  const Strip& strip = piece.strip;
  const Index first = strip.channels.begin;
  const float* inverse = args.inverse_deviation + piece.line;
  const Normaliser normalise = make_normaliser(strip, args.mean + piece.line, inverse,
                                               args.scale + first, args.shift + first);
  const ChannelSums& sums = args.half == core::Half::second
                                ? add_pieces(context, args, piece)
                                : sum_gradients(context, args, strip, normalise);
  for (Index c = 0; args.half != core::Half::second && c < strip.width(); ++c) {
    args.dshift[first + c] += static_cast<float>(sums.first[c]);
    args.dscale[first + c] += static_cast<float>(sums.second[c] * inverse[c]);
  }
  for (Index c = 0; args.half == core::Half::first && c < strip.width(); ++c) {
    table_line(args.shape, args.table, piece, args.shape.runs.rank)[c] = {
        static_cast<float>(sums.first[c]), static_cast<float>(sums.second[c])};
  }
  if (args.dx == nullptr || args.half == core::Half::first) {
    return;
  }
  if (args.dresidual != nullptr) {
    // It holds the summed and masked gradient: one tensor to read instead of three.
    args.dy = {args.dresidual};
    args.relu = false;
  }
  const auto mean_of = [&](double sum) { return args.frozen ? 0 : sum / piece.run_positions; };
  const Lanes<float> level = strip.spread([&](Index c) { return mean_of(sums.first[c]); });
  const Lanes<float> slope =
      strip.spread([&](Index c) { return mean_of(sums.second[c]) * inverse[c] * inverse[c]; });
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
  const core::Runs& runs = args.shape.runs;
  if (args.half == core::Half::first) {
    clear_own_table(args.shape, args.table);
    for_each_norm_piece(args.shape, runs.held(runs.rank), [&](const Piece& piece) {
      const Moments moments = moments_of(context, args, piece);
      const auto count = static_cast<double>(piece.strip.positions);
      for (Index c = 0; c < piece.strip.width(); ++c) {
        table_line(args.shape, args.table, piece, runs.rank)[c] = {
            static_cast<float>(moments.mean[c]), static_cast<float>(moments.variance[c] * count)};
      }
    });
    return;
  }
  for_each_norm_piece(args.shape, {0, runs.count()}, [&](const Piece& piece) {
    const Moments moments = moments_of(context, args, piece);
    if (args.mode == Mode::train) {
      update_running(args, piece, moments);
    }
    if (piece.strip.positions > 0) {
      normalise_piece(context, args, piece, moments);
    }
  });
}

void run(const Context& context, const core::BatchNormBackward& args) {
  if (args.half == core::Half::first) {
    clear_own_table(args.shape, args.table);
  }
  const core::Runs& runs = args.shape.runs;
  for_each_norm_piece(args.shape, runs.held(runs.rank), [&](const Piece& piece) {
    differentiate_piece(context, from_element(args, piece.first_element), piece);
  });
}

}  // namespace millrace::cpu
