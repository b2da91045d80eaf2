// Batch norm with what is fused to it. Each direction passes over the tensors twice: once for the
// channels' sums and once for the result.

#include <cmath>

#include "core/pointwise.hpp"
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

void update_running(const core::Norm& norm, const core::Runs& runs, const Piece& piece,
                    const Moments& moments) {
  const double fading = piece.run + 1 == runs.count() ? norm.fading(runs) : 1;
  const double kept = piece.run == 0 && runs.starts_from_zero ? 0 : fading * (1.0 - norm.momentum);
  const double weight = fading * norm.momentum;
  const double unbias = piece.run_positions / std::max(piece.run_positions - 1, 1.0);
  float* mean = norm.running_mean + piece.strip.channels.begin;
  float* variance = norm.running_variance + piece.strip.channels.begin;
  for (Index c = 0; c < piece.strip.width(); ++c) {
    mean[c] = static_cast<float>(kept * mean[c] + weight * moments.mean[c]);
    variance[c] = static_cast<float>(kept * variance[c] + weight * unbias * moments.variance[c]);
  }
}

/// The statistics that the mode calls for.
Moments moments_of(const Context& context, const core::BatchNormForward& args,
                   const core::Norm& norm, const Piece& piece) {
  if (args.mode == Mode::evaluate) {
    Moments moments;
    const Range channels = piece.strip.channels;
    std::copy_n(norm.running_mean + channels.begin, channels.size(), moments.mean.begin());
    std::copy_n(norm.running_variance + channels.begin, channels.size(), moments.variance.begin());
    return moments;
  }
  return args.half == core::Half::second
             ? merge_pieces(args, piece)
             : measure(context, piece.strip, advanced<const float>(norm.x, piece.first_element));
}

/// Takes a norm's statistics, and keeps them where the mode asks for it.
Normaliser settle(const Context& context, const core::BatchNormForward& args,
                  const core::Norm& norm, const Piece& piece) {
  const Strip& strip = piece.strip;
  const Moments moments = moments_of(context, args, norm, piece);
  if (args.mode == Mode::train) {
    update_running(norm, args.shape.runs, piece, moments);
  }
  const Lanes<float> mean = strip.spread([&](Index c) { return moments.mean[c]; });
  const Lanes<float> inverse =
      strip.spread([&](Index c) { return 1 / std::sqrt(moments.variance[c] + norm.epsilon); });
  if (norm.mean != nullptr && strip.positions > 0) {
    std::copy_n(mean.begin(), strip.width(), norm.mean + piece.line);
    std::copy_n(inverse.begin(), strip.width(), norm.inverse_deviation + piece.line);
  }
  return make_normaliser(strip, mean.data(), inverse.data(), norm.scale + strip.channels.begin,
                         norm.shift + strip.channels.begin);
}

/// Writes y = relu(value(index, lane)) for a piece, and the mask if it is wanted.
template <typename Value>
void write_outputs(const Context& context, const core::BatchNormForward& args, const Piece& piece,
                   Value value) {
  float* y = advanced<float>(args.y, piece.first_element);
  if (args.mask == nullptr) {
    with_flag(args.relu, [&](auto relu) {
      for_each_element(context, piece.strip, [=](Index i, Index lane) {
        y[i] = relu ? rectify(value(i, lane)) : value(i, lane);
      });
    });
    return;
  }
  const MaskedStrip strip(piece.strip);
  std::uint8_t* mask = args.mask + piece.first_element / strip.parts;
  for_each_element(context, strip, [=](Index i, Index lane, MaskBit at) {
    const float sum = value(i, lane);
    y[i] = rectify(sum);
    const auto flag = static_cast<std::uint8_t>(1U << at.bit);
    mask[at.byte] = static_cast<std::uint8_t>((mask[at.byte] & (flag - 1)) | (sum > 0 ? flag : 0));
  });
}

void normalise_piece(const Context& context, const core::BatchNormForward& args,
                     const Piece& piece) {
  const Normaliser normalise = settle(context, args, args.norm, piece);
  if (piece.strip.positions == 0) {
    return;
  }
  const float* x = advanced<const float>(args.norm.x, piece.first_element);
  if (core::PoolShape pool = args.pool; pool.input.channels > 0) {
    const Index first = piece.first_element / pool.input.elements() * pool.output().elements();
    pool.input.rows = piece.strip.positions / args.shape.positions;
    pool_normalised(
        context,
        {pool, x, advanced<float>(args.y, first), advanced<std::uint8_t>(args.winners, first)},
        piece.strip.channels, normalise);
  } else if (const auto* other = advanced<const float>(args.shortcut.x, piece.first_element)) {
    const Normaliser shortcut = settle(context, args, args.shortcut, piece);
    write_outputs(context, args, piece, [x, other, &normalise, &shortcut](Index i, Index lane) {
      return normalise(x[i], lane) + shortcut(other[i], lane);
    });
  } else if (const auto* residual = advanced<const float>(args.residual, piece.first_element)) {
    write_outputs(context, args, piece, [x, residual, &normalise](Index i, Index lane) {
      return normalise(x[i], lane) + residual[i];
    });
  } else if (args.function != Activation::relu) {
    float* y = advanced<float>(args.y, piece.first_element);
    core::with_activation(
        args.function, [&]<Activation kFunction>(std::integral_constant<Activation, kFunction>) {
          for_each_element(context, piece.strip, [x, y, &normalise](Index i, Index lane) {
            y[i] = core::tangent<kFunction>(normalise(x[i], lane)).value;
          });
        });
  } else {
    write_outputs(context, args, piece,
                  [x, &normalise](Index i, Index lane) { return normalise(x[i], lane); });
  }
}

/// Hands `body` a strip, and a function of what that visits which gives the gradient behind the
/// ReLU.
template <typename Body>
void with_gradient(const core::BatchNormBackward& args, const Strip& strip,
                   const Normaliser& normalise, Body body) {
  const auto* x = static_cast<const float*>(args.norm.x);
  const std::uint8_t* mask = args.mask;
  with_terms(args.dy, [&](auto dy) {
    if (!args.relu) {
      body(strip, [dy](Index i, Index) { return dy(i); });
    } else if (mask != nullptr) {
      body(MaskedStrip(strip), [dy, mask](Index i, Index, MaskBit at) {
        const float gradient = dy(i);
        return (mask[at.byte] & 1U << at.bit) != 0 ? gradient : 0;
      });
    } else {
      body(strip, [dy, x, &normalise](Index i, Index lane) {
        const float gradient = dy(i);
        return normalise(x[i], lane) > 0 ? gradient : 0;
      });
    }
  });
}

/// The sums of the gradient and of its product with the centred input. Also writes dresidual.
const ChannelSums& sum_gradients(const Context& context, const core::BatchNormBackward& args,
                                 const Strip& strip, const Normaliser& normalise) {
  const auto* x = static_cast<const float*>(args.norm.x);
  auto* dresidual = static_cast<float*>(args.dresidual);
  const ChannelSums* sums = nullptr;
  with_gradient(args, strip, normalise, [&](const auto& visited, auto gradient) {
    with_flag(dresidual != nullptr, [&](auto store) {
      sums = &sum_channels(context, visited, [=, &normalise](Index i, Index lane, auto... bit) {
        const float value = gradient(i, lane, bit...);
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

core::BatchNormBackward from_piece(core::BatchNormBackward args, const Piece& piece) {
  const Index first = piece.first_element;
  for (const void** input : {&args.dy.first, &args.dy.second, &args.norm.x}) {
    *input = advanced<const float>(*input, first);
  }
  args.mask = advanced<const std::uint8_t>(args.mask, first / MaskedStrip(piece.strip).parts);
  args.norm.dx = advanced<float>(args.norm.dx, first);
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

/// Writes the gradient behind a function other than ReLU to dx, which is then computed from it in
/// place. So the function's slope is worked out once. Without a dx, it is summed as it is made.
const ChannelSums& sum_mapped_gradients(const Context& context, const core::BatchNormBackward& args,
                                        const Strip& strip, const Normaliser& normalise) {
  const auto* x = static_cast<const float*>(args.norm.x);
  auto* dx = static_cast<float*>(args.norm.dx);
  const ChannelSums* sums = nullptr;
  core::with_activation(
      args.function, [&]<Activation kFunction>(std::integral_constant<Activation, kFunction>) {
        with_terms(args.dy, [&](auto dy) {
          with_flag(dx != nullptr, [&](auto store) {
            sums = &sum_channels(context, strip, [=, &normalise](Index i, Index lane) {
              const float value = dy(i) * core::tangent<kFunction>(normalise(x[i], lane)).slope;
              const float centred = x[i] - normalise.mean[lane];
              if (store) {
                dx[i] = value;
              }
              return Pair{value, value * centred};
            });
          });
        });
      });
  return *sums;
}

/// The tensors of `args` start at the piece.
void differentiate_piece(const Context& context, core::BatchNormBackward args, const Piece& piece) {
  const Strip& strip = piece.strip;
  const Index first = strip.channels.begin;
  const core::NormGradient& norm = args.norm;
  const float* inverse = norm.inverse_deviation + piece.line;
  const Normaliser normalise = make_normaliser(strip, norm.mean + piece.line, inverse,
                                               norm.scale + first, norm.shift + first);
  const bool mapped = args.function != Activation::relu;
  const ChannelSums& sums = args.half == core::Half::second ? add_pieces(context, args, piece)
                            : mapped ? sum_mapped_gradients(context, args, strip, normalise)
                                     : sum_gradients(context, args, strip, normalise);
  for (Index c = 0; args.half != core::Half::second && c < strip.width(); ++c) {
    norm.dshift[first + c] += static_cast<float>(sums.first[c]);
    norm.dscale[first + c] += static_cast<float>(sums.second[c] * inverse[c]);
  }
  for (Index c = 0; args.half == core::Half::first && c < strip.width(); ++c) {
    table_line(args.shape, args.table, piece, args.shape.runs.rank)[c] = {
        static_cast<float>(sums.first[c]), static_cast<float>(sums.second[c])};
  }
  if (norm.dx == nullptr || args.half == core::Half::first) {
    return;
  }
  if (mapped || args.dresidual != nullptr) {
    // It holds the summed and masked gradient: one tensor to read instead of three.
    args.dy = {mapped ? norm.dx : args.dresidual};
    args.relu = false;
  }
  const auto mean_of = [&](double sum) { return args.frozen ? 0 : sum / piece.run_positions; };
  const Lanes<float> level = strip.spread([&](Index c) { return mean_of(sums.first[c]); });
  const Lanes<float> slope =
      strip.spread([&](Index c) { return mean_of(sums.second[c]) * inverse[c] * inverse[c]; });
  const auto* x = static_cast<const float*>(norm.x);
  auto* dx = static_cast<float*>(norm.dx);
  with_gradient(args, strip, normalise, [&](const auto& visited, auto gradient) {
    for_each_element(context, visited,
                     [=, &normalise, &level, &slope](Index i, Index lane, auto... bit) {
                       const float centred = x[i] - normalise.mean[lane];
                       dx[i] = (gradient(i, lane, bit...) - level[lane] - centred * slope[lane]) *
                               normalise.gain[lane];
                     });
  });
}

void differentiate(const Context& context, const core::BatchNormBackward& args) {
  const core::Runs& runs = args.shape.runs;
  for_each_norm_piece(args.shape, runs.held(runs.rank), [&](const Piece& piece) {
    differentiate_piece(context, from_piece(args, piece), piece);
  });
}

}  // namespace

void run(const Context& context, const core::BatchNormForward& args) {
  const core::Runs& runs = args.shape.runs;
  if (args.half == core::Half::first) {
    clear_own_table(args.shape, args.table);
    for_each_norm_piece(args.shape, runs.held(runs.rank), [&](const Piece& piece) {
      const Moments moments = moments_of(context, args, args.norm, piece);
      const auto count = static_cast<double>(piece.strip.positions);
      for (Index c = 0; c < piece.strip.width(); ++c) {
        table_line(args.shape, args.table, piece, runs.rank)[c] = {
            static_cast<float>(moments.mean[c]), static_cast<float>(moments.variance[c] * count)};
      }
    });
    return;
  }
  for_each_norm_piece(args.shape, {0, runs.count()},
                      [&](const Piece& piece) { normalise_piece(context, args, piece); });
}

// The gradient between two fused parts is kept in the dx that is then computed from it, in place.
void run(const Context& context, const core::BatchNormBackward& args) {
  if (args.half == core::Half::first) {
    clear_own_table(args.shape, args.table);
  }
  core::BatchNormBackward part = args;
  if (core::PoolShape pool = args.pool; pool.input.channels > 0) {
    pool.input.rows = args.shape.runs.rows;
    run(context, core::MaxPoolBackward{pool, args.dy, args.winners, args.norm.dx});
    part.dy = {args.norm.dx};
  } else if (args.shortcut.x != nullptr) {
    part.dresidual = args.shortcut.dx;
    differentiate(context, part);
    part = {.shape = args.shape,
            .dy = {args.shortcut.dx},
            .norm = args.shortcut,
            .frozen = args.frozen};
  }
  differentiate(context, part);
}

}  // namespace millrace::cpu
