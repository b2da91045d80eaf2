#pragma once

#include <functional>
#include <vector>

#include "backend/cuda/conv_plans.hpp"

namespace millrace::cuda {

/// A cuDNN handle that is bound to the stream.
[[nodiscard]] Owned<cudnnHandle_t> open_cudnn(const CudaDevice& device, core::Stream& stream);

/// The convolutions of one stream, through a cuDNN handle that is bound to it.
class Convolutions {
 public:
  Convolutions(CudaDevice& device, core::Stream& stream, core::OpsOptions options)
      : device_(device), stream_(stream), options_(std::move(options)) {}

  void prepare(const core::ConvShape& shape, core::PassKind pass,
               const core::Epilogue& epilogue = {});
  /// Prepares a forward pass with that epilogue, if that gains, and else without.
  void prepare_epilogue(const core::ConvShape& shape, const core::Epilogue& epilogue);
  [[nodiscard]] bool has_epilogue(const core::NormalisedConvolution& args) {
    return find(args.shape, core::PassKind::forward, args.epilogue()) != nullptr;
  }
  /// With the folded weights and bias.
  void run(const core::NormalisedConvolution& args);
  /// See Ops::next_conv_engine.
  std::optional<core::ConvEngine> next_engine(const core::ConvShape& shape, core::PassKind pass);

  /// Null if the pass takes several calls.
  [[nodiscard]] const Engine* only_engine(const core::ConvShape& shape, core::PassKind pass);

  /// Other places for a weight gradient than the stream's own. Each is optional.
  struct Detour {
    std::byte* part;
    cudnnHandle_t handle;
    std::byte* workspace;
  };

  /// A weight gradient goes to the start of the workspace, in the activation type, and `add` is
  /// called with it for each piece of the rows.
  void run(const core::Convolution& args, const Detour& detour = {},
           const std::function<void(const void*)>& add = {});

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
    core::PassKind pass;
    core::Epilogue epilogue;
    std::byte* workspace;
    std::vector<Piece> pieces;
    std::size_t engines_tried = 0;
  };

  [[nodiscard]] Prepared* find(const core::ConvShape& shape, core::PassKind pass,
                               const core::Epilogue& epilogue = {});
  void execute(const Piece& piece, cudnnHandle_t handle, ConvOperands operands) const;
  [[nodiscard]] Prepared& require(const core::ConvShape& shape, core::PassKind pass);

  CudaDevice& device_;
  core::Stream& stream_;
  core::OpsOptions options_;
  Owned<cudnnHandle_t> handle_;
  std::vector<Prepared> prepared_;
};

}  // namespace millrace::cuda
