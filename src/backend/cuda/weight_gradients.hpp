#pragma once

#include <vector>

#include "backend/cuda/convolutions.hpp"

namespace millrace::cuda {

/// The weight gradients of one stream's convolutions. cuDNN has no engine that adds bfloat16
/// products to an fp32 tensor, so each is written apart and then added by a kernel of ours.
///
/// Within `overlap` they wait in the branch's workspace, and one launch adds many. Those too short
/// to fill the GPU also run on the branch: a second stream, which a graph captures with the first.
class WeightGradients {
 public:
  WeightGradients(CudaDevice& device, core::Stream& stream, const kernels::Queue& queue,
                  Convolutions& convolutions, std::span<std::byte> branch_workspace);

  /// After Convolutions::prepare.
  void prepare(const core::ConvShape& shape);
  void run(const core::Convolution& args);
  /// See Ops::overlap.
  void overlap(const std::function<void()>& enqueue);

 private:
  [[nodiscard]] std::int64_t part_bytes(const core::ConvShape& shape) const;
  [[nodiscard]] bool can_wait(const core::ConvShape& shape);
  [[nodiscard]] bool takes_branch(const core::ConvShape& shape);
  void join();
  void add_waiting();

  CudaDevice& device_;
  core::Stream& stream_;
  kernels::Queue queue_;
  Convolutions& convolutions_;
  std::span<std::byte> parts_;
  std::span<std::byte> engine_workspace_;

  std::unique_ptr<core::Stream> branch_;
  Owned<cudnnHandle_t> handle_;
  std::unique_ptr<core::Event> fork_;
  std::unique_ptr<core::Event> join_;

  bool overlapping_ = false;
  bool forked_ = false;
  std::vector<kernels::Addition> waiting_;
  std::int64_t used_bytes_ = 0;
};

}  // namespace millrace::cuda
