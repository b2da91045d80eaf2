#include "core/pointwise.hpp"

#include "nn/layers/layers.hpp"
#include "support/text.hpp"

namespace millrace {
namespace nn {
namespace {

/// Any function but ReLU, whose slope follows from its output and which also fuses with a sum.
class PointwiseLayer final : public Layer {
 public:
  PointwiseLayer(const Shape& input, Activation function)
      : elements_(element_count(input)), function_(function) {
    if (static_cast<int>(function) >= core::kActivations) {
      support::fail("{} is no Activation; use one that is named", static_cast<int>(function));
    }
    Signature& signature = declare();
    signature.output = input;
    signature.recipe = function;
    signature.settings = core::to_string(function);
    signature.input_gradient_reads.inputs = 1;
    signature.takes_two_terms = true;
    signature.costs.fill({.flops = 20 * static_cast<double>(elements_)});
  }

  void forward(const Pass& pass) const override {
    pass.ops->run(
        core::Pointwise{pass.rows * elements_, function_, pass.inputs[0], {}, pass.output});
  }

  void input_gradient(const Pass& pass) const override {
    pass.ops->run(core::Pointwise{pass.rows * elements_, function_, pass.inputs[0],
                                  pass.output_gradient, pass.input_gradients[0]});
  }

 private:
  std::int64_t elements_;
  Activation function_;
};

}  // namespace
}  // namespace nn

Value Model::activation(const std::string& name, Value x, Activation function) {
  return function == Activation::relu
             ? relu(name, x)
             : nn::append_layer<nn::PointwiseLayer>(*network_, name, x, function);
}

}  // namespace millrace
