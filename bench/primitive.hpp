#pragma once

// Checking and timing one call of core::Ops, on the self-test's runner.

#include "bench/target.hpp"
#include "check/selftest/cases.hpp"

namespace millrace::bench {

/// Throws DeviceError unless the outputs agree with the tests' float64 reference.
void check_outputs(const checks::Case& entry, const checks::Call& call,
                   const checks::Buffers& outputs);

/// Checks the call, then samples its seconds: in a graph where the device has them, as in a step.
/// Without `workspace_bytes` it gets the runner's small default. On a GPU, a norm is also timed in
/// each variant, which must give the same bits.
[[nodiscard]] Measurement time_primitive(Target& target, const checks::Case& entry,
                                         checks::Call& call, std::int64_t workspace_bytes = 0);

/// Of a convolution or a linear layer, by its definition, whatever method the device uses.
[[nodiscard]] double product_flops(const checks::Case& entry);

}  // namespace millrace::bench
