#include "nn/layers/layers.hpp"
#include "support/text.hpp"

namespace millrace {
namespace nn {
namespace {

core::PoolShape pool_shape(const Shape& input, const PoolOptions& options) {
  const core::ImageShape image = image_row(input);
  const Size2d kernel = options.kernel;
  const Size2d stride{options.stride.height == 0 ? kernel.height : options.stride.height,
                      options.stride.width == 0 ? kernel.width : options.stride.width};
  core::Window window = make_window(image, kernel, stride, options.padding);
  if (window.pad_height > window.height / 2 || window.pad_width > window.width / 2) {
    support::fail("the padding {}x{} is more than half the kernel {}x{}; use less padding",
                  window.pad_height, window.pad_width, window.height, window.width);
  }
  // The further window must start within the image.
  const auto extra = [&](std::int64_t size, int taps, int step, int pad) {
    const std::int64_t slack = core::Window::slack(size, taps, pad, 1);
    return options.ceil_mode && slack % step > 0 && (slack / step + 1) * step < size + pad ? 1 : 0;
  };
  window.extra_height = extra(image.height, kernel.height, stride.height, window.pad_height);
  window.extra_width = extra(image.width, kernel.width, stride.width, window.pad_width);
  return {image, window};
}

class Pool : public Layer {
 protected:
  Pool(const Shape& input, const PoolOptions& options) : shape_(pool_shape(input, options)) {
    const Shape output = row_shape(shape_.output());
    const double flops =
        static_cast<double>(element_count(output)) * shape_.window.height * shape_.window.width;
    Signature& signature = declare();
    signature.output = output;
    signature.takes_two_terms = true;
    signature.cost(PassKind::forward) = {flops};
    signature.cost(PassKind::input_gradient) = {flops};
  }

  [[nodiscard]] core::PoolShape shape(std::int64_t rows) const {
    return {with_rows(shape_.input, rows), shape_.window};
  }

 private:
  core::PoolShape shape_;
};

class MaxPool final : public Pool {
 public:
  MaxPool(const Shape& input, const PoolOptions& options) : Pool(input, options) {
    const core::PoolShape pool = shape(1);
    if (std::int64_t{pool.window.height} * pool.window.width > core::kMaxPoolWindow) {
      support::fail("the kernel {}x{} covers more than {} pixels; pool twice with smaller kernels",
                    pool.window.height, pool.window.width, core::kMaxPoolWindow);
    }
    declare().saved = {{.row_bytes = pool.output().elements()}};
    declare().recipe = MaxPoolRecipe{pool};
  }

  void forward(const Pass& pass) const override {
    pass.ops->run(core::MaxPoolForward{shape(pass.rows), pass.inputs[0], pass.output,
                                       static_cast<std::uint8_t*>(pass.saved[0])});
  }

  void input_gradient(const Pass& pass) const override {
    pass.ops->run(core::MaxPoolBackward{shape(pass.rows), pass.output_gradient,
                                        static_cast<const std::uint8_t*>(pass.saved[0]),
                                        pass.input_gradients[0]});
  }
};

class AveragePool final : public Pool {
 public:
  AveragePool(const Shape& input, const PoolOptions& options) : Pool(input, options) {
    declare().recipe = AveragePoolRecipe{shape(1)};
  }

  /// Global average pooling: the window is the whole image, and the output has only channels.
  explicit AveragePool(const Shape& input)
      : AveragePool(input, {.kernel = {static_cast<int>(image_row(input).height),
                                       static_cast<int>(input[1])}}) {
    declare().output = {input.back()};
  }

  void forward(const Pass& pass) const override {
    pass.ops->run(core::AveragePoolForward{shape(pass.rows), pass.inputs[0], pass.output});
  }

  void input_gradient(const Pass& pass) const override {
    pass.ops->run(
        core::AveragePoolBackward{shape(pass.rows), pass.output_gradient, pass.input_gradients[0]});
  }
};

}  // namespace
}  // namespace nn

Value Model::max_pool(const std::string& name, Value x, const PoolOptions& options) {
  return nn::append_layer<nn::MaxPool>(*network_, name, x, options);
}

Value Model::average_pool(const std::string& name, Value x, const PoolOptions& options) {
  return nn::append_layer<nn::AveragePool>(*network_, name, x, options);
}

Value Model::global_average_pool(const std::string& name, Value x) {
  return nn::append_layer<nn::AveragePool>(*network_, name, x);
}

}  // namespace millrace
