#include <algorithm>

#include "nn/layers/layers.hpp"
#include "support/text.hpp"

namespace millrace {
namespace nn {
namespace {

class Upsample final : public Layer {
 public:
  Upsample(const Shape& input, Size2d factor) : input_(image_row(input)), factor_(factor) {
    if (std::min(factor.height, factor.width) < 1) {
      support::fail("the factor is {}x{}; use 1 or more", factor.height, factor.width);
    }
    Signature& signature = declare();
    signature.output = {input[0] * factor.height, input[1] * factor.width, input[2]};
    signature.recipe = Resizing::nearest;
    signature.cost(PassKind::input_gradient) = {
        static_cast<double>(element_count(signature.output))};
  }

  void forward(const Pass& pass) const override {
    pass.ops->run(core::UpsampleForward{shape(pass), pass.inputs[0], pass.output});
  }

  void input_gradient(const Pass& pass) const override {
    pass.ops->run(
        core::UpsampleBackward{shape(pass), pass.output_gradient.first, pass.input_gradients[0]});
  }

 private:
  [[nodiscard]] core::UpsampleShape shape(const Pass& pass) const {
    return {with_rows(input_, pass.rows), factor_.height, factor_.width};
  }

  core::ImageShape input_;
  Size2d factor_;
};

}  // namespace
}  // namespace nn

Value Model::upsample(const std::string& name, Value x, Size2d factor) {
  return nn::append_layer<nn::Upsample>(*network_, name, x, factor);
}

}  // namespace millrace
