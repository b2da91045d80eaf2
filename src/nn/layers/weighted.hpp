#pragma once

#include <cmath>

#include "nn/layers/layers.hpp"

namespace millrace::nn {

/// What convolutions and linear layers share: three products with a weight, and an optional bias.
class Weighted : public Layer {
 public:
  void forward(const Pass& pass) const override {
    multiply(pass, PassKind::forward, pass.inputs[0], pass.weight, pass.output);
    if (pass.parameters.size() > 1) {
      const Shape& output = signature().output;
      pass.ops->run(core::AddBias{pass.rows * positions_of(output), output.back(),
                                  pass.parameters[1], pass.output});
    }
  }

  void input_gradient(const Pass& pass) const override {
    multiply(pass, PassKind::input_gradient, pass.output_gradient.first, pass.weight,
             pass.input_gradients[0]);
  }

  void weight_gradient(const Pass& pass) const override {
    const void* dy = pass.output_gradient.first;
    multiply(pass, PassKind::weight_gradient, pass.inputs[0], dy, pass.gradients[0]);
    if (pass.gradients.size() > 1) {
      const Shape& output = signature().output;
      pass.ops->run(core::BiasGradient{pass.rows * positions_of(output), output.back(), dy,
                                       pass.gradients[1]});
    }
  }

 protected:
  /// Runs the layer's core::Product.
  virtual void multiply(const Pass& pass, PassKind kind, const void* first, const void* second,
                        void* result) const = 0;

  /// A weight without an initializer of its own gets PyTorch's default. Each of a row's `sums`
  /// takes one of the weight's filters.
  void describe(Shape output, StateSpec weight, bool bias, std::int64_t sums) {
    Signature& signature = declare();
    const auto elements = static_cast<double>(element_count(output));
    const std::int64_t fan_in = element_count(weight.shape) / weight.shape[0];
    const Initializer uniform{Initializer::Kind::uniform, 1 / std::sqrt(fan_in)};
    if (weight.initializer.kind == Initializer::Kind::constant) {
      weight.initializer = uniform;
    }
    signature.parameters = {std::move(weight)};
    signature.costs.fill({.flops = 2 * static_cast<double>(sums) * static_cast<double>(fan_in)});
    if (bias) {
      signature.parameters.push_back(vector_state("bias", output.back(), uniform));
      signature.cost(PassKind::forward).extra_elements = 2 * elements;
      signature.cost(PassKind::forward).kernels = 2;
      signature.cost(PassKind::weight_gradient).extra_elements = elements;
      signature.cost(PassKind::weight_gradient).kernels = 3;
    }
    signature.has_weight_pass = true;
    signature.output = std::move(output);
  }
};

}  // namespace millrace::nn
