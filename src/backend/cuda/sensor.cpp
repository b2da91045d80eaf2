// NVML comes with the driver, and a toolkit may lack its header. So the library is loaded at run
// time, and the few calls and constants that are needed are declared here.

#include "backend/cuda/sensor.hpp"

#include <dlfcn.h>

#include <array>
#include <memory>

#include "backend/cuda/status.hpp"
#include "support/text.hpp"

namespace millrace::cuda {
namespace {

constexpr int kNvmlSuccess = 0;
constexpr int kNvmlFunctionNotFound = 13;
constexpr int kMultiprocessorClock = 1;
constexpr int kDieSensor = 0;
constexpr int kPcieSent = 0;
constexpr int kPcieReceived = 1;
constexpr double kBytesPerKilobyte = 1024;

struct NvmlTemperature {
  unsigned version = sizeof(NvmlTemperature) | 1U << 24U;
  int sensor = kDieSensor;
  int celsius = 0;
};

constexpr unsigned long long kIdleBit = 0x1;
/// The bits left out are settings: the application's clocks, and the display's.
constexpr std::array<std::pair<unsigned long long, const char*>, 6> kThrottleBits{{
    {0x4, "power cap"},
    {0x8, "hardware slowdown"},
    {0x10, "sync boost"},
    {0x20, "heat (software)"},
    {0x40, "heat (hardware)"},
    {0x80, "power brake"},
}};

/// One of NVML's counted initialisations.
class Nvml {
 public:
  // The code stays mapped, because NVML may leave threads behind.
  Nvml() : library_(::dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_NODELETE), ::dlclose) {
    if (!library_) {
      support::fail<DeviceError>(
          "NVML (libnvidia-ml.so.1) was not found; install the driver's utilities, or in a "
          "container add 'utility' to NVIDIA_DRIVER_CAPABILITIES");
    }
    if (const int status = call("nvmlInit_v2"); status != kNvmlSuccess) {
      support::fail<DeviceError>("NVML did not start (status {}); check it with nvidia-smi",
                                 status);
    }
  }
  Nvml(const Nvml&) = delete;
  Nvml& operator=(const Nvml&) = delete;
  ~Nvml() { call("nvmlShutdown"); }

  template <typename... Arguments>
  int call(const char* name, Arguments... arguments) {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(::dlsym(library_.get(), name));
    return function == nullptr ? kNvmlFunctionNotFound : function(arguments...);
  }

 private:
  std::unique_ptr<void, int (*)(void*)> library_;
};

std::optional<double> read_unsigned(Nvml& nvml, const char* name, void* gpu, int which,
                                    double unit = 1) {
  unsigned value = 0;
  if (nvml.call(name, gpu, which, &value) != kNvmlSuccess) {
    return std::nullopt;
  }
  return unit * value;
}

SensorSample take_sample(Nvml& nvml, void* gpu) {
  SensorSample sample;
  sample.clock_mhz = read_unsigned(nvml, "nvmlDeviceGetClockInfo", gpu, kMultiprocessorClock);
  if (NvmlTemperature temperature;
      nvml.call("nvmlDeviceGetTemperatureV", gpu, &temperature) == kNvmlSuccess) {
    sample.celsius = temperature.celsius;
  } else {
    sample.celsius = read_unsigned(nvml, "nvmlDeviceGetTemperature", gpu, kDieSensor);
  }
  if (unsigned long long bits = 0;
      nvml.call("nvmlDeviceGetCurrentClocksEventReasons", gpu, &bits) == kNvmlSuccess) {
    sample.idle = (bits & kIdleBit) != 0;
    sample.throttle_reasons.emplace();
    for (const auto& [bit, reason] : kThrottleBits) {
      if ((bits & bit) != 0) {
        sample.throttle_reasons->emplace_back(reason);
      }
    }
  }
  const char* const throughput = "nvmlDeviceGetPcieThroughput";
  sample.pcie_received = read_unsigned(nvml, throughput, gpu, kPcieReceived, kBytesPerKilobyte);
  sample.pcie_sent = read_unsigned(nvml, throughput, gpu, kPcieSent, kBytesPerKilobyte);
  return sample;
}

}  // namespace

Sensor open_sensor(int ordinal) {
  const auto nvml = std::make_shared<Nvml>();
  // NVML numbers the cards in its own order, and ignores CUDA_VISIBLE_DEVICES.
  std::array<char, 32> buffer{};
  check(cudaDeviceGetPCIBusId(buffer.data(), buffer.size(), ordinal), ordinal,
        "cudaDeviceGetPCIBusId");
  const char* const bus = buffer.data();
  void* gpu = nullptr;
  if (const int status = nvml->call("nvmlDeviceGetHandleByPciBusId_v2", bus, &gpu);
      status != kNvmlSuccess) {
    support::fail<DeviceError>("NVML finds no GPU at {} (status {}); check it with nvidia-smi", bus,
                               status);
  }
  return [nvml, gpu] { return take_sample(*nvml, gpu); };
}

}  // namespace millrace::cuda
