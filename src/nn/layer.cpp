#include "nn/layer.hpp"

#include "support/text.hpp"

namespace millrace::nn {

StateSpec vector_state(std::string name, std::int64_t size, Initialiser initialiser) {
  return {std::move(name), {size}, {1}, size, initialiser};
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
