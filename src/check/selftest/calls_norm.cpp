// Calls of batch norm. Where runs span ranks, the ranks take turns on the one device, and share one
// table in place of gathering it.

#include <cmath>

#include <fmt/core.h>

#include "check/selftest/calls.hpp"
#include "core/pointwise.hpp"

namespace millrace::checks {
namespace {

/// One call of a primitive, on a rank's part of the buffers.
struct Turn {
  core::NormShape shape;
  core::Half half;
  std::int64_t element;    ///< Where its rows start in the tensors,
  std::int64_t statistic;  ///< and its pieces in "mean" and "inverse_deviation".

  /// Where its part of the mask starts. There is room for that of fp32.
  [[nodiscard]] std::int64_t mask() const { return mask_bytes(shape, element); }

  static std::int64_t mask_bytes(const core::NormShape& shape, std::int64_t elements) {
    return shape.channels % core::kMaskChannels == 0 ? elements / 4 : elements;
  }
};

/// What the names of each norm's buffers end in.
std::vector<std::string> suffixes(const NormExtras& extras) {
  return extras.shortcut ? std::vector<std::string>{"", "2"} : std::vector<std::string>{""};
}

std::vector<Turn> turns_of(core::NormShape shape) {
  std::vector<Turn> turns;
  for (const core::Half half : shape.runs.ranks == 1
                                   ? std::vector{core::Half::both}
                                   : std::vector{core::Half::first, core::Half::second}) {
    std::int64_t pieces = 0;
    for (int& rank = shape.runs.rank = 0; rank < shape.runs.ranks; ++rank) {
      turns.push_back({shape, half, shape.runs.share(rank).begin * shape.positions * shape.channels,
                       pieces * shape.channels});
      pieces += shape.pieces();
    }
  }
  return turns;
}

/// The run of each rank's each piece.
std::vector<std::int64_t> runs_of_pieces(const core::Runs& runs) {
  std::vector<std::int64_t> list;
  for (int rank = 0; rank < runs.ranks; ++rank) {
    for (std::int64_t run = runs.held(rank).begin; run < runs.held(rank).end; ++run) {
      list.push_back(run);
    }
  }
  return list;
}

std::string describe(const core::NormShape& shape, const NormExtras& extras) {
  const core::Runs& runs = shape.runs;
  return (extras.pools() ? checks::describe(extras.pool.input, extras.pool.window)
                         : fmt::format("{}x{}", shape.positions, shape.channels)) +
         (runs.rows == 1 ? ""
                         : fmt::format(", {} rows in runs of {} on {} ranks", runs.rows,
                                       runs.length, runs.ranks)) +
         option(extras.shortcut, "shortcut") +
         option(extras.function != Activation::relu, core::to_string(extras.function)) +
         option(extras.variant != core::NormVariant::fastest, core::to_string(extras.variant));
}

void fill_common(Call& call, const core::NormShape& shape, const NormExtras& extras, bool masks) {
  for (const std::string& suffix : suffixes(extras)) {
    // Some scales are negative, which turns the ReLU's mask around.
    call.floats("scale" + suffix, Role::input, shape.channels, 0.75);
    call.floats("shift" + suffix, Role::input, shape.channels, 0.25, 0.25);
  }
  if (shape.runs.ranks > 1) {
    call.output("table", 2 * shape.runs.ranks * shape.runs.most_pieces() * shape.channels,
                DType::float32);
  }
  if (masks) {
    call.output("mask", Turn::mask_bytes(shape, std::ssize(call.values("x"))), DType::uint8);
  }
  call.unpack = [](Buffers& buffers) {
    for (const char* name : {"table", "mask", "unused"}) {
      buffers.erase(name);
    }
  };
}

/// Gives the statistics of x. Where rounding could then decide a mask that is computed from x, a
/// zero gradient makes the mask irrelevant.
void fill_statistics(Call& call, const core::NormShape& shape, const std::string& suffix,
                     bool computes_mask) {
  const Values& x = call.values("x" + suffix);
  const std::int64_t row = shape.positions * shape.channels;
  Values means;
  Values inverses;
  for (const std::int64_t run : runs_of_pieces(shape.runs)) {
    const core::Extent rows = shape.runs.run(run);
    const auto count = static_cast<double>(rows.size() * shape.positions);
    for (std::int64_t c = 0; c < shape.channels; ++c) {
      double mean = 0;
      double squares = 0;
      for (std::int64_t i = rows.begin * row + c; i < rows.end * row; i += shape.channels) {
        mean += x[i] / count;
        squares += x[i] * x[i] / count;
      }
      means.push_back(mean);
      inverses.push_back(1 / std::sqrt(squares - mean * mean + kNormEpsilon));
      const double gain = inverses.back() * call.values("scale")[c];
      const double shift = call.values("shift")[c];
      for (std::int64_t i = rows.begin * row + c; i < rows.end * row; i += shape.channels) {
        // Every function's kinks lie at multiples of 3.
        if (computes_mask && std::abs(std::remainder((x[i] - mean) * gain + shift, 3)) < 1e-4) {
          call.values("term1")[i] = call.has("term2") ? -call.values("term2")[i] : 0;
        }
      }
    }
  }
  call.set("mean" + suffix, Role::input, DType::float32, means);
  call.set("inverse_deviation" + suffix, Role::input, DType::float32, inverses);
}

/// Keeps a channel's different values so far apart that rounding never decides a winner.
void spread_for_pooling(Call& call) {
  call.set("x", Role::input, call.activation(), integers("x", std::ssize(call.values("x")), 8));
  for (double& scale : call.values("scale")) {
    scale = std::abs(scale) < 0.25 ? 0.25 : scale;
  }
}

/// Has the device turn "y" into its own kind of mask, as the residual of a norm that gives zeros.
void fill_mask(Call& call, const core::NormShape& shape) {
  const std::int64_t count = std::ssize(call.values("x"));
  call.set("y", Role::input, call.activation(), integers("y", count, 2));
  call.set("zeros", Role::input, DType::float32, Values(shape.channels));
  call.output("unused", count);
  call.before = [turns = turns_of(shape)](core::Ops& ops, const Addresses& at) {
    for (const Turn& turn : turns) {
      const std::int64_t rows = turn.shape.runs.share(turn.shape.runs.rank).size();
      const Address zeros = at("zeros");
      ops.run(
          core::BatchNormForward{.shape = {turn.shape.positions, turn.shape.channels, {rows, rows}},
                                 .mode = Mode::evaluate,
                                 .relu = true,
                                 .norm = {0, 1, at("y") + turn.element, zeros, zeros, zeros, zeros},
                                 .residual = at("y") + turn.element,
                                 .y = at("unused") + turn.element,
                                 .mask = at("mask") + turn.mask()});
    }
  };
}

}  // namespace

void fill(Call& call, const NormForwardCase& entry) {
  const core::NormShape shape{entry.positions, entry.channels, entry.runs};
  const NormExtras& extras = entry.extras;
  const std::int64_t count = entry.runs.rows * entry.positions * entry.channels;
  call.detail = fmt::format("{}, mean {}{}{}{}{}", describe(shape, extras), entry.input_mean,
                            option(entry.mode == Mode::recompute, "recompute"),
                            option(entry.mode == Mode::evaluate, "evaluate"),
                            option(entry.relu, "ReLU"), option(entry.residual, "residual"));
  // The mean is rounded to fp32. A variance from raw squares would err by the square of this ratio.
  call.tolerance = extras.shortcut && call.precision == Precision::bf16
                       ? kBfloat16Rounding
                       : kShortSum + entry.input_mean * 0x1p-23;
  const Role running = entry.mode == Mode::train ? Role::updated : Role::input;
  for (const std::string& suffix : suffixes(extras)) {
    call.input("x" + suffix, count, entry.input_mean, 1.5);
    call.floats("running_mean" + suffix, running, entry.channels, 0.5, 0.25);
    call.floats("running_variance" + suffix, running, entry.channels, 1, 0.125);
    if (entry.mode != Mode::evaluate || entry.frozen) {
      const std::int64_t size = std::ssize(runs_of_pieces(entry.runs)) * entry.channels;
      call.output("mean" + suffix, size, DType::float32);
      call.output("inverse_deviation" + suffix, size, DType::float32);
    }
  }
  if (entry.residual && !extras.shortcut) {
    call.input("residual", count);
  }
  fill_common(call, shape, extras, entry.residual && entry.relu && call.has("mean"));
  const std::int64_t outputs =
      extras.pools() ? entry.runs.rows * extras.pool.output().elements() : count;
  call.output("y", outputs);
  if (extras.pools()) {
    spread_for_pooling(call);
    call.output("winners", outputs, DType::uint8);
  }
  call.launch = launch_of(entry);
}

Launch launch_of(const NormForwardCase& entry) {
  return [entry, turns = turns_of({entry.positions, entry.channels, entry.runs})](
             core::Ops& ops, const Addresses& at) {
    for (const Turn& turn : turns) {
      const auto norm = [&](const std::string& suffix) {
        return core::Norm{.momentum = kNormMomentum,
                          .epsilon = kNormEpsilon,
                          .x = at("x" + suffix) + turn.element,
                          .scale = at("scale" + suffix),
                          .shift = at("shift" + suffix),
                          .running_mean = at("running_mean" + suffix),
                          .running_variance = at("running_variance" + suffix),
                          .mean = at("mean" + suffix) + turn.statistic,
                          .inverse_deviation = at("inverse_deviation" + suffix) + turn.statistic};
      };
      // Any one rank must get the running statistics of all.
      const bool tracks = turn.shape.runs.rank == turn.shape.runs.ranks / 2;
      ops.run(core::BatchNormForward{.shape = turn.shape,
                                     .mode = tracks ? entry.mode : Mode::recompute,
                                     .relu = entry.relu,
                                     .norm = norm(""),
                                     .shortcut = norm("2"),
                                     .residual = at("residual") + turn.element,
                                     .pool = entry.extras.pool,
                                     .y = at("y") + turn.element,
                                     .mask = at("mask") + turn.mask(),
                                     .winners = at("winners"),
                                     .half = turn.half,
                                     .table = at("table"),
                                     .variant = entry.extras.variant,
                                     .function = entry.extras.function});
    }
  };
}

void fill(Call& call, const NormBackwardCase& entry) {
  const core::NormShape shape{entry.positions, entry.channels, entry.runs};
  const NormExtras& extras = entry.extras;
  const std::int64_t count = entry.runs.rows * entry.positions * entry.channels;
  call.detail = fmt::format("{}{}{}{}{}", describe(shape, extras), option(entry.relu, "ReLU"),
                            option(entry.residual, "residual"),
                            option(entry.two_terms, "two terms"), option(entry.frozen, "frozen"));
  call.tolerance = kLongSum;
  for (const std::string& suffix : suffixes(extras)) {
    call.input("x" + suffix, count, 0.5, 1.5);
    call.output("dx" + suffix, count);
    call.floats("dscale" + suffix, Role::updated, entry.channels);
    call.floats("dshift" + suffix, Role::updated, entry.channels);
  }
  fill_common(call, shape, extras, entry.relu && entry.residual);
  if (extras.pools()) {
    core::PoolShape pool = extras.pool;
    pool.input.rows = entry.runs.rows;
    spread_for_pooling(call);
    call.set("winners", Role::input, DType::uint8, draw_winners(pool));
    call.terms(pool.output().elements(), entry.two_terms);
    for (auto& [name, buffer] : call.buffers) {
      for (double& value : buffer.values) {  // Small whole numbers add up without rounding.
        value = name.starts_with("term") ? std::round(2 * value) : value;
      }
    }
  } else {
    call.terms(count, entry.two_terms);
  }
  for (const std::string& suffix : suffixes(extras)) {
    fill_statistics(call, shape, suffix, entry.relu && !entry.residual && !extras.pools());
  }
  if (call.has("mask")) {
    fill_mask(call, shape);
  }
  if (entry.residual && !extras.shortcut) {
    call.output("dresidual", count);
  }
  call.launch = launch_of(entry);
}

Launch launch_of(const NormBackwardCase& entry) {
  return [entry, turns = turns_of({entry.positions, entry.channels, entry.runs})](
             core::Ops& ops, const Addresses& at) {
    for (const Turn& turn : turns) {
      const auto norm = [&](const std::string& suffix) {
        return core::NormGradient{
            .x = at("x" + suffix) + turn.element,
            .scale = at("scale" + suffix),
            .shift = at("shift" + suffix),
            .mean = at("mean" + suffix) + turn.statistic,
            .inverse_deviation = at("inverse_deviation" + suffix) + turn.statistic,
            .dx = at("dx" + suffix) + turn.element,
            .dscale = at("dscale" + suffix),
            .dshift = at("dshift" + suffix)};
      };
      ops.run(
          core::BatchNormBackward{.shape = turn.shape,
                                  .relu = entry.relu,
                                  .dy = {at("term1") + turn.element, at("term2") + turn.element},
                                  .norm = norm(""),
                                  .shortcut = norm("2"),
                                  .pool = entry.extras.pool,
                                  .mask = at("mask") + turn.mask(),
                                  .winners = at("winners"),
                                  .dresidual = at("dresidual") + turn.element,
                                  .frozen = entry.frozen,
                                  .half = turn.half,
                                  .table = at("table"),
                                  .variant = entry.extras.variant,
                                  .function = entry.extras.function});
    }
  };
}

}  // namespace millrace::checks
