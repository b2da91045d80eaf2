// Calls that work on each sample by itself: group norm, and multiplication by a shared factor.

#include <cmath>

#include <fmt/core.h>

#include "check/selftest/calls.hpp"

namespace millrace::checks {
namespace {

std::string describe_groups(const core::GroupShape& shape) {
  return fmt::format("{}x{}x{} in {} groups", shape.samples, shape.positions, shape.channels,
                     shape.groups);
}

/// Backward passes take the statistics as they are given, so these need not be those of x.
void draw_statistics(Call& call, const core::GroupShape& shape) {
  call.floats("mean", Role::input, shape.samples * shape.groups, 0.5, 0.25);
  call.floats("inverse_deviation", Role::input, shape.samples * shape.groups, 1, 0.125);
}

}  // namespace

void fill(Call& call, const FactorCase& entry) {
  const core::GroupShape& shape = entry.shape;
  call.detail =
      fmt::format("{}, factor of kind {}", describe_groups(shape), static_cast<int>(entry.factor));
  call.input("x", shape.elements(), 0.5);
  if (entry.sums) {
    call.tolerance = kLongSum;
    call.input("dy", shape.elements(), 0.5);
    if (entry.factor == Factor::sample) {
      call.output("by_sample", shape.samples * shape.channels);
    } else {
      call.floats("by_channel", Role::updated, shape.channels);
    }
    if (entry.factor == Factor::channel_of_normalised) {
      draw_statistics(call, shape);
    }
    call.launch = [shape](core::Ops& ops, const Addresses& at) {
      ops.run(core::ProductSums{shape, at("dy"), at("x"), at("by_sample"), at("by_channel"),
                                at("mean"), at("inverse_deviation")});
    };
    return;
  }
  call.tolerance = kFewOperations;
  call.output("y", shape.elements());
  if (entry.factor == Factor::element) {
    call.input("by_element", shape.elements());
  } else if (entry.factor == Factor::sample) {
    call.input("by_sample", shape.samples * shape.channels);
  } else {
    call.floats("by_channel", Role::input, shape.channels);
  }
  call.launch = [shape](core::Ops& ops, const Addresses& at) {
    ops.run(core::Multiply{shape, at("x"), at("y"), at("by_element"), at("by_sample"),
                           at("by_channel")});
  };
}

void fill(Call& call, const GroupNormCase& entry) {
  const core::GroupShape& shape = entry.shape;
  call.detail = fmt::format("{}, mean {}{}", describe_groups(shape), entry.input_mean,
                            option(entry.affine, "affine"));
  call.tolerance = kLongSum + entry.input_mean * 0x1p-23;  // The mean is rounded to fp32.
  call.input("x", shape.elements(), entry.input_mean, 1.5);
  call.output("result", shape.elements());
  if (entry.affine) {
    call.floats("scale", Role::input, shape.channels, 0.75);
    call.floats("shift", Role::input, shape.channels, 0.25, 0.25);
  }
  if (entry.backward) {
    call.input("dy", shape.elements());
    draw_statistics(call, shape);
  } else if (entry.affine) {
    call.output("mean", shape.samples * shape.groups, DType::float32);
    call.output("inverse_deviation", shape.samples * shape.groups, DType::float32);
  }
  call.launch = [shape](core::Ops& ops, const Addresses& at) {
    ops.run(core::GroupNorm{shape, kNormEpsilon, at("x"), at("dy"), at("scale"), at("shift"),
                            at("mean"), at("inverse_deviation"), at("result")});
  };
}

}  // namespace millrace::checks
