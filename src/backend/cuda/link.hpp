#pragma once

#include "backend/cuda/device.hpp"

namespace millrace::cuda {

enum class Route : std::uint8_t { direct, through_host, around_corrupt_link };

/// Prepares copies between two GPUs: direct ones if `direct` is set and the link proves sound, else
/// through the host. Peer access belongs to the whole process, so it never turns off what it did
/// not just turn on. Waits. Throws DeviceError if no route delivers the right bytes.
Route open_link(CudaDevice& first, CudaDevice& second, bool direct);

}  // namespace millrace::cuda
