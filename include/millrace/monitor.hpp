#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <millrace/device.hpp>

namespace millrace {

namespace backend {
class Sampler;
}

/// What a GPU's sensors showed over some time. A value that could not be read is absent, never 0.
struct GpuReadings {
  std::string problem{};  ///< Why there are no readings at all. Empty otherwise.
  std::optional<double> mean_clock_mhz{};
  std::optional<double> lowest_clock_mhz{};  ///< While it was not idle.
  std::optional<double> highest_celsius{};
  /// Of the samples. Neither idling nor a clock that was set by hand is throttling.
  std::optional<double> throttled_share{};
  std::vector<std::string> throttle_reasons{};
  /// Mean bytes per second over PCIe, from every process that uses the GPU.
  std::optional<double> pcie_received{};
  std::optional<double> pcie_sent{};
};

/// Samples each GPU through NVML, about ten times a second, on threads of its own. NVML is loaded
/// at run time, and its absence is no error.
class GpuMonitor {
 public:
  explicit GpuMonitor(const Devices& devices);
  GpuMonitor(GpuMonitor&& other) noexcept;
  GpuMonitor& operator=(GpuMonitor&& other) noexcept;
  ~GpuMonitor();

  /// Ends the sampling, after at least one sample. Gives one entry for each of the list.
  [[nodiscard]] std::vector<GpuReadings> stop();

 private:
  std::vector<std::shared_ptr<backend::Sampler>> samplers_;
};

}  // namespace millrace
