#include "backend/cpu/ops.hpp"

#include <limits>
#include <system_error>

#include "backend/cpu/host.hpp"
#include "kernels/cpu/kernels.hpp"
#include "support/text.hpp"

namespace millrace::cpu {
namespace {

using std::int64_t;

static_assert(kMinimumScratchFloats * sizeof(float) <= core::kMinimumWorkspace);

const float* floats(const void* data) {
  return static_cast<const float*>(data);
}

float* floats(void* data) {
  return static_cast<float*>(data);
}

void require_blas_sizes(const core::ConvShape& shape) {
  constexpr int64_t kLimit = std::numeric_limits<int>::max();
  const int64_t inputs = shape.input.channels * shape.window.height * shape.window.width;
  if (inputs > kLimit || shape.out_channels > kLimit) {
    support::fail(
        "a layer from {} to {} values a position passes BLAS's limit of {}; make it narrower",
        inputs, shape.out_channels, kLimit);
  }
}

core::ConvShape as_convolution(const core::LinearShape& linear) {
  const core::ConvShape shape{{linear.rows, 1, 1, linear.inputs}, linear.outputs, {}};
  require_blas_sizes(shape);
  return shape;
}

class Ops final : public core::Ops {
 public:
  Ops(Stream& stream, std::span<std::byte> workspace, int threads, const std::vector<int>& cores)
      : team_(threads, [cores] { prepare_thread(cores); }),
        stream_(stream),
        context_{&team_, {floats(workspace.data()), workspace.size() / sizeof(float)}} {}

  void prepare_conv(const core::ConvShape& shape, core::ConvPass /*pass*/) override {
    require_blas_sizes(shape);
  }
  void conv_forward(const core::ConvShape& shape, const void* x, const void* w, void* y) override {
    launch(cpu::conv_forward, shape, floats(x), floats(w), floats(y));
  }
  void conv_input_gradient(const core::ConvShape& shape, const void* dy, const void* w,
                           void* dx) override {
    launch(cpu::conv_input_gradient, shape, floats(dy), floats(w), floats(dx));
  }
  void conv_weight_gradient(const core::ConvShape& shape, const void* x, const void* dy,
                            float* dw) override {
    launch(cpu::conv_weight_gradient, shape, floats(x), floats(dy), dw);
  }

  void linear_forward(const core::LinearShape& shape, const void* x, const void* w,
                      void* y) override {
    conv_forward(as_convolution(shape), x, w, y);
  }
  void linear_input_gradient(const core::LinearShape& shape, const void* dy, const void* w,
                             void* dx) override {
    conv_input_gradient(as_convolution(shape), dy, w, dx);
  }
  void linear_weight_gradient(const core::LinearShape& shape, const void* x, const void* dy,
                              float* dw) override {
    conv_weight_gradient(as_convolution(shape), x, dy, dw);
  }

  void add_bias(int64_t positions, int64_t channels, const float* bias, void* y) override {
    launch(cpu::add_bias, positions, channels, bias, floats(y));
  }
  void bias_gradient(int64_t positions, int64_t channels, const void* dy, float* dbias) override {
    launch(cpu::bias_gradient, positions, channels, floats(dy), dbias);
  }
  void batch_norm_forward(const core::BatchNormForward& args) override {
    launch(cpu::batch_norm_forward, args);
  }
  void batch_norm_backward(const core::BatchNormBackward& args) override {
    launch(cpu::batch_norm_backward, args);
  }
  void add(int64_t count, core::Terms x, bool relu, void* y) override {
    launch(cpu::add, count, x, relu, floats(y));
  }
  void relu_backward(int64_t count, core::Terms dy, const void* y, void* dx) override {
    launch(cpu::relu_backward, count, dy, floats(y), floats(dx));
  }

  void max_pool_forward(const core::PoolShape& shape, const void* x, void* y,
                        std::uint8_t* winners) override {
    launch(cpu::max_pool_forward, shape, floats(x), floats(y), winners);
  }
  void max_pool_backward(const core::PoolShape& shape, core::Terms dy, const std::uint8_t* winners,
                         void* dx) override {
    launch(cpu::max_pool_backward, shape, dy, winners, floats(dx));
  }
  void average_pool_forward(const core::PoolShape& shape, const void* x, void* y) override {
    launch(cpu::average_pool_forward, shape, floats(x), floats(y));
  }
  void average_pool_backward(const core::PoolShape& shape, core::Terms dy, void* dx) override {
    launch(cpu::average_pool_backward, shape, dy, floats(dx));
  }
  void upsample_forward(const core::UpsampleShape& shape, const void* x, void* y) override {
    launch(cpu::upsample_forward, shape, floats(x), floats(y));
  }
  void upsample_backward(const core::UpsampleShape& shape, const void* dy, void* dx) override {
    launch(cpu::upsample_backward, shape, floats(dy), floats(dx));
  }

  void transpose(int64_t rows, int64_t outer, int64_t inner, const void* x, void* y) override {
    launch(cpu::transpose, rows, outer, inner, floats(x), floats(y));
  }
  void copy_columns(const core::ColumnCopy& args) override { launch(cpu::copy_columns, args); }
  void convert_input(const core::InputConversion& args) override {
    launch(cpu::convert_input, args);
  }

  void dropout_forward(const core::DropoutForward& args) override {
    launch(cpu::dropout_forward, args);
  }
  void dropout_backward(int64_t count, float probability, const void* dy, const std::uint8_t* mask,
                        void* dx) override {
    launch(cpu::dropout_backward, count, probability, floats(dy), mask, floats(dx));
  }

  void cross_entropy(const core::LossPass& args) override { launch(cpu::cross_entropy, args); }
  void mse(const core::LossPass& args) override { launch(cpu::mse, args); }

  void slice_squares(int64_t slice_count, const core::ParameterSlice* slices,
                     const float* gradients, double* sums) override {
    launch(cpu::slice_squares, slice_count, slices, gradients, sums);
  }
  void sum(int64_t count, const double* values, double* total) override {
    launch(cpu::sum, count, values, total);
  }
  void update(const core::Update& args) override { launch(cpu::update, args); }

 private:
  /// The arguments are copied now, and what they point to is read when the kernel runs.
  template <typename Kernel, typename... Args>
  void launch(Kernel kernel, Args... args) {
    stream_.enqueue([this, kernel, args...] { kernel(context_, args...); });
  }

  Team team_;
  Stream& stream_;
  Context context_;
};

}  // namespace

std::unique_ptr<core::Ops> make_ops(Stream& stream, std::span<std::byte> workspace, int threads,
                                    const std::vector<int>& cores) {
  if (std::ssize(workspace) < core::kMinimumWorkspace) {
    support::fail("a workspace of {} is too small for the CPU's kernels; give it at least {}",
                  support::format_bytes(std::ssize(workspace)),
                  support::format_bytes(core::kMinimumWorkspace));
  }
  try {
    return std::make_unique<Ops>(stream, workspace, threads, cores);
  } catch (const std::system_error& error) {
    support::fail<DeviceError>("cannot start {} threads for a CPU device ({}); use fewer threads",
                               threads, error.what());
  }
}

}  // namespace millrace::cpu
