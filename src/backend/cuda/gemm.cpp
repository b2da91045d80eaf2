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

void Gemm::run(const core::Linear& args) {
  const auto& [shape, pass, first, second, result, folding] = args;
  if (pass == core::PassKind::forward) {
    multiply({first, shape.inputs, CUBLAS_OP_N}, {second, shape.inputs, CUBLAS_OP_T}, shape.rows,
             shape.outputs, shape.inputs, result, false);
  } else if (pass == core::PassKind::input_gradient) {
    multiply({first, shape.outputs, CUBLAS_OP_N}, {second, shape.inputs, CUBLAS_OP_N}, shape.rows,
             shape.inputs, shape.outputs, result, false);
  } else {
    multiply({second, shape.outputs, CUBLAS_OP_T}, {first, shape.inputs, CUBLAS_OP_N},
             shape.outputs, shape.inputs, shape.rows, result, true);
  }
}

void Gemm::multiply(const Factor& left, const Factor& right, std::int64_t rows,
                    std::int64_t columns, std::int64_t depth, void* result, bool accumulate) {
  if (const std::int64_t side = std::max({rows, columns, depth}); side > INT_MAX) {
    support::fail("a matrix with a side of {} is too large for cuBLAS; use a smaller layer", side);
  }
  const auto narrow = [](std::int64_t value) { return static_cast<int>(value); };
  const cudaDataType_t type = precision_ == Precision::bf16 ? CUDA_R_16BF : CUDA_R_32F;
  const cublasComputeType_t compute =
      precision_ == Precision::tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  const float alpha = 1;
  const float beta = accumulate ? 1 : 0;
  // cuBLAS is column-major, so it sees each matrix transposed, and the factors change places.
  context_.call("cublasGemmEx", [&] {
    return cublasGemmEx(handle_.get(), right.operation, left.operation, narrow(columns),
                        narrow(rows), narrow(depth), &alpha, right.data, type,
                        narrow(right.columns), left.data, type, narrow(left.columns), &beta, result,
                        accumulate ? CUDA_R_32F : type, narrow(columns), compute,
                        CUBLAS_GEMM_DEFAULT);
  });
}

}  // namespace millrace::cuda
