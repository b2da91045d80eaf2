// The CUDA runtime: devices, contexts, peers and errors.

#include <cuda.h>

#include <cstdio>
#include <string_view>
#include <utility>

#include "simgpu/machine/machine.hpp"

namespace simgpu {
namespace {

/// A context's handle is the address of its entry.
char context_tokens[64];

void require_driver() {
  if (machine().config.driver_version / 1000 < CUDART_VERSION / 1000) {
    throw Failure{cudaErrorInsufficientDriver};
  }
  if (machine().devices.empty()) {
    throw Failure{cudaErrorNoDevice};
  }
}

void require_ordinal(int device) {
  require_driver();
  require(device >= 0 && device < machine().config.devices, cudaErrorInvalidDevice,
          "there is no device ", device);
}

bool can_reach(int device, int peer) {
  return device != peer && machine().config.peer_access != PeerAccess::none &&
         machine().device(device).slice == 0 && machine().device(peer).slice == 0;
}

CUresult get_device(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult get_uuid(CUuuid* uuid, CUdevice device) {
  const auto lock = lock_machine();
  const Device& gpu = machine().devices.at(static_cast<std::size_t>(device));
  *uuid = {{static_cast<char>(gpu.card), static_cast<char>(gpu.slice), 'S', 'I', 'M'}};
  return CUDA_SUCCESS;
}

CUresult get_context(CUcontext* context) {
  const std::optional<int> device = current_context();
  *context = device ? reinterpret_cast<CUcontext>(&context_tokens[*device]) : nullptr;
  return CUDA_SUCCESS;
}

CUresult set_context(CUcontext context) {
  const auto lock = lock_machine();
  if (context == nullptr) {
    thread_state().context = kNoDevice;
    return CUDA_SUCCESS;
  }
  const Address device = address_of(context) - address_of(context_tokens);
  if (device >= machine().devices.size() || machine().devices[device].counters.contexts == 0) {
    report("cuCtxSetCurrent: the context does not exist");
    return CUDA_ERROR_INVALID_CONTEXT;
  }
  thread_state().context = static_cast<int>(device);
  return CUDA_SUCCESS;
}

struct ErrorText {
  cudaError_t status;
  const char* name;
  const char* meaning;
};

constexpr ErrorText kErrorTexts[] = {
    {cudaSuccess, "cudaSuccess", "no error"},
    {cudaErrorInvalidValue, "cudaErrorInvalidValue", "invalid argument"},
    {cudaErrorMemoryAllocation, "cudaErrorMemoryAllocation", "out of memory"},
    {cudaErrorInsufficientDriver, "cudaErrorInsufficientDriver", "the driver is absent or too old"},
    {cudaErrorNoDevice, "cudaErrorNoDevice", "no device"},
    {cudaErrorInvalidResourceHandle, "cudaErrorInvalidResourceHandle", "invalid handle"},
    {cudaErrorNotReady, "cudaErrorNotReady", "not ready"},
    {cudaErrorIllegalAddress, "cudaErrorIllegalAddress", "illegal memory access"},
    {cudaErrorMisalignedAddress, "cudaErrorMisalignedAddress", "misaligned address"},
    {cudaErrorStreamCaptureInvalidated, "cudaErrorStreamCaptureInvalidated",
     "the capture was invalidated"},
    {cudaErrorUnknown, "cudaErrorUnknown", "injected failure"},
};

ErrorText error_text(cudaError_t status) {
  for (const ErrorText& entry : kErrorTexts) {
    if (entry.status == status) {
      return entry;
    }
  }
  return {status, "cudaError", "refused by the simulated GPU"};
}

}  // namespace

extern "C" {

const char* cudaGetErrorName(cudaError_t error) {
  return error_text(error).name;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error_text(error).meaning;
}

cudaError_t cudaGetLastError() {
  const auto lock = lock_machine();
  const cudaError_t last = std::exchange(thread_state().last_error, cudaSuccess);
  const cudaError_t fault = machine().fault_of(thread_state().context);
  return fault != cudaSuccess ? fault : last;
}

cudaError_t cudaDriverGetVersion(int* version) {
  return runtime_call(__func__, Role::query, [&] { *version = machine().config.driver_version; });
}

cudaError_t cudaGetDeviceCount(int* count) {
  return runtime_call(__func__, Role::query, [&] {
    require_driver();
    *count = machine().config.devices;
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return runtime_call(__func__, Role::query, [&] {
    require_ordinal(device);
    const Profile& profile = machine().profile;
    *properties = {};
    std::snprintf(properties->name, sizeof(properties->name), "%s (simulated)",
                  profile.device_name().c_str());
    properties->major = machine().compute_capability() / 10;
    properties->minor = machine().compute_capability() % 10;
    properties->totalGlobalMem = static_cast<std::size_t>(machine().memory_bytes());
    properties->multiProcessorCount = profile.integer("multiProcessorCount");
    properties->maxThreadsPerMultiProcessor = profile.integer("maxThreadsPerSM");
    properties->maxThreadsPerBlock = profile.integer("maxThreadsPerBlock");
    properties->warpSize = profile.integer("warpSize");
    properties->l2CacheSize = profile.integer("l2CacheSize");
    properties->unifiedAddressing = 1;
    properties->pciBusID = machine().device(device).card + 1;
  });
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) {
  return runtime_call(__func__, Role::query, [&] {
    require_ordinal(device);
    require(length >= 13, cudaErrorInvalidValue, "a bus id takes 13 characters");
    // In a domain where a real driver's NVML finds no card.
    std::snprintf(id, static_cast<std::size_t>(length), "FFFF:%02X:00.0",
                  machine().device(device).card + 1);
  });
}

cudaError_t cudaSetDevice(int device) {
  return runtime_call(__func__, Role::query, [&] {
    require_ordinal(device);
    create_context(device);
    thread_state().context = device;
  });
}

cudaError_t cudaGetDevice(int* device) {
  return runtime_call(__func__, Role::query, [&] {
    require_driver();
    *device = current_context().value_or(0);
  });
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned version,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* result) {
  return runtime_call(__func__, Role::query, [&] {
    require_driver();
    require(static_cast<int>(version) <= machine().config.driver_version, cudaErrorInvalidValue,
            "the version asked for is newer than the driver");
    const std::map<std::string_view, void*> functions{
        {"cuCtxGetCurrent", reinterpret_cast<void*>(get_context)},
        {"cuCtxSetCurrent", reinterpret_cast<void*>(set_context)},
        {"cuDeviceGet", reinterpret_cast<void*>(get_device)},
        {"cuDeviceGetUuid", reinterpret_cast<void*>(get_uuid)}};
    require(functions.contains(symbol), cudaErrorNotSupported, symbol, " is not simulated");
    *function = functions.at(symbol);
    if (result != nullptr) {
      *result = cudaDriverEntryPointSuccess;
    }
  });
}

cudaError_t cudaDeviceCanAccessPeer(int* answer, int device, int peer) {
  return runtime_call(__func__, Role::query, [&] {
    require_ordinal(device);
    require_ordinal(peer);
    *answer = can_reach(device, peer) ? 1 : 0;
  });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return runtime_call(__func__, Role::work, [&] {
    require_ordinal(peer);
    require_may_block();
    require(flags == 0, cudaErrorInvalidValue, "the flags must be 0");
    const int device = current_device();
    require(can_reach(device, peer), cudaErrorInvalidDevice, "device ", device,
            " cannot reach device ", peer);
    create_context(peer);
    if (!machine().device(device).enabled_peers.insert(peer).second) {
      throw Failure{cudaErrorPeerAccessAlreadyEnabled};
    }
  });
}

cudaError_t cudaDeviceDisablePeerAccess(int peer) {
  return runtime_call(__func__, Role::release, [&] {
    require_may_block();
    if (machine().device(current_device()).enabled_peers.erase(peer) == 0) {
      throw Failure{cudaErrorPeerAccessNotEnabled};
    }
  });
}

}  // extern "C"
}  // namespace simgpu
