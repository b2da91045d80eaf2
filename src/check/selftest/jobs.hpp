#pragma once

// Each overload gives a job, whose precision is set, the data and the call of one case.

#include "check/selftest/cases.hpp"

namespace millrace::checks {

void fill(Job& job, const ConvCase& entry);
void fill(Job& job, const LinearCase& entry);
void fill(Job& job, const BiasCase& entry);
void fill(Job& job, const NormForwardCase& entry);
void fill(Job& job, const NormBackwardCase& entry);
void fill(Job& job, const SumCase& entry);
void fill(Job& job, const PoolCase& entry);
void fill(Job& job, const UpsampleCase& entry);
void fill(Job& job, const TransposeCase& entry);
void fill(Job& job, const core::ColumnCopy& entry);
void fill(Job& job, const core::InputConversion& entry);
void fill(Job& job, const DropoutCase& entry);
void fill(Job& job, const LossCase& entry);
void fill(Job& job, const SquaresCase& entry);
void fill(Job& job, const TotalCase& entry);
void fill(Job& job, const UpdateCase& entry);

/// "2x9x9x16, window 3x3, stride 2x2, padding 1x1", for a job's detail.
std::string describe(const core::ImageShape& image, const core::Window& window);

/// ", word" if `present`, for a job's detail.
inline std::string option(bool present, const char* word) {
  return present ? std::string(", ") + word : "";
}

}  // namespace millrace::checks
