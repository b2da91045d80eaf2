// Stands in for linking cuBLAS, and loads it at the first call. Merely loading it takes over 200
// MB, which a process that uses no GPU should not pay.

#include <cublas_v2.h>
#include <dlfcn.h>

#include <string>

namespace {

/// It stays loaded, as it would if it were linked.
struct Cublas {
  Cublas() {
    const std::string name = "libcublas.so." + std::to_string(CUBLAS_VER_MAJOR);
    // The loader's own choice, which may be a copy that the process already has; else the build's.
    for (const char* path : {name.c_str(), MILLRACE_CUBLAS_LIBRARY}) {
      handle = ::dlopen(path, RTLD_NOW | RTLD_LOCAL);
      if (handle != nullptr) {
        return;
      }
      if (problem.empty()) {
        problem = std::string("cuBLAS cannot be loaded (") + ::dlerror() +
                  "); install it, or add its folder to LD_LIBRARY_PATH";
      }
    }
  }

  void* handle = nullptr;
  std::string problem;
};

const Cublas& cublas() {
  static const Cublas library;
  return library;
}

/// cuBLAS's own function of the same name and type as `kStandIn`. It is looked up once.
template <auto kStandIn>
auto find(const char* name) {
  static const auto function = reinterpret_cast<decltype(kStandIn)>(
      cublas().handle != nullptr ? ::dlsym(cublas().handle, name) : nullptr);
  return function;
}

template <auto kStandIn, typename... Arguments>
cublasStatus_t call(const char* name, Arguments... arguments) {
  const auto function = find<kStandIn>(name);
  return function != nullptr ? function(arguments...) : CUBLAS_STATUS_NOT_INITIALIZED;
}

/// C++ has overloads of this name.
using GemmEx = cublasStatus_t (*)(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int,
                                  int, const void*, const void*, cudaDataType, int, const void*,
                                  cudaDataType, int, const void*, void*, cudaDataType, int,
                                  cublasComputeType_t, cublasGemmAlgo_t);

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  return call<cublasCreate_v2>(__func__, handle);
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
  return call<cublasDestroy_v2>(__func__, handle);
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  return call<cublasSetStream_v2>(__func__, handle, stream);
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void* workspace, size_t bytes) {
  return call<cublasSetWorkspace_v2>(__func__, handle, workspace, bytes);
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  return call<cublasSetMathMode>(__func__, handle, mode);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa,
                            cublasOperation_t transb, int m, int n, int k, const void* alpha,
                            const void* a, cudaDataType a_type, int lda, const void* b,
                            cudaDataType b_type, int ldb, const void* beta, void* c,
                            cudaDataType c_type, int ldc, cublasComputeType_t compute,
                            cublasGemmAlgo_t algorithm) {
  return call<GemmEx{cublasGemmEx}>(__func__, handle, transa, transb, m, n, k, alpha, a, a_type,
                                    lda, b, b_type, ldb, beta, c, c_type, ldc, compute, algorithm);
}

const char* cublasGetStatusString(cublasStatus_t status) {
  const auto function = find<cublasGetStatusString>(__func__);
  return function != nullptr ? function(status) : cublas().problem.c_str();
}
// NOLINTEND(readability-identifier-naming)
