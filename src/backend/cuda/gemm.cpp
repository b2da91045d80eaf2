#include "backend/cuda/gemm.hpp"

#include <algorithm>
#include <climits>

#include "support/text.hpp"

namespace millrace::cuda {
namespace {

/// What NVIDIA recommends for Hopper and later. More would change nothing.
constexpr std::size_t kGemmWorkspace = 32 << 20;

}  // namespace

Gemm::Gemm(const Context& context, cudaStream_t stream, const core::OpsOptions& options)
    : context_(context),
      precision_(options.precision),
      handle_(context.create<cublasHandle_t>("cublasCreate", cublasCreate, cublasDestroy)) {
  // The stream comes first, because setting it discards the workspace.
  context.call("cublasSetStream", [&] { return cublasSetStream(handle_.get(), stream); });
  context.call("cublasSetWorkspace", [&] {
    return cublasSetWorkspace(handle_.get(), options.workspace.data(),
                              std::min(options.workspace.size(), kGemmWorkspace));
  });
  // Otherwise the parts of a split sum may be added in bfloat16.
  context.call("cublasSetMathMode", [&] {
    return cublasSetMathMode(handle_.get(), CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
  });
}

void Gemm::forward(const core::LinearShape& shape, const void* x, const void* w, void* y) {
  multiply({.rows = shape.rows,
            .columns = shape.outputs,
            .depth = shape.inputs,
            .left = {x, shape.inputs, CUBLAS_OP_N},
            .right = {w, shape.inputs, CUBLAS_OP_T},
            .result = y,
            .accumulate = false});
}

void Gemm::input_gradient(const core::LinearShape& shape, const void* dy, const void* w, void* dx) {
  multiply({.rows = shape.rows,
            .columns = shape.inputs,
            .depth = shape.outputs,
            .left = {dy, shape.outputs, CUBLAS_OP_N},
            .right = {w, shape.inputs, CUBLAS_OP_N},
            .result = dx,
            .accumulate = false});
}

void Gemm::weight_gradient(const core::LinearShape& shape, const void* x, const void* dy,
                           float* dw) {
  multiply({.rows = shape.outputs,
            .columns = shape.inputs,
            .depth = shape.rows,
            .left = {dy, shape.outputs, CUBLAS_OP_T},
            .right = {x, shape.inputs, CUBLAS_OP_N},
            .result = dw,
            .accumulate = true});
}

void Gemm::multiply(const Product& product) {
  if (const std::int64_t side = std::max({product.rows, product.columns, product.depth});
      side > INT_MAX) {
    support::fail("a matrix with a side of {} is too large for cuBLAS; use a smaller layer", side);
  }
  const auto narrow = [](std::int64_t value) { return static_cast<int>(value); };
  const cudaDataType_t type = precision_ == Precision::bf16 ? CUDA_R_16BF : CUDA_R_32F;
  const cublasComputeType_t compute =
      precision_ == Precision::tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  const float alpha = 1;
  const float beta = product.accumulate ? 1 : 0;
  const Factor& left = product.left;
  const Factor& right = product.right;
  // cuBLAS is column-major, so it sees each matrix transposed, and the factors change places.
  context_.call("cublasGemmEx", [&] {
    return cublasGemmEx(handle_.get(), right.operation, left.operation, narrow(product.columns),
                        narrow(product.rows), narrow(product.depth), &alpha, right.data, type,
                        narrow(right.columns), left.data, type, narrow(left.columns), &beta,
                        product.result, product.accumulate ? CUDA_R_32F : type,
                        narrow(product.columns), compute, CUBLAS_GEMM_DEFAULT);
  });
}

}  // namespace millrace::cuda
