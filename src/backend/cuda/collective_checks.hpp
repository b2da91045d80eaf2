#pragma once

// What must hold before gradients are trusted to NCCL. Each check throws InvalidArgument. `devices`
// are this process's ranks, and `peers`, which may be null, holds the others.

#include <vector>

#include "backend/cuda/device.hpp"

namespace millrace::cuda {

/// Joint. No two ranks are on one GPU, or on MIG slices that NCCL cannot tell apart.
void require_distinct_gpus(const std::vector<CudaDevice*>& devices, core::Peers* peers);

/// Checks the link between each pair. NCCL chooses its own routes and cannot be told to avoid one,
/// so after a failure it must use none.
void require_sound_links(const std::vector<CudaDevice*>& devices);

/// Joint. Sums known values over whatever routes NCCL has chosen, those between processes too.
void require_right_sums(core::Collective& collective, const std::vector<CudaDevice*>& devices,
                        core::Peers* peers);

}  // namespace millrace::cuda
