// Pooling and upsampling.

#include <algorithm>

#include "nn/layers.hpp"
#include "support/text.hpp"

namespace millrace::nn {
namespace {

core::PoolShape pool_shape(const Shape& input, const PoolOptions& options) {
  const core::ImageShape image = image_row(input);
  const Size2d kernel = options.kernel;
  const Size2d stride{options.stride.height == 0 ? kernel.height : options.stride.height,
                      options.stride.width == 0 ? kernel.width : options.stride.width};
  const core::Window window = make_window(image, kernel, stride, options.padding);
  if (window.pad_height > window.height / 2 || window.pad_width > window.width / 2) {
    support::fail("the padding {}x{} is more than half the kernel {}x{}; use less padding",
                  window.pad_height, window.pad_width, window.height, window.width);
  }
  return {image, window};
}

class Pool : public Layer {
 protected:
  Pool(const core::PoolShape& shape, Shape output) : shape_(shape) {
    const double flops =
        static_cast<double>(element_count(output)) * shape.window.height * shape.window.width;
    Signature& signature = declare();
    signature.output = std::move(output);
    signature.takes_two_terms = true;
    signature.cost(PassKind::forward) = {flops};
    signature.cost(PassKind::input_gradient) = {flops};
  }

  [[nodiscard]] core::PoolShape shape(const Pass& pass) const {
    return {with_rows(shape_.input, pass.rows), shape_.window};
  }

 private:
  core::PoolShape shape_;
};

class MaxPool final : public Pool {
 public:
  explicit MaxPool(const core::PoolShape& pool) : Pool(pool, row_shape(pool.output())) {
    if (std::int64_t{pool.window.height} * pool.window.width > core::kMaxPoolWindow) {
      support::fail("the kernel {}x{} covers more than {} pixels; pool twice with smaller kernels",
                    pool.window.height, pool.window.width, core::kMaxPoolWindow);
    }
    declare().saved = {{.row_bytes = pool.output().elements()}};
  }

  void forward(const Pass& pass) const override {
    pass.ops->max_pool_forward(shape(pass), pass.inputs[0], pass.output,
                               static_cast<std::uint8_t*>(pass.saved[0]));
  }

  void input_gradient(const Pass& pass) const override {
    pass.ops->max_pool_backward(shape(pass), pass.output_gradient,
                                static_cast<const std::uint8_t*>(pass.saved[0]),
                                pass.input_gradients[0]);
  }
};

class AveragePool final : public Pool {
 public:
  AveragePool(const core::PoolShape& pool, Shape output) : Pool(pool, std::move(output)) {}

  void forward(const Pass& pass) const override {
    pass.ops->average_pool_forward(shape(pass), pass.inputs[0], pass.output);
  }

  void input_gradient(const Pass& pass) const override {
    pass.ops->average_pool_backward(shape(pass), pass.output_gradient, pass.input_gradients[0]);
  }
};

class Upsample final : public Layer {
 public:
  Upsample(const Shape& input, Size2d factor) : input_(image_row(input)), factor_(factor) {
    if (std::min(factor.height, factor.width) < 1) {
      support::fail("the factor is {}x{}; use 1 or more", factor.height, factor.width);
    }
    Signature& signature = declare();
    signature.output = {input[0] * factor.height, input[1] * factor.width, input[2]};
    signature.cost(PassKind::input_gradient) = {
        static_cast<double>(element_count(signature.output))};
  }

  void forward(const Pass& pass) const override {
    pass.ops->upsample_forward(shape(pass), pass.inputs[0], pass.output);
  }

  void input_gradient(const Pass& pass) const override {
    pass.ops->upsample_backward(shape(pass), pass.output_gradient.first, pass.input_gradients[0]);
  }

 private:
  [[nodiscard]] core::UpsampleShape shape(const Pass& pass) const {
    return {with_rows(input_, pass.rows), factor_.height, factor_.width};
  }

  core::ImageShape input_;
  Size2d factor_;
};

}  // namespace

core::Window make_window(const core::ImageShape& input, Size2d kernel, Size2d stride,
                         Size2d padding) {
  if (std::min({kernel.height, kernel.width, stride.height, stride.width}) < 1 ||
      std::min(padding.height, padding.width) < 0) {
    support::fail(
        "the kernel is {}x{}, the stride {}x{} and the padding {}x{}; use a kernel and a stride of "
        "1 or more and a padding of 0 or more",
        kernel.height, kernel.width, stride.height, stride.width, padding.height, padding.width);
  }
  if (kernel.height > input.height + 2 * std::int64_t{padding.height} ||
      kernel.width > input.width + 2 * std::int64_t{padding.width}) {
    support::fail("the kernel {}x{} is larger than its {}x{} input; use larger images or padding",
                  kernel.height, kernel.width, input.height, input.width);
  }
  return {kernel.height, kernel.width, stride.height, stride.width, padding.height, padding.width};
}

LayerPointer make_max_pool(const Shape& input, const PoolOptions& options) {
  return std::make_shared<MaxPool>(pool_shape(input, options));
}

LayerPointer make_average_pool(const Shape& input, const PoolOptions& options) {
  const core::PoolShape pool = pool_shape(input, options);
  return std::make_shared<AveragePool>(pool, row_shape(pool.output()));
}

LayerPointer make_global_average_pool(const Shape& input) {
  const core::ImageShape image = image_row(input);
  const Size2d whole{static_cast<int>(image.height), static_cast<int>(image.width)};
  return std::make_shared<AveragePool>(pool_shape(input, {.kernel = whole}), Shape{image.channels});
}

LayerPointer make_upsample(const Shape& input, Size2d factor) {
  return std::make_shared<Upsample>(input, factor);
}

}  // namespace millrace::nn
