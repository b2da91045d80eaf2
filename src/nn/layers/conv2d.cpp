#include <numeric>

#include "nn/layers/weighted.hpp"
#include "support/text.hpp"

namespace millrace {
namespace nn {
namespace {

/// The ordinary convolution whose input gradient a transposed one computes.
core::ConvShape mirrored(const core::ImageShape& input, const Conv2dOptions& options) {
  const Size2d extra = options.output_padding;
  const auto side = [](std::int64_t size, int taps, int stride, int pad, int dilation, int more) {
    if (more < 0 || more >= std::max(stride, 1)) {
      support::fail("the output padding is {}; use 0 or more, and less than the stride", more);
    }
    const double exact =
        static_cast<double>(size - 1) * stride - 2.0 * pad + (taps - 1.0) * dilation + more + 1;
    return static_cast<std::int64_t>(std::clamp(exact, 0.0, 0x1p40));
  };
  const core::ImageShape output{1,
                                side(input.height, options.kernel.height, options.stride.height,
                                     options.padding.height, options.dilation.height, extra.height),
                                side(input.width, options.kernel.width, options.stride.width,
                                     options.padding.width, options.dilation.width, extra.width),
                                options.channels};
  require_sizes(row_shape(output));
  return {output, input.channels};
}

class Conv2d final : public Weighted {
 public:
  Conv2d(const Shape& input, const Conv2dOptions& options, const ImageLayout& layout = {})
      : transposed_(options.transposed) {
    if (options.channels < 1) {
      support::fail("it has {} output channels; set `channels` to 1 or more", options.channels);
    }
    const core::ImageShape image = image_row(input);
    if (options.groups < 1 || image.channels % options.groups != 0 ||
        options.channels % options.groups != 0) {
      support::fail("{} groups do not divide its {} input and {} output channels; use some that do",
                    options.groups, image.channels, options.channels);
    }
    if (!transposed_ && (options.output_padding.height != 0 || options.output_padding.width != 0)) {
      support::fail("only a transposed convolution has output padding; leave it out");
    }
    shape_ = transposed_ ? mirrored(image, options) : core::ConvShape{image, options.channels};
    shape_.groups = options.groups;
    shape_.window = make_window(shape_.input, options.kernel, options.stride, options.padding,
                                options.dilation);
    const std::int64_t depth = shape_.weights().channels;
    shape_.input.channels = std::max(shape_.input.channels, layout.channels);

    const auto [filters, height, width, stored_channels] = shape_.weights();
    const std::int64_t stored = element_count({filters, height, width, stored_channels});
    StateSpec weight{"weight",
                     {filters, depth, height, width},
                     {stored / filters, 1, width * stored_channels, stored_channels},
                     stored};
    if (options.fan_out_init) {
      const auto fan_out = static_cast<double>(filters * height * width);
      weight.initializer = {Initializer::Kind::normal, std::sqrt(2 / fan_out)};
    }
    describe(row_shape(transposed_ ? shape_.input : shape_.output()), std::move(weight),
             options.bias, element_count(row_shape(shape_.output())));
    declare().recipe = options;
    declare().settings = fmt::format(
        "{} {} {} {} {} {}", options.stride.height, options.stride.width, options.padding.height,
        options.padding.width, options.dilation.height, options.dilation.width);
    declare().input_gradient_reads = {};
    if (layout.folding.height > 0) {
      fold(layout.folding);
    }
  }

  void prepare(PassKind kind, const Pass& pass) const override {
    pass.ops->prepare_conv(shape(pass.rows), as_computed(kind));
  }

 private:
  /// Transposing swaps the forward pass and the input gradient.
  [[nodiscard]] PassKind as_computed(PassKind kind) const {
    if (!transposed_ || kind == PassKind::weight_gradient) {
      return kind;
    }
    return kind == PassKind::forward ? PassKind::input_gradient : PassKind::forward;
  }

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
    signature.always_saves = signature.folds_weights = true;
    ++signature.cost(PassKind::forward).kernels;
  }

  void multiply(const Pass& pass, PassKind kind, const void* first, const void* second,
                void* result) const override {
    if (transposed_ && kind == PassKind::weight_gradient) {
      std::swap(first, second);
    }
    core::Convolution product{shape(pass.rows), as_computed(kind), first, second, result};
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
    return {with_rows(shape_.input, rows), shape_.out_channels, shape_.window, shape_.groups};
  }

  bool transposed_;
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
