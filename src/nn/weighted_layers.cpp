// Convolution and linear: the layers with a separate weight-gradient pass.

#include <cmath>

#include "nn/layers.hpp"
#include "support/text.hpp"

namespace millrace::nn {
namespace {

/// The declarations and the bias that both layers share.
class Weighted : public Layer {
 protected:
  void describe(Shape output, StateSpec weight, bool bias) {
    Signature& signature = declare();
    const auto elements = static_cast<double>(element_count(output));
    const std::int64_t fan_in = element_count(weight.shape) / weight.shape[0];
    const Initialiser uniform{Initialiser::Kind::uniform, 1 / std::sqrt(fan_in)};
    if (weight.initialiser.kind == Initialiser::Kind::constant) {
      weight.initialiser = uniform;
    }
    signature.parameters = {std::move(weight)};
    signature.costs.fill({.flops = 2 * elements * static_cast<double>(fan_in)});
    if (bias) {
      signature.parameters.push_back(vector_state("bias", output.back(), uniform));
      signature.cost(PassKind::forward).extra_elements = 2 * elements;
      signature.cost(PassKind::weight_gradient).extra_elements = elements;
    }
    signature.has_weight_pass = true;
    signature.output = std::move(output);
  }

  void add_bias(const Pass& pass) const {
    if (pass.parameters.size() > 1) {
      const Shape& output = signature().output;
      pass.ops->add_bias(pass.rows * positions_of(output), output.back(), pass.parameters[1],
                         pass.output);
    }
  }

  void bias_gradient(const Pass& pass) const {
    if (pass.gradients.size() > 1) {
      const Shape& output = signature().output;
      pass.ops->bias_gradient(pass.rows * positions_of(output), output.back(),
                              pass.output_gradient.first, pass.gradients[1]);
    }
  }
};

class Conv2d final : public Weighted {
 public:
  Conv2d(const Shape& input, std::int64_t stored_channels, const Conv2dOptions& options) {
    if (options.channels < 1) {
      support::fail("it has {} output channels; set `channels` to 1 or more", options.channels);
    }
    shape_.input = image_row(input);
    shape_.input.channels = stored_channels;
    shape_.out_channels = options.channels;
    shape_.window = make_window(shape_.input, options.kernel, options.stride, options.padding);

    const std::int64_t height = options.kernel.height;
    const std::int64_t width = options.kernel.width;
    const std::int64_t stored = element_count({options.channels, height, width, stored_channels});
    StateSpec weight{"weight",
                     {options.channels, input[2], height, width},
                     {stored / options.channels, 1, width * stored_channels, stored_channels},
                     stored};
    if (options.fan_out_init) {
      const auto fan_out = static_cast<double>(options.channels * height * width);
      weight.initialiser = {Initialiser::Kind::normal, std::sqrt(2 / fan_out)};
    }
    describe(row_shape(shape_.output()), std::move(weight), options.bias);
  }

  void prepare(core::Ops& ops, PassKind pass, std::int64_t rows) const override {
    constexpr std::array kPasses{core::ConvPass::forward, core::ConvPass::input_gradient,
                                 core::ConvPass::weight_gradient};
    ops.prepare_conv(shape(rows), kPasses[static_cast<std::size_t>(pass)]);
  }

  void forward(const Pass& pass) const override {
    pass.ops->conv_forward(shape(pass.rows), pass.inputs[0], pass.weight, pass.output);
    add_bias(pass);
  }

  void input_gradient(const Pass& pass) const override {
    pass.ops->conv_input_gradient(shape(pass.rows), pass.output_gradient.first, pass.weight,
                                  pass.input_gradients[0]);
  }

  void weight_gradient(const Pass& pass) const override {
    pass.ops->conv_weight_gradient(shape(pass.rows), pass.inputs[0], pass.output_gradient.first,
                                   pass.gradients[0]);
    bias_gradient(pass);
  }

 private:
  [[nodiscard]] core::ConvShape shape(std::int64_t rows) const {
    return {with_rows(shape_.input, rows), shape_.out_channels, shape_.window};
  }

  core::ConvShape shape_;
};

class Linear final : public Weighted {
 public:
  Linear(const Shape& input, const LinearOptions& options)
      : shape_{positions_of(input), input.back(), options.features} {
    if (options.features < 1) {
      support::fail("it has {} outputs; set `features` to 1 or more", options.features);
    }
    Shape output = input;
    output.back() = options.features;
    const Shape weight{shape_.outputs, shape_.inputs};
    describe(output, {"weight", weight, {shape_.inputs, 1}, element_count(weight)}, options.bias);
  }

  void forward(const Pass& pass) const override {
    pass.ops->linear_forward(shape(pass.rows), pass.inputs[0], pass.weight, pass.output);
    add_bias(pass);
  }

  void input_gradient(const Pass& pass) const override {
    pass.ops->linear_input_gradient(shape(pass.rows), pass.output_gradient.first, pass.weight,
                                    pass.input_gradients[0]);
  }

  void weight_gradient(const Pass& pass) const override {
    pass.ops->linear_weight_gradient(shape(pass.rows), pass.inputs[0], pass.output_gradient.first,
                                     pass.gradients[0]);
    bias_gradient(pass);
  }

 private:
  [[nodiscard]] core::LinearShape shape(std::int64_t rows) const {
    return {rows * shape_.rows, shape_.inputs, shape_.outputs};
  }

  core::LinearShape shape_;
};

}  // namespace

LayerPointer make_conv2d(const Shape& input, std::int64_t stored_channels,
                         const Conv2dOptions& options) {
  return std::make_shared<Conv2d>(input, stored_channels, options);
}

LayerPointer make_linear(const Shape& input, const LinearOptions& options) {
  return std::make_shared<Linear>(input, options);
}

}  // namespace millrace::nn
