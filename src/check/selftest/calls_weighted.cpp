// Calls of the layers that have parameters.

#include <cmath>

#include <fmt/core.h>

#include "check/selftest/calls.hpp"

namespace millrace::checks {
namespace {

/// TF32 keeps 11 significant bits of both factors, and may truncate.
constexpr double kTf32Product = 0x1p-9;
/// A pass through bfloat16 scratch memory.
constexpr double kBfloat16Rounding = 0x1p-8;

struct ProductSizes {
  std::int64_t x;
  std::int64_t w;
  std::int64_t y;
};

void fill_product(Call& call, core::PassKind pass, const ProductSizes& sizes) {
  call.tolerance = call.precision == Precision::tf32 ? kTf32Product : kLongSum;
  call.input("first", pass == core::PassKind::input_gradient ? sizes.y : sizes.x);
  if (pass == core::PassKind::weight_gradient) {
    call.input("second", sizes.y);
    call.floats("result", Role::updated, sizes.w);
  } else {
    call.input("second", sizes.w);
    call.output("result", pass == core::PassKind::forward ? sizes.y : sizes.x);
  }
}

void fill_affine(Call& call, std::int64_t channels) {
  // Some scales are negative, which turns the ReLU's mask around.
  call.floats("scale", Role::input, channels, 0.75);
  call.floats("shift", Role::input, channels, 0.25, 0.25);
}

void fill_statistics(Call& call, std::int64_t positions, std::int64_t channels) {
  const Values& x = call.values("x");
  const auto count = static_cast<double>(positions);
  Values mean(channels);
  Values inverse(channels);
  for (std::int64_t c = 0; c < channels; ++c) {
    double squares = 0;
    for (std::int64_t i = c; i < std::ssize(x); i += channels) {
      mean[c] += x[i] / count;
      squares += x[i] * x[i] / count;
    }
    inverse[c] = 1 / std::sqrt(squares - mean[c] * mean[c] + kNormEpsilon);
  }
  call.set("mean", Role::input, DType::float32, mean);
  call.set("inverse_deviation", Role::input, DType::float32, inverse);
}

/// Where rounding could decide the ReLU's mask, a zero gradient makes the mask irrelevant.
void silence_borderline(Call& call, std::int64_t channels) {
  const Values& x = call.values("x");
  const Values& mean = call.values("mean");
  const Values& inverse = call.values("inverse_deviation");
  const Values& scale = call.values("scale");
  const Values& shift = call.values("shift");
  for (std::int64_t i = 0; i < std::ssize(x); ++i) {
    const std::int64_t c = i % channels;
    if (std::abs((x[i] - mean[c]) * inverse[c] * scale[c] + shift[c]) < 1e-4) {
      call.values("term1")[i] = call.has("term2") ? -call.values("term2")[i] : 0;
    }
  }
}

}  // namespace

void fill(Call& call, const ConvCase& entry) {
  const core::ConvShape& shape = entry.shape;
  call.detail =
      fmt::format("{} to {} channels", describe(shape.input, shape.window), shape.out_channels);
  fill_product(call, entry.pass,
               {shape.input.elements(), shape.weight_elements(), shape.output().elements()});
  if (call.precision == Precision::bf16 && entry.pass == core::PassKind::weight_gradient) {
    call.tolerance = kBfloat16Rounding;
  }
  call.prepare = [entry](core::Ops& ops) { ops.prepare_conv(entry.shape, entry.pass); };
  call.launch = [entry](core::Ops& ops, const Addresses& at) {
    ops.run(core::Convolution{entry.shape, entry.pass, at("first"), at("second"), at("result")});
  };
}

void fill(Call& call, const LinearCase& entry) {
  const auto [rows, inputs, outputs] = entry.shape;
  call.detail = fmt::format("{} rows, {} to {} features", rows, inputs, outputs);
  fill_product(call, entry.pass, {rows * inputs, outputs * inputs, rows * outputs});
  call.launch = [entry](core::Ops& ops, const Addresses& at) {
    ops.run(core::Linear{entry.shape, entry.pass, at("first"), at("second"), at("result")});
  };
}

void fill(Call& call, const BiasCase& entry) {
  const std::int64_t count = entry.positions * entry.channels;
  call.detail = fmt::format("{}x{}", entry.positions, entry.channels);
  if (entry.backward) {
    call.tolerance = kShortSum;
    call.input("dy", count, 0.25);
    call.floats("dbias", Role::updated, entry.channels);
    call.launch = [entry](core::Ops& ops, const Addresses& at) {
      ops.run(core::BiasGradient{entry.positions, entry.channels, at("dy"), at("dbias")});
    };
    return;
  }
  call.tolerance = kFewOperations;
  call.floats("bias", Role::input, entry.channels);
  call.set("y", Role::updated, call.activation(), normal("y", count));
  call.launch = [entry](core::Ops& ops, const Addresses& at) {
    ops.run(core::AddBias{entry.positions, entry.channels, at("bias"), at("y")});
  };
}

void fill(Call& call, const NormForwardCase& entry) {
  const std::int64_t count = entry.positions * entry.channels;
  call.detail = fmt::format("{}x{}, mean {}{}{}{}{}", entry.positions, entry.channels,
                            entry.input_mean, option(entry.mode == Mode::recompute, "recompute"),
                            option(entry.mode == Mode::evaluate, "evaluate"),
                            option(entry.relu, "ReLU"), option(entry.residual, "residual"));
  // The mean is rounded to fp32. A variance from raw squares would err by the square of this ratio.
  call.tolerance = kShortSum + entry.input_mean * 0x1p-23;
  call.input("x", count, entry.input_mean, 1.5);
  if (entry.residual) {
    call.input("residual", count);
  }
  fill_affine(call, entry.channels);
  const Role running = entry.mode == Mode::train ? Role::updated : Role::input;
  call.floats("running_mean", running, entry.channels, 0.5, 0.25);
  call.floats("running_variance", running, entry.channels, 1, 0.125);
  if (entry.mode != Mode::evaluate) {
    call.output("mean", entry.channels, DType::float32);
    call.output("inverse_deviation", entry.channels, DType::float32);
  }
  call.output("y", count);
  call.launch = [entry](core::Ops& ops, const Addresses& at) {
    ops.run(core::BatchNormForward{.positions = entry.positions,
                                   .channels = entry.channels,
                                   .mode = entry.mode,
                                   .relu = entry.relu,
                                   .momentum = kNormMomentum,
                                   .epsilon = kNormEpsilon,
                                   .x = at("x"),
                                   .residual = at("residual"),
                                   .scale = at("scale"),
                                   .shift = at("shift"),
                                   .running_mean = at("running_mean"),
                                   .running_variance = at("running_variance"),
                                   .mean = at("mean"),
                                   .inverse_deviation = at("inverse_deviation"),
                                   .y = at("y")});
  };
}

void fill(Call& call, const NormBackwardCase& entry) {
  const std::int64_t count = entry.positions * entry.channels;
  call.detail =
      fmt::format("{}x{}{}{}{}", entry.positions, entry.channels, option(entry.relu, "ReLU"),
                  option(entry.residual, "residual"), option(entry.two_terms, "two terms"));
  call.tolerance = kLongSum;
  call.terms(count, entry.two_terms);
  call.input("x", count, 0.5, 1.5);
  fill_affine(call, entry.channels);
  fill_statistics(call, entry.positions, entry.channels);
  if (entry.relu && entry.residual) {
    call.set("y", Role::input, call.activation(), integers("y", count, 2));
  } else if (entry.relu) {
    silence_borderline(call, entry.channels);
  }
  call.output("dx", count);
  if (entry.residual) {
    call.output("dresidual", count);
  }
  call.floats("dscale", Role::updated, entry.channels);
  call.floats("dshift", Role::updated, entry.channels);
  call.launch = [entry](core::Ops& ops, const Addresses& at) {
    ops.run(core::BatchNormBackward{.positions = entry.positions,
                                    .channels = entry.channels,
                                    .relu = entry.relu,
                                    .dy = at.terms(),
                                    .x = at("x"),
                                    .y = at("y"),
                                    .scale = at("scale"),
                                    .shift = at("shift"),
                                    .mean = at("mean"),
                                    .inverse_deviation = at("inverse_deviation"),
                                    .dx = at("dx"),
                                    .dresidual = at("dresidual"),
                                    .dscale = at("dscale"),
                                    .dshift = at("dshift")});
  };
}

}  // namespace millrace::checks
