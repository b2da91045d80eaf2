#pragma once

#include <functional>
#include <vector>

#include "backend/cuda/conv_plans.hpp"

namespace millrace::cuda {

/// The convolutions of one stream, through a cuDNN handle that is bound to it.
class Convolutions {
 public:
  Convolutions(CudaDevice& device, core::Stream& stream, core::OpsOptions options)
      : device_(device), stream_(stream), options_(std::move(options)) {}

  void prepare(const core::ConvShape& shape, core::ConvPass pass);
  /// See Ops::next_conv_engine.
  std::optional<core::ConvEngine> next_engine(const core::ConvShape& shape, core::ConvPass pass);

  void forward(const core::ConvShape& shape, const void* x, const void* w, void* y);
  void input_gradient(const core::ConvShape& shape, const void* dy, const void* w, void* dx);
  /// Calls `add` for each piece of the rows with its gradient, in the activation type, at the start
  /// of the workspace. cuDNN has no engine that adds bfloat16 products to an fp32 tensor.
  void weight_gradient(const core::ConvShape& shape, const void* x, const void* dy,
                       const std::function<void(const void*)>& add);

 private:
  /// Some consecutive rows, which take one call.
  struct Piece {
    ConvProblem problem;
    const Engine* engine;
    std::int64_t x_offset;  ///< In bytes.
    std::int64_t y_offset;
  };

  struct Prepared {
    core::ConvShape shape;
    core::ConvPass pass;
    std::byte* workspace;
    std::vector<Piece> pieces;
    std::size_t engines_tried = 0;
  };

  [[nodiscard]] Prepared* find(const core::ConvShape& shape, core::ConvPass pass);
  [[nodiscard]] Prepared& require(const core::ConvShape& shape, core::ConvPass pass);
  void run(const core::ConvShape& shape, core::ConvPass pass, const ConvOperands& operands,
           const std::function<void()>& after_piece = {});
  void open_handle();

  CudaDevice& device_;
  core::Stream& stream_;
  core::OpsOptions options_;
  Owned<cudnnHandle_t> handle_;
  std::vector<Prepared> prepared_;
};

}  // namespace millrace::cuda
