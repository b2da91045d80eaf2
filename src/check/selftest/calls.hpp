#pragma once

// Each overload fills in a call's data and launch for one case. Its precision is already set.

#include "check/selftest/cases.hpp"

namespace millrace::checks {

void fill(Call& call, const ConvCase& entry);
void fill(Call& call, const NormalisedConvCase& entry);
void fill(Call& call, const LinearCase& entry);
void fill(Call& call, const BiasCase& entry);
void fill(Call& call, const NormForwardCase& entry);
void fill(Call& call, const NormBackwardCase& entry);
void fill(Call& call, const SumCase& entry);
void fill(Call& call, const PointwiseCase& entry);
void fill(Call& call, const FactorCase& entry);
void fill(Call& call, const GroupNormCase& entry);
void fill(Call& call, const core::Resample& entry);
void fill(Call& call, const PoolCase& entry);
void fill(Call& call, const UpsampleCase& entry);
void fill(Call& call, const TransposeCase& entry);
void fill(Call& call, const core::ColumnCopy& entry);
void fill(Call& call, const core::InputConversion& entry);
void fill(Call& call, const DropoutCase& entry);
void fill(Call& call, const LossCase& entry);
void fill(Call& call, const SquaresCase& entry);
void fill(Call& call, const TotalCase& entry);
void fill(Call& call, const UpdateCase& entry);

/// "2x9x9x16, window 3x3, stride 2x2, padding 1x1", for a call's detail.
std::string describe(const core::ImageShape& image, const core::Window& window);

/// Winners that max pooling could have found.
Values draw_winners(const core::PoolShape& shape);

/// ", word" if `present`, for a call's detail.
inline std::string option(bool present, const char* word) {
  return present ? std::string(", ") + word : "";
}

}  // namespace millrace::checks
