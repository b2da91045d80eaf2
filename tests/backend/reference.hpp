#pragma once

// The primitives in float64, as plain loops over their definitions. They share no code with any
// backend.

#include <map>
#include <string>

#include "check/selftest/cases.hpp"

namespace millrace::test {

using Expected = std::map<std::string, checks::Values>;

/// What the call of a case should write, by buffer.
Expected reference(const checks::Case& any, const checks::Call& call);

double apply(Activation function, double x);
/// By central differences. At a kink it is that of the flatter side, as in PyTorch.
double slope(Activation function, double x);

Expected expect(const checks::PointwiseCase& entry, const checks::Call& call);
Expected expect(const checks::FactorCase& entry, const checks::Call& call);
Expected expect(const checks::GroupNormCase& entry, const checks::Call& call);
Expected expect(const checks::NormForwardCase& entry, const checks::Call& call);
Expected expect(const checks::NormBackwardCase& entry, const checks::Call& call);
Expected expect(const checks::LossCase& entry, const checks::Call& call);
Expected expect(const checks::SquaresCase& entry, const checks::Call& call);
Expected expect(const checks::TotalCase& entry, const checks::Call& call);
Expected expect(const checks::UpdateCase& entry, const checks::Call& call);

}  // namespace millrace::test
