#include "backend/cuda/status.hpp"

#include <array>

#include "support/text.hpp"

namespace millrace::cuda {
namespace {

constexpr const char* kFreeMemory = "; free some of the GPU's memory or use smaller micro-batches";

const char* remedy_for(cudaError_t status) {
  switch (status) {
    case cudaErrorMemoryAllocation:
      return kFreeMemory;
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorUnsupportedPtxVersion:
      return "; rebuild on this machine, or with -DMILLRACE_ALL_ARCHITECTURES=ON";
    case cudaErrorDevicesUnavailable:
      return "; another process holds the GPU or its compute mode forbids use (see nvidia-smi)";
    case cudaErrorIllegalAddress:
    case cudaErrorMisalignedAddress:
    case cudaErrorLaunchFailure:
      return "; a kernel faulted and the process must restart (compute-sanitizer names the kernel)";
    default:
      return "";
  }
}

const char* remedy_for(cudnnStatus_t status) {
  switch (status) {
    case CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED:
      return kFreeMemory;
    case CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED:
    case CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH:
      return "; cuDNN loads its parts at run time, so keep the folder of one whole installation, "
             "and of no other, in LD_LIBRARY_PATH";
    default:
      return "";
  }
}

/// cuBLAS takes its own memory after the arena has taken its share.
const char* remedy_for(cublasStatus_t status) {
  return status == CUBLAS_STATUS_ALLOC_FAILED ? kFreeMemory : "";
}

[[noreturn]] void throw_failure(int ordinal, const char* what, const std::string& cause) {
  support::fail<DeviceError>("cuda:{}: {} failed: {}", ordinal, what, cause);
}

}  // namespace

std::string explain(cudaError_t status) {
  return fmt::format("{} ({}){}", cudaGetErrorString(status), cudaGetErrorName(status),
                     remedy_for(status));
}

std::string explain(cudnnStatus_t status) {
  std::array<char, 512> detail{};
  cudnnGetLastErrorString(detail.data(), detail.size() - 1);
  const std::string name = cudnnGetErrorString(status);
  return (detail.front() == '\0' ? name : fmt::format("{} ({})", name, detail.data())) +
         remedy_for(status);
}

bool is_refusal(cudnnStatus_t status) {
  const int category = CUDNN_STATUS_CATEGORY(status);
  return category == CUDNN_STATUS_NOT_SUPPORTED || category == CUDNN_STATUS_BAD_PARAM ||
         status == CUDNN_STATUS_INTERNAL_ERROR_COMPILATION_FAILED;
}

void tolerate(cudaError_t status) noexcept {
  if (status != cudaSuccess) {
    static_cast<void>(cudaGetLastError());
  }
}

void check(cudaError_t status, int ordinal, const char* what) {
  if (status != cudaSuccess) {
    tolerate(status);
    throw_failure(ordinal, what, explain(status));
  }
}

void check(CUresult status, int ordinal, const char* what) {
  // The runtime gives its errors the driver's numbers.
  check(static_cast<cudaError_t>(status), ordinal, what);
}

void check(cublasStatus_t status, int ordinal, const char* what) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw_failure(ordinal, what, std::string(cublasGetStatusString(status)) + remedy_for(status));
  }
}

void check(cudnnStatus_t status, int ordinal, const char* what) {
  if (status != CUDNN_STATUS_SUCCESS) {
    throw_failure(ordinal, what, explain(status));
  }
}

void check(ncclResult_t status, int ordinal, const char* what) {
  if (status != ncclSuccess && status != ncclInProgress) {
    // The status alone does not tell a full GPU from a small /dev/shm.
    const std::string detail = ncclGetLastError(nullptr);
    throw_failure(ordinal, what,
                  fmt::format("{}{}{}; set NCCL_DEBUG=WARN for details", ncclGetErrorString(status),
                              detail.empty() ? "" : ": ", detail));
  }
}

}  // namespace millrace::cuda
