#include "backend/cuda/ops.hpp"

#include "backend/cuda/convolutions.hpp"
#include "backend/cuda/gemm.hpp"
#include "backend/cuda/stream.hpp"
#include "kernels/cuda/launchers.hpp"

namespace millrace::cuda {
namespace {

static_assert(kernels::kScratchBytes <= core::kMinimumWorkspace);

class CudaOps final : public core::Ops {
 public:
  CudaOps(CudaDevice& device, core::Stream& stream, const core::OpsOptions& options)
      : context_(device.context()),
        queue_{.stream = handle_of(stream),
               .dtype = core::activation_dtype(options.precision),
               .multiprocessors = device.gpu().multiprocessors,
               .scratch = options.workspace.data()},
        gemm_(context_, queue_.stream, options),
        convolutions_(device, stream, options) {}

  void prepare_conv(const core::ConvShape& shape, core::PassKind pass) override {
    convolutions_.prepare(shape, pass);
  }
  std::optional<core::ConvEngine> next_conv_engine(const core::ConvShape& shape,
                                                   core::PassKind pass) override {
    return convolutions_.next_engine(shape, pass);
  }

  void run(const core::Primitive& primitive) override {
    std::visit([this](const auto& args) { this->enqueue(args); }, primitive);
  }

 private:
  template <typename Args>
  void enqueue(const Args& args) {
    context_.call(Args::kName, [&] { return kernels::run(queue_, args); });
  }

  void enqueue(const core::Linear& args) { gemm_.run(args); }

  void enqueue(const core::Convolution& args) {
    convolutions_.run(args, [&](const void* part) {
      context_.call("conv_weight_gradient", [&] {
        return kernels::accumulate(queue_, args.shape.weight_elements(), part,
                                   static_cast<float*>(args.result));
      });
    });
  }

  Context context_;
  kernels::Queue queue_;
  Gemm gemm_;
  Convolutions convolutions_;
};

}  // namespace

std::unique_ptr<core::Ops> make_ops(CudaDevice& device, core::Stream& stream,
                                    const core::OpsOptions& options) {
  return std::make_unique<CudaOps>(device, stream, options);
}

}  // namespace millrace::cuda
