#include <cmath>

#include "nn/layers/layers.hpp"
#include "support/text.hpp"

namespace millrace {
namespace nn {
namespace {

/// The second input is shaped like the first, or is a gate: one position for all of the first's.
class Product final : public Layer {
 public:
  explicit Product(const std::vector<Shape>& inputs)
      : positions_(positions_of(inputs[0])),
        channels_(inputs[0].back()),
        gated_(inputs[0] != inputs[1]) {
    if (gated_ && (inputs[1].back() != channels_ || positions_of(inputs[1]) != 1)) {
      support::fail(
          "its inputs have the shapes {} and {}; make them equal, or give one a single position "
          "with the other's channels",
          to_string(inputs[0]), to_string(inputs[1]));
    }
    Signature& signature = declare();
    signature.output = inputs[0];
    signature.recipe = MultiplyRecipe{};
    signature.input_gradient_reads.inputs = 2;
    const auto elements = static_cast<double>(positions_ * channels_);
    signature.cost(PassKind::forward) = {elements};
    signature.cost(PassKind::input_gradient) = {3 * elements, elements, 0, 2};
  }

  void forward(const Pass& pass) const override { apply(pass, pass.inputs[0], pass.output); }

  void input_gradient(const Pass& pass) const override {
    const void* dy = pass.output_gradient.first;
    if (pass.input_gradients[0] != nullptr) {
      apply(pass, dy, pass.input_gradients[0]);
    }
    if (pass.input_gradients[1] != nullptr && gated_) {
      pass.ops->run(core::ProductSums{shape(pass), dy, pass.inputs[0], pass.input_gradients[1]});
    } else if (pass.input_gradients[1] != nullptr) {
      pass.ops->run(core::Multiply{shape(pass), dy, pass.input_gradients[1], pass.inputs[0]});
    }
  }

 private:
  [[nodiscard]] core::GroupShape shape(const Pass& pass) const {
    return {pass.rows, positions_, channels_};
  }

  /// Multiplies by the second input.
  void apply(const Pass& pass, const void* x, void* y) const {
    pass.ops->run(core::Multiply{shape(pass), x, y, gated_ ? nullptr : pass.inputs[1],
                                 gated_ ? pass.inputs[1] : nullptr});
  }

  std::int64_t positions_;
  std::int64_t channels_;
  bool gated_;
};

class Scale final : public Layer {
 public:
  Scale(const Shape& input, const ScaleOptions& options)
      : positions_(positions_of(input)), channels_(input.back()) {
    StateSpec factors = vector_state("", channels_, {.value = options.initial});
    if (!options.shape.empty()) {
      factors.shape = options.shape;
      factors.strides.assign(options.shape.size(), 1);
    }
    if (!std::isfinite(options.initial) || element_count(factors.shape) != channels_ ||
        std::ranges::max(factors.shape) != channels_) {
      support::fail(
          "its parameter has the shape {} and starts at {}; use a finite value, and a shape with "
          "the {} channels and otherwise only ones",
          to_string(factors.shape), options.initial, channels_);
    }
    Signature& signature = declare();
    signature.output = input;
    signature.recipe = options;
    signature.parameters = {std::move(factors)};
    signature.has_weight_pass = true;
    signature.costs.fill({.flops = 2 * static_cast<double>(positions_ * channels_)});
    signature.cost(PassKind::weight_gradient).kernels = 2;
  }

  void forward(const Pass& pass) const override { apply(pass, pass.inputs[0], pass.output); }

  void input_gradient(const Pass& pass) const override {
    apply(pass, pass.output_gradient.first, pass.input_gradients[0]);
  }

  void weight_gradient(const Pass& pass) const override {
    pass.ops->run(core::ProductSums{.shape = {pass.rows, positions_, channels_},
                                    .dy = pass.output_gradient.first,
                                    .x = pass.inputs[0],
                                    .by_channel = pass.gradients[0]});
  }

 private:
  void apply(const Pass& pass, const void* x, void* y) const {
    pass.ops->run(core::Multiply{.shape = {pass.rows, positions_, channels_},
                                 .x = x,
                                 .y = y,
                                 .by_channel = pass.parameters[0]});
  }

  std::int64_t positions_;
  std::int64_t channels_;
};

}  // namespace
}  // namespace nn

Value Model::multiply(const std::string& name, Value x, Value y) {
  const auto extent = [&](Value value) {
    return std::pair(element_count(shape(value)), shape(value).size());
  };
  if (extent(x) < extent(y)) {
    std::swap(x, y);
  }
  return nn::append_layer(*network_, name, {x, y}, [](const std::vector<Shape>& inputs) {
    return std::make_shared<nn::Product>(inputs);
  });
}

Value Model::scale(const std::string& name, Value x, const ScaleOptions& options) {
  return nn::append_layer<nn::Scale>(*network_, name, x, options);
}

}  // namespace millrace
