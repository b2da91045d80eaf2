#pragma once

#include "backend/cuda/device.hpp"
#include "kernels/cuda/launchers.hpp"

namespace millrace::cuda {

/// The variant that runs a norm's pass fastest on this GPU. Unless the cache knows it, those that
/// can win are run on noise, compared and timed, which waits. One whose bits differ from the
/// first's is passed over with a warning.
[[nodiscard]] core::NormVariant choose_norm_variant(CudaDevice& device, core::Stream& stream,
                                                    const kernels::Queue& queue,
                                                    const core::NormProblem& problem,
                                                    AutotuneCache& cache);

}  // namespace millrace::cuda
