#include "nn/layers/layers.hpp"

namespace millrace::nn {
namespace {

/// A norm that uses its running statistics, with the convolution before it. Neither trains. The
/// convolution's weight follows the norm's parameters.
class NormalisedConv final : public Layer {
 public:
  NormalisedConv(const Shape& input, const Node& conv, const NormRecipe& norm) : norm_(norm) {
    const Conv2dOptions& options = *conv.recipe<Conv2dOptions>();
    const core::ImageShape image = image_row(input);
    shape_ = {image, options.channels,
              make_window(image, options.kernel, options.stride, options.padding)};
    Signature& signature = declare();
    signature.output = conv.shape();
    for (const std::int64_t elements : {shape_.weight_elements(), shape_.out_channels}) {
      signature.saved.push_back(
          {.fixed_bytes = elements * size_of(DType::float32), .activations = true});
    }
    signature.always_saves = true;
    const auto elements = static_cast<double>(element_count(signature.output));
    signature.cost(PassKind::forward) = {
        .flops = conv.signature().cost(PassKind::forward).flops + 6 * elements, .kernels = 2};
  }

  void prepare(PassKind /*kind*/, const Pass& pass) const override {
    pass.ops->prepare_normalised_conv(shape(pass.rows), {true, norm_.residual, norm_.relu});
  }

  void forward(const Pass& pass) const override {
    pass.ops->run(core::NormalisedConvolution{.shape = shape(pass.rows),
                                              .relu = norm_.relu,
                                              .norm = {.epsilon = norm_.options.epsilon,
                                                       .x = pass.inputs[0],
                                                       .scale = pass.parameters[0],
                                                       .shift = pass.parameters[1],
                                                       .running_mean = pass.statistics[0],
                                                       .running_variance = pass.statistics[1]},
                                              .weights = pass.weight,
                                              .master_weights = pass.parameters[2],
                                              .residual = norm_.residual ? pass.inputs[1] : nullptr,
                                              .y = pass.output,
                                              .folded_weights = pass.saved[0],
                                              .folded_bias = pass.saved[1]});
  }

 private:
  [[nodiscard]] core::ConvShape shape(std::int64_t rows) const {
    return {with_rows(shape_.input, rows), shape_.out_channels, shape_.window};
  }

  core::ConvShape shape_;
  NormRecipe norm_;
};

}  // namespace

LayerPointer make_normalised_conv(const Shape& input, const Node& conv, const NormRecipe& norm) {
  return std::make_shared<NormalisedConv>(input, conv, norm);
}

}  // namespace millrace::nn
