#pragma once

// Precedes CUDA C++ that was written without the simulated GPU in mind, so that it compiles as C++.
// Its kernels use device pointers directly, so the program needs SIMGPU_PLAIN_POINTERS=1.

#include "kernels/cuda/platform.cuh"

namespace simgpu {

template <typename... Parameters, typename... Arguments>
cudaError_t launch_configured(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                              const Arguments&... arguments) {
  if (config->dynamicSmemBytes != 0 || config->numAttrs != 0) {
    return cudaErrorNotSupported;
  }
  return millrace::cuda::kernels::launch(kernel, config->gridDim, config->blockDim, config->stream,
                                         arguments...);
}

}  // namespace simgpu

#define cudaLaunchKernelEx simgpu::launch_configured
