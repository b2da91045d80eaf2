#pragma once

// One convolution pass as a cuDNN graph: a single operation, or a forward pass and its epilogue.

#include <string>

#include "backend/cuda/descriptor.hpp"
#include "core/norm_primitives.hpp"
#include "core/primitives.hpp"

namespace millrace::cuda {

struct ConvProblem {
  core::ConvShape shape;
  core::PassKind pass = core::PassKind::forward;
  Precision precision = Precision::fp32;
  std::int64_t workspace_bytes = 0;  ///< The most that an engine may use.
  core::Epilogue epilogue{};
};

/// The pass, shape and precision, in words. Equal exactly when those are.
std::string name_of(const ConvProblem& problem);

/// The tensors of a convolution. In a backward pass two of the first three are gradients.
struct ConvOperands {
  const void* x = nullptr;
  const void* w = nullptr;
  const void* y = nullptr;
  void* workspace = nullptr;
  const void* bias = nullptr;  ///< These two are for an epilogue.
  const void* residual = nullptr;
};

/// Throws InvalidArgument if cuDNN cannot express the problem.
Descriptor make_conv_graph(const ConvProblem& problem, cudnnHandle_t handle, int ordinal);

/// Enqueues a plan for such a graph on the handle's stream. It overwrites the pass's result.
[[nodiscard]] cudnnStatus_t execute_conv(cudnnHandle_t handle, int ordinal, const Descriptor& plan,
                                         const ConvOperands& operands);

}  // namespace millrace::cuda
