// Calls of convolutions, linear layers and their biases.

#include <fmt/core.h>

#include "check/selftest/calls.hpp"

namespace millrace::checks {
namespace {

/// TF32 keeps 11 significant bits of both factors, and may truncate.
constexpr double kTf32Product = 0x1p-9;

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

}  // namespace

void fill(Call& call, const ConvCase& entry) {
  const core::ConvShape& shape = entry.shape;
  call.detail =
      fmt::format("{} to {} channels", describe(shape.input, shape.window), shape.out_channels);
  const bool folded = entry.folding.height > 0;
  call.detail += option(folded, "folded") + option(shape.groups > 1, "grouped");
  const std::int64_t weights =
      folded ? shape.out_channels * entry.folding.row_elements() : shape.weight_elements();
  fill_product(call, entry.pass, {shape.input.elements(), weights, shape.output().elements()});
  if (call.precision == Precision::bf16 && entry.pass == core::PassKind::weight_gradient) {
    call.tolerance = kBfloat16Rounding;
  }
  call.prepare = [entry](core::Ops& ops) { ops.prepare_conv(entry.shape, entry.pass); };
  call.launch = [entry](core::Ops& ops, const Addresses& at) {
    ops.run(core::Convolution{entry.shape, entry.pass, at("first"), at("second"), at("result"),
                              entry.folding});
  };
}

void fill(Call& call, const NormalisedConvCase& entry) {
  const core::ConvShape& shape = entry.shape;
  call.detail =
      fmt::format("{} to {} channels{}{}", describe(shape.input, shape.window), shape.out_channels,
                  option(entry.relu, "ReLU"), option(entry.residual, "residual"));
  fill_product(call, core::PassKind::forward,
               {shape.input.elements(), shape.weight_elements(), shape.output().elements()});
  call.tolerance = call.precision == Precision::bf16 ? kBfloat16Rounding : call.tolerance;
  call.set("master", Role::input, DType::float32, call.values("second"));
  for (const char* name : {"scale", "shift", "running_mean"}) {
    call.floats(name, Role::input, shape.out_channels, 0.5);
  }
  call.floats("running_variance", Role::input, shape.out_channels, 64, 8);
  if (entry.residual) {
    call.input("residual", shape.output().elements());
  }
  call.output("folded_weights", shape.weight_elements());
  call.output("folded_bias", shape.out_channels);
  call.unpack = [](Buffers& buffers) {
    std::erase_if(buffers, [](const auto& buffer) { return buffer.first != "result"; });
  };
  call.prepare = [entry](core::Ops& ops) {
    ops.prepare_normalised_conv(entry.shape, {true, entry.residual, entry.relu});
  };
  call.launch = [entry](core::Ops& ops, const Addresses& at) {
    ops.run(core::NormalisedConvolution{entry.shape,
                                        entry.relu,
                                        {0, kNormEpsilon, at("first"), at("scale"), at("shift"),
                                         at("running_mean"), at("running_variance")},
                                        at("second"),
                                        at("master"),
                                        at("residual"),
                                        at("result"),
                                        at("folded_weights"),
                                        at("folded_bias")});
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

}  // namespace millrace::checks
