#include <millrace/processes.hpp>

#include "backend/cpu/cpu.hpp"
#include "backend/cuda/cuda.hpp"

namespace millrace {

std::vector<DeviceInfo> list_devices() {
  std::vector<DeviceInfo> devices = cuda::describe();
  devices.push_back(cpu::describe());
  return devices;
}

Devices open_devices(const std::string& list, const DeviceOptions& options) {
  return Processes().open_devices(list, options);
}

std::string default_devices(int count, const WarningHandler& on_warning) {
  return Processes().default_devices(count, on_warning);
}

}  // namespace millrace
