#pragma once

// Device lists as text. Nothing here opens a device.

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "core/peers.hpp"

namespace millrace::backend {

enum class DeviceKind : std::uint8_t { cpu, cuda };

struct DeviceList {
  DeviceKind kind = DeviceKind::cpu;
  std::vector<int> ordinals;
};

/// Ignores case and spaces. A kind alone means its ordinal 0. Throws InvalidArgument.
DeviceList parse_device_list(const std::string& text);

/// `default_devices` on a machine with these GPUs.
std::string choose_devices(const std::vector<DeviceInfo>& gpus, int count,
                           const WarningHandler& on_warning);

/// Given the UUIDs of the usable GPUs that each process sees, returns those that each takes. No GPU
/// is taken twice, and all processes that see any get as many, which is none if there are too few.
/// Processes that see the same GPUs get runs of neighbours.
std::vector<std::vector<std::string>> assign_gpus(
    const std::vector<std::vector<std::string>>& seen);

/// Keeps the unusable GPUs, and those that the process was assigned. Throws InvalidArgument if it
/// sees usable ones but got none.
std::vector<DeviceInfo> own_gpus(std::vector<DeviceInfo> gpus, const core::Locality& locality);

/// The GPUs that the kernel's driver lists in `folder`, each unusable because of `problem`.
std::vector<DeviceInfo> driver_gpus(const std::filesystem::path& folder,
                                    const std::string& problem);

}  // namespace millrace::backend
