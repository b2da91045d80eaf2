// Jobs of the layers that have parameters.

#include <cmath>

#include <fmt/core.h>

#include "check/selftest/jobs.hpp"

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

/// Names the buffers "first", "second" and "result", as every pass takes them in that order.
void fill_product(Job& job, core::ConvPass pass, const ProductSizes& sizes) {
  job.tolerance = job.precision == Precision::tf32 ? kTf32Product : kLongSum;
  job.input("first", pass == core::ConvPass::input_gradient ? sizes.y : sizes.x);
  if (pass == core::ConvPass::weight_gradient) {
    job.input("second", sizes.y);
    job.floats("result", Role::updated, sizes.w);
  } else {
    job.input("second", sizes.w);
    job.output("result", pass == core::ConvPass::forward ? sizes.y : sizes.x);
  }
}

void fill_affine(Job& job, std::int64_t channels) {
  // Some scales are negative, which turns the ReLU's mask around.
  job.floats("scale", Role::input, channels, 0.75);
  job.floats("shift", Role::input, channels, 0.25, 0.25);
}

void fill_statistics(Job& job, std::int64_t positions, std::int64_t channels) {
  const Values& x = job.values("x");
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
  job.set("mean", Role::input, DType::float32, mean);
  job.set("inverse_deviation", Role::input, DType::float32, inverse);
}

/// Where rounding could decide the ReLU's mask, a zero gradient makes the mask irrelevant.
void silence_borderline(Job& job, std::int64_t channels) {
  const Values& x = job.values("x");
  const Values& mean = job.values("mean");
  const Values& inverse = job.values("inverse_deviation");
  const Values& scale = job.values("scale");
  const Values& shift = job.values("shift");
  for (std::int64_t i = 0; i < std::ssize(x); ++i) {
    const std::int64_t c = i % channels;
    if (std::abs((x[i] - mean[c]) * inverse[c] * scale[c] + shift[c]) < 1e-4) {
      job.values("term1")[i] = job.has("term2") ? -job.values("term2")[i] : 0;
    }
  }
}

}  // namespace

void fill(Job& job, const ConvCase& entry) {
  const core::ConvShape& shape = entry.shape;
  job.detail =
      fmt::format("{} to {} channels", describe(shape.input, shape.window), shape.out_channels);
  fill_product(job, entry.pass,
               {shape.input.elements(), shape.weight_elements(), shape.output().elements()});
  if (job.precision == Precision::bf16 && entry.pass == core::ConvPass::weight_gradient) {
    job.tolerance = kBfloat16Rounding;
  }
  job.prepare = [entry](core::Ops& ops) { ops.prepare_conv(entry.shape, entry.pass); };
  job.launch = [entry](core::Ops& ops, const Addresses& at) {
    if (entry.pass == core::ConvPass::forward) {
      ops.conv_forward(entry.shape, at.get("first"), at.get("second"), at.get("result"));
    } else if (entry.pass == core::ConvPass::input_gradient) {
      ops.conv_input_gradient(entry.shape, at.get("first"), at.get("second"), at.get("result"));
    } else {
      ops.conv_weight_gradient(entry.shape, at.get("first"), at.get("second"),
                               at.get<float>("result"));
    }
  };
}

void fill(Job& job, const LinearCase& entry) {
  const auto [rows, inputs, outputs] = entry.shape;
  job.detail = fmt::format("{} rows, {} to {} features", rows, inputs, outputs);
  fill_product(job, entry.pass, {rows * inputs, outputs * inputs, rows * outputs});
  job.launch = [entry](core::Ops& ops, const Addresses& at) {
    if (entry.pass == core::ConvPass::forward) {
      ops.linear_forward(entry.shape, at.get("first"), at.get("second"), at.get("result"));
    } else if (entry.pass == core::ConvPass::input_gradient) {
      ops.linear_input_gradient(entry.shape, at.get("first"), at.get("second"), at.get("result"));
    } else {
      ops.linear_weight_gradient(entry.shape, at.get("first"), at.get("second"),
                                 at.get<float>("result"));
    }
  };
}

void fill(Job& job, const BiasCase& entry) {
  const std::int64_t count = entry.positions * entry.channels;
  job.detail = fmt::format("{}x{}", entry.positions, entry.channels);
  if (entry.backward) {
    job.tolerance = kShortSum;
    job.input("dy", count, 0.25);
    job.floats("dbias", Role::updated, entry.channels);
    job.launch = [entry](core::Ops& ops, const Addresses& at) {
      ops.bias_gradient(entry.positions, entry.channels, at.get("dy"), at.get<float>("dbias"));
    };
    return;
  }
  job.tolerance = kFewOperations;
  job.floats("bias", Role::input, entry.channels);
  job.set("y", Role::updated, job.activation(), normal("y", count));
  job.launch = [entry](core::Ops& ops, const Addresses& at) {
    ops.add_bias(entry.positions, entry.channels, at.get<float>("bias"), at.get("y"));
  };
}

void fill(Job& job, const NormForwardCase& entry) {
  const std::int64_t count = entry.positions * entry.channels;
  job.detail =
      fmt::format("{}x{}, mean {}{}{}{}{}", entry.positions, entry.channels, entry.input_mean,
                  option(entry.mode == core::Mode::recompute, "recompute"),
                  option(entry.mode == core::Mode::evaluate, "evaluate"),
                  option(entry.relu, "ReLU"), option(entry.residual, "residual"));
  // The mean is rounded to fp32. A variance from raw squares would err by the square of this ratio.
  job.tolerance = kShortSum + entry.input_mean * 0x1p-23;
  job.input("x", count, entry.input_mean, 1.5);
  if (entry.residual) {
    job.input("residual", count);
  }
  fill_affine(job, entry.channels);
  const Role running = entry.mode == core::Mode::train ? Role::updated : Role::input;
  job.floats("running_mean", running, entry.channels, 0.5, 0.25);
  job.floats("running_variance", running, entry.channels, 1, 0.125);
  if (entry.mode != core::Mode::evaluate) {
    job.output("mean", entry.channels, DType::float32);
    job.output("inverse_deviation", entry.channels, DType::float32);
  }
  job.output("y", count);
  job.launch = [entry](core::Ops& ops, const Addresses& at) {
    ops.batch_norm_forward({.positions = entry.positions,
                            .channels = entry.channels,
                            .mode = entry.mode,
                            .relu = entry.relu,
                            .momentum = kNormMomentum,
                            .epsilon = kNormEpsilon,
                            .x = at.get("x"),
                            .residual = at.get("residual"),
                            .scale = at.get<float>("scale"),
                            .shift = at.get<float>("shift"),
                            .running_mean = at.get<float>("running_mean"),
                            .running_variance = at.get<float>("running_variance"),
                            .mean = at.get<float>("mean"),
                            .inverse_deviation = at.get<float>("inverse_deviation"),
                            .y = at.get("y")});
  };
}

void fill(Job& job, const NormBackwardCase& entry) {
  const std::int64_t count = entry.positions * entry.channels;
  job.detail =
      fmt::format("{}x{}{}{}{}", entry.positions, entry.channels, option(entry.relu, "ReLU"),
                  option(entry.residual, "residual"), option(entry.two_terms, "two terms"));
  job.tolerance = kLongSum;
  job.terms(count, entry.two_terms);
  job.input("x", count, 0.5, 1.5);
  fill_affine(job, entry.channels);
  fill_statistics(job, entry.positions, entry.channels);
  if (entry.relu && entry.residual) {
    job.set("y", Role::input, job.activation(), integers("y", count, 2));
  } else if (entry.relu) {
    silence_borderline(job, entry.channels);
  }
  job.output("dx", count);
  if (entry.residual) {
    job.output("dresidual", count);
  }
  job.floats("dscale", Role::updated, entry.channels);
  job.floats("dshift", Role::updated, entry.channels);
  job.launch = [entry](core::Ops& ops, const Addresses& at) {
    ops.batch_norm_backward({.positions = entry.positions,
                             .channels = entry.channels,
                             .relu = entry.relu,
                             .dy = at.terms(),
                             .x = at.get("x"),
                             .y = at.get("y"),
                             .scale = at.get<float>("scale"),
                             .shift = at.get<float>("shift"),
                             .mean = at.get<float>("mean"),
                             .inverse_deviation = at.get<float>("inverse_deviation"),
                             .dx = at.get("dx"),
                             .dresidual = at.get("dresidual"),
                             .dscale = at.get<float>("dscale"),
                             .dshift = at.get<float>("dshift")});
  };
}

}  // namespace millrace::checks
