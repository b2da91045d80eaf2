#pragma once

// The primitives in float64, as plain loops over their definitions. They share no code with any
// backend.

#include <map>
#include <string>

#include "check/selftest/cases.hpp"

namespace millrace::test {

using Expected = std::map<std::string, checks::Values>;

/// What the job of a case should write, by buffer.
Expected reference(const checks::Case& any, const checks::Job& job);

Expected expect(const checks::LossCase& entry, const checks::Job& job);
Expected expect(const checks::SquaresCase& entry, const checks::Job& job);
Expected expect(const checks::TotalCase& entry, const checks::Job& job);
Expected expect(const checks::UpdateCase& entry, const checks::Job& job);

}  // namespace millrace::test
