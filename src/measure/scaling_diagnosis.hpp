#pragma once

#include <millrace/scaling.hpp>

namespace millrace::measuring {

/// What stands out in `run`, which has been compared with `one` and may be that run itself.
std::vector<ScalingFinding> diagnose_scaling(const ScalingRun& one, const ScalingRun& run);

}  // namespace millrace::measuring
