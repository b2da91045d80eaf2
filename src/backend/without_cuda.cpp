// Takes the CUDA backend's place in a build that lacks it, so that a GPU never goes unmentioned.

#include "backend/cuda/cuda.hpp"
#include "backend/cuda/sensor.hpp"
#include "backend/device_list.hpp"
#include "support/text.hpp"

namespace millrace::cuda {
namespace {

constexpr const char* kNotBuilt =
    "this build has no CUDA backend (" MILLRACE_CUDA_MISSING
    "); build again with the CUDA 13 toolkit, cuDNN 9, NCCL and -DMILLRACE_CUDA=ON";

}  // namespace

std::vector<DeviceInfo> describe() {
  return backend::driver_gpus("/proc/driver/nvidia/gpus", kNotBuilt);
}

std::vector<std::shared_ptr<core::Device>> open(const std::vector<int>& ordinals,
                                                const DeviceOptions& /*options*/) {
  support::fail("cuda:{} cannot be opened: {}, or use cpu:0", ordinals.front(), kNotBuilt);
}

Sensor open_sensor(int /*ordinal*/) {
  throw DeviceError(kNotBuilt);
}

}  // namespace millrace::cuda
