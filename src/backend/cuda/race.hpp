#pragma once

#include <functional>
#include <vector>

#include "backend/cuda/device.hpp"

namespace millrace::cuda {

/// Times ways to do the same work on a stream, in graphs as a step would run them, and waits.
/// Returns 0 unless another is clearly faster.
[[nodiscard]] std::size_t race(CudaDevice& device, core::Stream& stream,
                               const std::vector<std::function<void()>>& ways);

}  // namespace millrace::cuda
