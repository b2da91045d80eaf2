#include <numeric>

#include "nn/layers/weighted.hpp"
#include "support/text.hpp"

namespace millrace {
namespace nn {
namespace {

class Conv2d final : public Weighted {
 public:
  Conv2d(const Shape& input, const Conv2dOptions& options, const ImageLayout& layout = {}) {
    if (options.channels < 1) {
      support::fail("it has {} output channels; set `channels` to 1 or more", options.channels);
    }
    shape_.input = image_row(input);
    shape_.input.channels = std::max(shape_.input.channels, layout.channels);
    shape_.out_channels = options.channels;
    shape_.window = make_window(shape_.input, options.kernel, options.stride, options.padding);

    const std::int64_t stored_channels = shape_.input.channels;
    const std::int64_t height = options.kernel.height;
    const std::int64_t width = options.kernel.width;
    const std::int64_t stored = element_count({options.channels, height, width, stored_channels});
    StateSpec weight{"weight",
                     {options.channels, input[2], height, width},
                     {stored / options.channels, 1, width * stored_channels, stored_channels},
                     stored};
    if (options.fan_out_init) {
      const auto fan_out = static_cast<double>(options.channels * height * width);
      weight.initializer = {Initializer::Kind::normal, std::sqrt(2 / fan_out)};
    }
    describe(row_shape(shape_.output()), std::move(weight), options.bias);
    declare().recipe = options;
    declare().input_gradient_reads = {};
    if (layout.folding.height > 0) {
      fold(layout.folding);
    }
  }

  void prepare(PassKind kind, const Pass& pass) const override {
    pass.ops->prepare_conv(shape(pass.rows), kind);
  }

 private:
  /// The weights stay as they are stored, and each forward pass folds them as the image is folded.
  void fold(const core::Folding& image) {
    const core::ImageShape output = shape_.output();
    folding_ = {.height = shape_.window.height,
                .width = shape_.window.width,
                .channels = static_cast<int>(shape_.input.channels),
                .block_height = image.block_height,
                .block_width = image.block_width,
                .folded_height = static_cast<int>(image.folded_height - output.height + 1),
                .folded_width = static_cast<int>(image.folded_width - output.width + 1),
                .part_channels = image.part_channels};
    shape_.input = image.folded(1);
    shape_.window = {folding_.folded_height, folding_.folded_width};
    Signature& signature = declare();
    signature.saved = {
        {.fixed_bytes = shape_.weight_elements() * size_of(DType::float32), .activations = true}};
    signature.always_saves = true;
    ++signature.cost(PassKind::forward).kernels;
  }

  void multiply(const Pass& pass, PassKind kind, const void* first, const void* second,
                void* result) const override {
    core::Convolution product{shape(pass.rows), kind, first, second, result};
    if (folding_.height > 0 && kind == PassKind::forward) {
      const core::ImageShape weights = folding_.folded(shape_.out_channels);
      pass.ops->run(core::InputConversion{.positions = weights.pixels(),
                                          .channels = folding_.channels,
                                          .padded_channels = weights.channels,
                                          .x = pass.parameters[0],
                                          .y = pass.saved[0],
                                          .folding = folding_});
      product.second = pass.saved[0];
    } else {
      product.folding = folding_;
    }
    pass.ops->run(product);
  }

  [[nodiscard]] core::ConvShape shape(std::int64_t rows) const {
    return {with_rows(shape_.input, rows), shape_.out_channels, shape_.window};
  }

  core::ConvShape shape_;
  core::Folding folding_;  ///< Of the weights.
};

}  // namespace

ImageLayout layout_for(const Shape& image, Precision precision, const Conv2dOptions* only_reader) {
  constexpr std::int64_t kTensorCoreBytes = 16;
  const std::int64_t multiple = precision == Precision::fp32
                                    ? 1
                                    : kTensorCoreBytes / size_of(core::activation_dtype(precision));
  const ImageLayout padded{core::round_up(image.back(), multiple)};
  if (only_reader == nullptr || image.back() >= multiple) {
    return padded;
  }
  const core::ImageShape input = image_row(image);
  const core::Window window =
      make_window(input, only_reader->kernel, only_reader->stride, only_reader->padding);
  const std::int64_t block = std::int64_t{window.stride_height} * window.stride_width;
  const std::int64_t filter = padded.channels * window.height * window.width;
  if (block >= filter) {  // It could not gain, and the products below could overflow.
    return padded;
  }
  const std::int64_t part = core::round_up(input.channels, multiple / std::gcd(multiple, block));
  const std::int64_t high = (window.height - 1) / window.stride_height + 1;
  const std::int64_t wide = (window.width - 1) / window.stride_width + 1;
  const core::ImageShape output = window.output(input, 1);
  const core::ImageShape folded{1, output.height + high - 1, output.width + wide - 1, block * part};
  // It must save bytes, and a quarter of the arithmetic.
  if (4 * high * wide * folded.channels > 3 * filter ||
      folded.elements() >= input.pixels() * padded.channels) {
    return padded;
  }
  const auto narrow = [](std::int64_t size) { return static_cast<int>(size); };
  return {padded.channels,
          {narrow(input.height), narrow(input.width), narrow(input.channels), window.stride_height,
           window.stride_width, window.pad_height, window.pad_width, narrow(folded.height),
           narrow(folded.width), narrow(part)}};
}

LayerPointer make_conv2d(const Shape& input, const ImageLayout& layout,
                         const Conv2dOptions& options) {
  return std::make_shared<Conv2d>(input, options, layout);
}

}  // namespace nn

Value Model::conv2d(const std::string& name, Value x, const Conv2dOptions& options) {
  return nn::append_layer<nn::Conv2d>(*network_, name, x, options);
}

}  // namespace millrace
