#pragma once

// A GPU's sensors, through NVML. Nothing here creates a context.

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace millrace::cuda {

/// What the GPU did not answer is absent.
struct SensorSample {
  std::optional<double> clock_mhz;
  std::optional<double> celsius;
  bool idle = false;
  std::optional<std::vector<std::string>> throttle_reasons;
  std::optional<double> pcie_received;  ///< Bytes per second, like `pcie_sent`.
  std::optional<double> pcie_sent;
};

/// Blocks for some 40 ms, in which the driver counts PCIe traffic. Any thread may call it.
using Sensor = std::function<SensorSample()>;

/// Throws DeviceError, with the cause, if NVML is missing or does not know the GPU.
Sensor open_sensor(int ordinal);

}  // namespace millrace::cuda
