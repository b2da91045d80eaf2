#pragma once

// The one place where the vendors' status codes become exceptions.

#include <string>

#include <cublas_v2.h>
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cudnn.h>
#include <nccl.h>

namespace millrace::cuda {

/// Each throws DeviceError, naming the GPU and `what` was called, unless the status is success.
void check(cudaError_t status, int ordinal, const char* what);
void check(CUresult status, int ordinal, const char* what);
void check(cublasStatus_t status, int ordinal, const char* what);
void check(cudnnStatus_t status, int ordinal, const char* what);
void check(ncclResult_t status, int ordinal, const char* what);

/// Lets a failure pass. The runtime's is cleared, or someone's next launch would be blamed for it.
void tolerate(cudaError_t status) noexcept;
template <typename Status>
void tolerate(Status /*status*/) noexcept {}

/// The status's name and meaning.
std::string explain(cudaError_t status);
std::string explain(cudnnStatus_t status);

/// Whether cuDNN declined a request, as opposed to failing.
bool is_refusal(cudnnStatus_t status);

}  // namespace millrace::cuda
