// Calls of batch norm. Where runs span ranks, the ranks take turns on the one device, and share one
// table in place of gathering it.

#include <cmath>

#include <fmt/core.h>

#include "check/selftest/calls.hpp"

namespace millrace::checks {
namespace {

/// One call of a primitive, on a rank's part of the buffers.
struct Turn {
  core::NormShape shape;
  core::Half half;
  std::int64_t element;    ///< Where its rows start in the tensors,
  std::int64_t statistic;  ///< and its pieces in "mean" and "inverse_deviation".
};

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

std::string describe(const core::NormShape& shape) {
  const core::Runs& runs = shape.runs;
  return fmt::format("{}x{}", shape.positions, shape.channels) +
         (runs.rows == 1 ? ""
                         : fmt::format(", {} rows in runs of {} on {} ranks", runs.rows,
                                       runs.length, runs.ranks));
}

void fill_common(Call& call, const core::NormShape& shape) {
  // Some scales are negative, which turns the ReLU's mask around.
  call.floats("scale", Role::input, shape.channels, 0.75);
  call.floats("shift", Role::input, shape.channels, 0.25, 0.25);
  if (shape.runs.ranks > 1) {
    call.output("table", 2 * shape.runs.ranks * shape.runs.most_pieces() * shape.channels,
                DType::float32);
    call.unpack = [](Buffers& buffers) { buffers.erase("table"); };
  }
}

/// Gives the statistics of x. Where rounding could then decide a mask that is computed from x, a
/// zero gradient makes the mask irrelevant.
void fill_statistics(Call& call, const core::NormShape& shape, bool computes_mask) {
  const Values& x = call.values("x");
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
        if (computes_mask && std::abs((x[i] - mean) * gain + shift) < 1e-4) {
          call.values("term1")[i] = call.has("term2") ? -call.values("term2")[i] : 0;
        }
      }
    }
  }
  call.set("mean", Role::input, DType::float32, means);
  call.set("inverse_deviation", Role::input, DType::float32, inverses);
}

}  // namespace

void fill(Call& call, const NormForwardCase& entry) {
  const core::NormShape shape{entry.positions, entry.channels, entry.runs};
  const std::int64_t count = entry.runs.rows * entry.positions * entry.channels;
  call.detail = fmt::format("{}, mean {}{}{}{}{}", describe(shape), entry.input_mean,
                            option(entry.mode == Mode::recompute, "recompute"),
                            option(entry.mode == Mode::evaluate, "evaluate"),
                            option(entry.relu, "ReLU"), option(entry.residual, "residual"));
  // The mean is rounded to fp32. A variance from raw squares would err by the square of this ratio.
  call.tolerance = kShortSum + entry.input_mean * 0x1p-23;
  call.input("x", count, entry.input_mean, 1.5);
  if (entry.residual) {
    call.input("residual", count);
  }
  fill_common(call, shape);
  const Role running = entry.mode == Mode::train ? Role::updated : Role::input;
  call.floats("running_mean", running, entry.channels, 0.5, 0.25);
  call.floats("running_variance", running, entry.channels, 1, 0.125);
  if (entry.mode != Mode::evaluate || entry.frozen) {
    const std::int64_t size = std::ssize(runs_of_pieces(entry.runs)) * entry.channels;
    call.output("mean", size, DType::float32);
    call.output("inverse_deviation", size, DType::float32);
  }
  call.output("y", count);
  call.launch = [entry, turns = turns_of(shape)](core::Ops& ops, const Addresses& at) {
    for (const Turn& turn : turns) {
      // Any one rank must get the running statistics of all.
      const bool tracks = turn.shape.runs.rank == turn.shape.runs.ranks / 2;
      ops.run(core::BatchNormForward{.shape = turn.shape,
                                     .mode = tracks ? entry.mode : Mode::recompute,
                                     .relu = entry.relu,
                                     .momentum = kNormMomentum,
                                     .epsilon = kNormEpsilon,
                                     .x = at("x") + turn.element,
                                     .residual = at("residual") + turn.element,
                                     .scale = at("scale"),
                                     .shift = at("shift"),
                                     .running_mean = at("running_mean"),
                                     .running_variance = at("running_variance"),
                                     .mean = at("mean") + turn.statistic,
                                     .inverse_deviation = at("inverse_deviation") + turn.statistic,
                                     .y = at("y") + turn.element,
                                     .half = turn.half,
                                     .table = at("table")});
    }
  };
}

void fill(Call& call, const NormBackwardCase& entry) {
  const core::NormShape shape{entry.positions, entry.channels, entry.runs};
  const std::int64_t count = entry.runs.rows * entry.positions * entry.channels;
  call.detail = fmt::format("{}{}{}{}{}", describe(shape), option(entry.relu, "ReLU"),
                            option(entry.residual, "residual"),
                            option(entry.two_terms, "two terms"), option(entry.frozen, "frozen"));
  call.tolerance = kLongSum;
  call.terms(count, entry.two_terms);
  call.input("x", count, 0.5, 1.5);
  fill_common(call, shape);
  fill_statistics(call, shape, entry.relu && !entry.residual);
  if (entry.relu && entry.residual) {
    call.set("y", Role::input, call.activation(), integers("y", count, 2));
  }
  call.output("dx", count);
  if (entry.residual) {
    call.output("dresidual", count);
  }
  call.floats("dscale", Role::updated, entry.channels);
  call.floats("dshift", Role::updated, entry.channels);
  call.launch = [entry, turns = turns_of(shape)](core::Ops& ops, const Addresses& at) {
    for (const Turn& turn : turns) {
      ops.run(
          core::BatchNormBackward{.shape = turn.shape,
                                  .relu = entry.relu,
                                  .dy = {at("term1") + turn.element, at("term2") + turn.element},
                                  .x = at("x") + turn.element,
                                  .y = at("y") + turn.element,
                                  .scale = at("scale"),
                                  .shift = at("shift"),
                                  .mean = at("mean") + turn.statistic,
                                  .inverse_deviation = at("inverse_deviation") + turn.statistic,
                                  .dx = at("dx") + turn.element,
                                  .dresidual = at("dresidual") + turn.element,
                                  .dscale = at("dscale"),
                                  .dshift = at("dshift"),
                                  .frozen = entry.frozen,
                                  .half = turn.half,
                                  .table = at("table")});
    }
  };
}

}  // namespace millrace::checks
