#include "backend/cuda/inventory.hpp"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <sstream>

#include "backend/cuda/context.hpp"
#include "backend/cuda/cuda.hpp"
#include "kernels/cuda/launchers.hpp"
#include "support/text.hpp"

namespace millrace::cuda {
namespace {

constexpr int kOldestCapability = 75;
constexpr int kTensorFloatCapability = 80;
constexpr const char* kUnknownModel = "NVIDIA GPU";

struct Census {
  int count = 0;
  std::string problem;  ///< Why the runtime counts none, although a driver is installed.
};

Census take_census() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) {
    return {count, ""};
  }
  tolerate(status);
  int driver = 0;
  tolerate(cudaDriverGetVersion(&driver));
  if (driver == 0 || status == cudaErrorNoDevice || status == cudaErrorStubLibrary) {
    return {};
  }
  if (status == cudaErrorInsufficientDriver) {
    return {0, fmt::format("its driver supports CUDA {}.{}, and CUDA 13 is needed; install driver "
                           "580 or later",
                           driver / 1000, driver % 1000 / 10)};
  }
  return {0, fmt::format("its driver does not start: {}; check it with nvidia-smi, and reboot if "
                         "it was just upgraded",
                         explain(status))};
}

std::string problem_with(int capability) {
  if (capability < kOldestCapability) {
    return fmt::format("it is sm_{}, and CUDA 13 needs sm_75 or later; use a newer GPU or the CPU",
                       capability);
  }
  if (!has_kernel_image(kernels::compiled_architectures(), capability)) {
    return fmt::format(
        "it is sm_{0}, and this build has kernels only for {1}; rebuild with "
        "-DCMAKE_CUDA_ARCHITECTURES={0}",
        capability, kernels::compiled_architectures());
  }
  return "";
}

/// From the driver, which promises that each MIG slice has its own.
std::string uuid_of(int ordinal) {
  CUdevice device = 0;
  CUuuid uuid{};
  check(driver_function<decltype(&cuDeviceGet)>(ordinal, "cuDeviceGet")(&device, ordinal), ordinal,
        "cuDeviceGet");
  check(driver_function<decltype(&cuDeviceGetUuid)>(ordinal, "cuDeviceGetUuid")(&uuid, device),
        ordinal, "cuDeviceGetUuid");
  std::string text;
  for (const char byte : uuid.bytes) {
    text += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  }
  return text.insert(20, "-").insert(16, "-").insert(12, "-").insert(8, "-");
}

Gpu inspect(int ordinal, int count) {
  Gpu gpu{.info = {.name = fmt::format("cuda:{}", ordinal),
                   .description = kUnknownModel,
                   .gpu = ordinal},
          .ordinal = ordinal};
  cudaDeviceProp properties{};
  if (const cudaError_t status = cudaGetDeviceProperties(&properties, ordinal);
      status != cudaSuccess) {
    tolerate(status);
    gpu.info.problem = fmt::format("it does not answer: {}; see nvidia-smi", explain(status));
    return gpu;
  }
  gpu.capability = properties.major * 10 + properties.minor;
  gpu.multiprocessors = properties.multiProcessorCount;
  gpu.l2_bytes = properties.l2CacheSize;
  gpu.info.description = properties.name;
  gpu.info.total_bytes = static_cast<std::int64_t>(properties.totalGlobalMem);
  gpu.info.problem = problem_with(gpu.capability);
  if (!gpu.info.problem.empty()) {
    return gpu;
  }
  gpu.info.uuid = uuid_of(ordinal);
  gpu.bus_id = fmt::format("{:x}:{:x}:{:x}", properties.pciDomainID, properties.pciBusID,
                           properties.pciDeviceID);
  gpu.info.precisions = {Precision::fp32};
  if (gpu.capability >= kTensorFloatCapability) {
    gpu.info.precisions = {Precision::fp32, Precision::tf32, Precision::bf16};
  }
  for (int peer = 0; peer < count; ++peer) {
    int reachable = 0;
    if (peer != ordinal) {
      tolerate(cudaDeviceCanAccessPeer(&reachable, ordinal, peer));
    }
    if (reachable != 0) {
      gpu.info.peers.push_back(fmt::format("cuda:{}", peer));
    }
  }
  return gpu;
}

bool target_runs_on(const std::string& target, int capability) {
  int built = 0;
  const auto parsed = std::from_chars(target.data(), target.data() + target.size(), built);
  if (parsed.ec != std::errc()) {
    return true;  // "all", "all-major" or "native": the first launch will tell.
  }
  if (*parsed.ptr == 'a') {
    return capability == built;
  }
  // Machine code serves the later GPUs of its generation, and plain PTX all later ones.
  const bool any_generation = *parsed.ptr != 'f' && !target.ends_with("-real");
  return capability >= built && (any_generation || capability / 10 == built / 10);
}

std::string model_in(const std::filesystem::path& file) {
  std::ifstream lines(file);
  std::string label;
  std::string model;
  lines >> label >> std::ws;
  return label == "Model:" && std::getline(lines, model) ? model : kUnknownModel;
}

}  // namespace

bool has_kernel_image(const std::string& architectures, int capability) {
  std::istringstream targets(architectures);
  for (std::string target; targets >> target;) {
    if (target_runs_on(target, capability)) {
      return true;
    }
  }
  return false;
}

std::vector<std::string> listed_models(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> cards;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    cards.push_back(entry->path());
  }
  std::sort(cards.begin(), cards.end());
  std::vector<std::string> models;
  models.reserve(cards.size());
  for (const std::filesystem::path& card : cards) {
    models.push_back(model_in(card / "information"));
  }
  return models;
}

std::vector<DeviceInfo> describe() {
  const Census census = take_census();
  std::vector<DeviceInfo> gpus;
  gpus.reserve(census.count);
  for (int ordinal = 0; ordinal < census.count; ++ordinal) {
    gpus.push_back(inspect(ordinal, census.count).info);
  }
  if (!census.problem.empty()) {
    std::vector<std::string> models = listed_models("/proc/driver/nvidia/gpus");
    if (models.empty()) {
      models.emplace_back(kUnknownModel);  // WSL and some containers have no such folder.
    }
    for (const std::string& model : models) {
      gpus.push_back({.name = fmt::format("cuda:{}", gpus.size()),
                      .description = model,
                      .problem = census.problem});
    }
  }
  return gpus;
}

Gpu find_usable_gpu(int ordinal) {
  const Census census = take_census();
  if (!census.problem.empty()) {
    support::fail("cuda:{} cannot be used: {}", ordinal, census.problem);
  }
  if (census.count == 0) {
    support::fail(
        "there is no cuda:{}: no NVIDIA GPU with a driver is visible; check nvidia-smi and "
        "CUDA_VISIBLE_DEVICES, or use cpu:0",
        ordinal);
  }
  if (ordinal < 0 || ordinal >= census.count) {
    support::fail(
        "there is no cuda:{}: the last visible GPU is cuda:{}; repeat a name to put several stages "
        "on one GPU",
        ordinal, census.count - 1);
  }
  Gpu gpu = inspect(ordinal, census.count);
  if (!gpu.info.problem.empty()) {
    support::fail("cuda:{} ({}) cannot be used: {}", ordinal, gpu.info.description,
                  gpu.info.problem);
  }
  return gpu;
}

}  // namespace millrace::cuda
