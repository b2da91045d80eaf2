#pragma once

// Which GPUs there are, and whether they can be used. Nothing here creates a context.

#include <filesystem>
#include <string>
#include <vector>

#include <millrace/device.hpp>

namespace millrace::cuda {

struct Gpu {
  DeviceInfo info;
  int ordinal = 0;
  int capability = 0;  ///< 90 for sm_90.
  int multiprocessors = 0;
  std::int64_t l2_bytes = 0;
  std::string bus_id;  ///< The MIG slices of one card share it.
};

/// Throws InvalidArgument if that GPU is missing or unusable.
Gpu find_usable_gpu(int ordinal);

/// Whether code for `architectures`, in CMake's spelling with spaces between, runs on a GPU.
bool has_kernel_image(const std::string& architectures, int capability);

/// The models that the kernel's driver lists in a folder like /proc/driver/nvidia/gpus.
std::vector<std::string> listed_models(const std::filesystem::path& folder);

}  // namespace millrace::cuda
