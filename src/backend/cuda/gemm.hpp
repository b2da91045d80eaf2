#pragma once

#include "backend/cuda/context.hpp"
#include "core/device.hpp"

namespace millrace::cuda {

/// The three products of a linear layer, through a cuBLAS handle that is bound to one stream.
class Gemm {
 public:
  Gemm(const Context& context, cudaStream_t stream, const core::OpsOptions& options);

  void run(const core::Linear& args);

 private:
  /// A row-major matrix with `columns` columns, perhaps to be transposed.
  struct Factor {
    const void* data;
    std::int64_t columns;
    cublasOperation_t operation;
  };

  /// result[rows][columns] = left * right, which meet along `depth`. With `accumulate` the result
  /// is fp32 and is added to.
  void multiply(const Factor& left, const Factor& right, std::int64_t rows, std::int64_t columns,
                std::int64_t depth, void* result, bool accumulate);

  Context context_;
  Precision precision_;
  Owned<cublasHandle_t> handle_;
};

}  // namespace millrace::cuda
