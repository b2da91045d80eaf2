#pragma once

#include <array>
#include <vector>

#include "backend/cuda/device.hpp"
#include "backend/cuda/engine_chooser.hpp"
#include "kernels/cuda/launchers.hpp"

namespace millrace::cuda {

/// Where engines are tried.
struct TrialSite {
  core::Stream* stream = nullptr;
  cudnnHandle_t handle = nullptr;  ///< Bound to that stream.
  void* workspace = nullptr;
};

/// Checks and times engines for one problem at its real shape. It has buffers of its own, and so
/// leaves no trace in the model's. Its methods wait.
class EngineTrial {
 public:
  /// Throws OutOfMemory.
  EngineTrial(CudaDevice& device, const ConvProblem& problem, const TrialSite& site);
  EngineTrial(const EngineTrial&) = delete;
  EngineTrial& operator=(const EngineTrial&) = delete;
  ~EngineTrial();

  /// Throws DeviceError if the engine fails to execute, or gets any element of the result wrong.
  void check(const Engine& engine);
  /// Whether cuDNN says that it cannot execute an engine that it has planned.
  [[nodiscard]] bool is_declined(const Engine& engine) const;
  /// The first of the engines, unless another is clearly faster in a graph and on random data.
  [[nodiscard]] const Engine& fastest(const std::vector<Engine>& engines);

 private:
  [[nodiscard]] cudnnStatus_t try_to_execute(const Engine& engine) const;
  void execute(const Engine& engine) const;

  CudaDevice& device_;
  TrialSite site_;
  kernels::Queue queue_;
  std::size_t result_;  ///< Which of the three tensors the pass writes.
  float tolerance_ = 0;
  // The input, the weights and the output, or their gradients.
  std::array<kernels::Separable, 3> values_;
  std::array<core::Memory, 3> tensors_;
  core::Epilogue epilogue_;
  core::Memory bias_;
  core::Memory residual_;
  core::Memory factors_;  ///< The tensors' factors, followed by the flag of a mismatch.
  core::Memory pinned_;
  std::int64_t factor_bytes_ = 0;
};

}  // namespace millrace::cuda
