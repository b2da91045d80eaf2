#include "nn/layers/layers.hpp"
#include "support/text.hpp"

namespace millrace {
namespace nn {
namespace {

/// ReLU, the sum of two inputs, or both in one kernel.
class Sum final : public Layer {
 public:
  Sum(const Shape& input, int inputs, bool relu) : elements_(element_count(input)), relu_(relu) {
    Signature& signature = declare();
    signature.output = input;
    signature.input_gradient_reads.output = relu;
    signature.recipe = inputs == 1 ? Recipe(Activation::relu) : AddRecipe{};
    signature.takes_two_terms = true;
    const auto elements = static_cast<double>(elements_);
    signature.cost(PassKind::forward) = {elements};
    signature.cost(PassKind::input_gradient) = {elements, (inputs - 1) * (relu ? 2 : 1) * elements};
  }

  void forward(const Pass& pass) const override {
    const core::Terms terms{pass.inputs[0], pass.inputs.size() > 1 ? pass.inputs[1] : nullptr};
    pass.ops->run(core::Add{pass.rows * elements_, terms, relu_, pass.output});
  }

  void input_gradient(const Pass& pass) const override {
    for (void* gradient : pass.input_gradients) {
      if (gradient == nullptr) {
        continue;
      }
      if (relu_) {
        pass.ops->run(
            core::ReluBackward{pass.rows * elements_, pass.output_gradient, pass.output, gradient});
      } else {
        pass.ops->run(core::Add{pass.rows * elements_, pass.output_gradient, false, gradient});
      }
    }
  }

 private:
  std::int64_t elements_;
  bool relu_;
};

}  // namespace

LayerPointer make_sum(const Shape& input, int inputs, bool relu) {
  return std::make_shared<Sum>(input, inputs, relu);
}

}  // namespace nn

Value Model::relu(const std::string& name, Value x) {
  return nn::append_layer<nn::Sum>(*network_, name, x, 1, true);
}

Value Model::add(const std::string& name, Value x, Value y) {
  return nn::append_layer(*network_, name, {x, y}, [](const std::vector<Shape>& inputs) {
    if (inputs[0] != inputs[1]) {
      support::fail("its inputs have the shapes {} and {}; make them equal", to_string(inputs[0]),
                    to_string(inputs[1]));
    }
    return nn::make_sum(inputs[0], 2, false);
  });
}

}  // namespace millrace
