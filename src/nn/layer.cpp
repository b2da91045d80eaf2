#include "nn/layer.hpp"

#include <algorithm>

#include "support/text.hpp"

namespace millrace::nn {

StateSpec vector_state(std::string name, std::int64_t size, Initializer initializer) {
  return {std::move(name), {size}, {1}, size, initializer};
}

void Layer::run(PassKind kind, const Pass& pass) const {
  if (kind == PassKind::forward) {
    forward(pass);
  } else if (kind == PassKind::input_gradient) {
    input_gradient(pass);
  } else {
    weight_gradient(pass);
  }
}

core::Window make_window(const core::ImageShape& input, Size2d kernel, Size2d stride,
                         Size2d padding, Size2d dilation) {
  if (std::min({kernel.height, kernel.width, stride.height, stride.width}) < 1 ||
      std::min(padding.height, padding.width) < 0) {
    support::fail(
        "the kernel is {}x{}, the stride {}x{} and the padding {}x{}; use a kernel and a stride of "
        "1 or more and a padding of 0 or more",
        kernel.height, kernel.width, stride.height, stride.width, padding.height, padding.width);
  }
  if (std::min(dilation.height, dilation.width) < 1) {
    support::fail("the dilation is {}x{}; use 1 or more", dilation.height, dilation.width);
  }
  if (core::Window::slack(input.height, kernel.height, padding.height, dilation.height) < 0 ||
      core::Window::slack(input.width, kernel.width, padding.width, dilation.width) < 0) {
    support::fail("the kernel {}x{} is larger than its {}x{} input; use larger images or padding",
                  std::int64_t{kernel.height - 1} * dilation.height + 1,
                  std::int64_t{kernel.width - 1} * dilation.width + 1, input.height, input.width);
  }
  return {kernel.height,  kernel.width,  stride.height,   stride.width,
          padding.height, padding.width, dilation.height, dilation.width};
}

core::ImageShape image_row(const Shape& shape) {
  if (shape.size() != 3) {
    support::fail("its input has the shape {}; give it an image, [height, width, channels]",
                  to_string(shape));
  }
  return {1, shape[0], shape[1], shape[2]};
}

std::int64_t positions_of(const Shape& shape) {
  return element_count(shape) / shape.back();
}

}  // namespace millrace::nn
