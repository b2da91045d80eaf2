#pragma once

#include <memory>
#include <vector>

#include "core/peers.hpp"

namespace millrace::cpu {

/// The processor as one device with all the allowed cores.
DeviceInfo describe();

/// One entry for each ordinal. Equal ordinals share a device. Processes on a host divide its cores.
std::vector<std::shared_ptr<core::Device>> open(const std::vector<int>& ordinals,
                                                const DeviceOptions& options,
                                                const core::Locality& locality = {});

/// One process's part of what the affinity mask and the cgroup's quota allow: at least 1.
int usable_cores(const core::Locality& locality);

}  // namespace millrace::cpu
