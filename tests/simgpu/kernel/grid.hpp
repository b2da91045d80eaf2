#pragma once

#include <cstdint>
#include <string>

#include "simgpu/kernel/kernel.hpp"

namespace simgpu {

struct KernelFault {
  cudaError_t status = cudaSuccess;
  std::string what;
};

/// Runs every thread of a launch, or of its first block, in an order drawn from the seed, up to the
/// first fault.
[[nodiscard]] KernelFault run_grid(const Launch& launch, std::uint64_t seed, bool first_block);

/// From a thread of the running kernel. No further block starts.
void raise_fault(cudaError_t status, const std::string& what);

}  // namespace simgpu
