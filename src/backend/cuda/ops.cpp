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

  void prepare_conv(const core::ConvShape& shape, core::ConvPass pass) override {
    convolutions_.prepare(shape, pass);
  }
  std::optional<core::ConvEngine> next_conv_engine(const core::ConvShape& shape,
                                                   core::ConvPass pass) override {
    return convolutions_.next_engine(shape, pass);
  }
  void conv_forward(const core::ConvShape& shape, const void* x, const void* w, void* y) override {
    convolutions_.forward(shape, x, w, y);
  }
  void conv_input_gradient(const core::ConvShape& shape, const void* dy, const void* w,
                           void* dx) override {
    convolutions_.input_gradient(shape, dy, w, dx);
  }
  void conv_weight_gradient(const core::ConvShape& shape, const void* x, const void* dy,
                            float* dw) override {
    convolutions_.weight_gradient(shape, x, dy, [&](const void* part) {
      run("conv_weight_gradient", kernels::accumulate, shape.weight_elements(), part, dw);
    });
  }
  void linear_forward(const core::LinearShape& shape, const void* x, const void* w,
                      void* y) override {
    gemm_.forward(shape, x, w, y);
  }
  void linear_input_gradient(const core::LinearShape& shape, const void* dy, const void* w,
                             void* dx) override {
    gemm_.input_gradient(shape, dy, w, dx);
  }
  void linear_weight_gradient(const core::LinearShape& shape, const void* x, const void* dy,
                              float* dw) override {
    gemm_.weight_gradient(shape, x, dy, dw);
  }
  void add_bias(std::int64_t positions, std::int64_t channels, const float* bias,
                void* y) override {
    run(__func__, kernels::add_bias, positions, channels, bias, y);
  }
  void bias_gradient(std::int64_t positions, std::int64_t channels, const void* dy,
                     float* dbias) override {
    run(__func__, kernels::bias_gradient, positions, channels, dy, dbias);
  }
  void batch_norm_forward(const core::BatchNormForward& args) override {
    run(__func__, kernels::batch_norm_forward, args);
  }
  void batch_norm_backward(const core::BatchNormBackward& args) override {
    run(__func__, kernels::batch_norm_backward, args);
  }
  void add(std::int64_t count, core::Terms x, bool relu, void* y) override {
    run(__func__, kernels::add, count, x, relu, y);
  }
  void relu_backward(std::int64_t count, core::Terms dy, const void* y, void* dx) override {
    run(__func__, kernels::relu_backward, count, dy, y, dx);
  }
  void max_pool_forward(const core::PoolShape& shape, const void* x, void* y,
                        std::uint8_t* winners) override {
    run(__func__, kernels::max_pool_forward, shape, x, y, winners);
  }
  void max_pool_backward(const core::PoolShape& shape, core::Terms dy, const std::uint8_t* winners,
                         void* dx) override {
    run(__func__, kernels::max_pool_backward, shape, dy, winners, dx);
  }
  void average_pool_forward(const core::PoolShape& shape, const void* x, void* y) override {
    run(__func__, kernels::average_pool_forward, shape, x, y);
  }
  void average_pool_backward(const core::PoolShape& shape, core::Terms dy, void* dx) override {
    run(__func__, kernels::average_pool_backward, shape, dy, dx);
  }
  void upsample_forward(const core::UpsampleShape& shape, const void* x, void* y) override {
    run(__func__, kernels::upsample_forward, shape, x, y);
  }
  void upsample_backward(const core::UpsampleShape& shape, const void* dy, void* dx) override {
    run(__func__, kernels::upsample_backward, shape, dy, dx);
  }
  void transpose(std::int64_t rows, std::int64_t outer, std::int64_t inner, const void* x,
                 void* y) override {
    run(__func__, kernels::transpose, rows, outer, inner, x, y);
  }
  void copy_columns(const core::ColumnCopy& args) override {
    run(__func__, kernels::copy_columns, args);
  }
  void convert_input(const core::InputConversion& args) override {
    run(__func__, kernels::convert_input, args);
  }
  void dropout_forward(const core::DropoutForward& args) override {
    run(__func__, kernels::dropout_forward, args);
  }
  void dropout_backward(std::int64_t count, float probability, const void* dy,
                        const std::uint8_t* mask, void* dx) override {
    run(__func__, kernels::dropout_backward, count, probability, dy, mask, dx);
  }
  void cross_entropy(const core::LossPass& args) override {
    run(__func__, kernels::cross_entropy, args);
  }
  void mse(const core::LossPass& args) override { run(__func__, kernels::mse, args); }
  void slice_squares(std::int64_t slice_count, const core::ParameterSlice* slices,
                     const float* gradients, double* sums) override {
    run(__func__, kernels::slice_squares, slice_count, slices, gradients, sums);
  }
  void sum(std::int64_t count, const double* values, double* total) override {
    run(__func__, kernels::sum, count, values, total);
  }
  void update(const core::Update& args) override { run(__func__, kernels::update, args); }

 private:
  template <typename Launcher, typename... Arguments>
  void run(const char* what, Launcher launcher, const Arguments&... arguments) {
    context_.call(what, [&] { return launcher(queue_, arguments...); });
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
