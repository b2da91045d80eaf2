#include "nn/layers/weighted.hpp"
#include "support/text.hpp"

namespace millrace {
namespace nn {
namespace {

class Conv2d final : public Weighted {
 public:
  Conv2d(const Shape& input, const Conv2dOptions& options, std::int64_t padding_channels = 0) {
    if (options.channels < 1) {
      support::fail("it has {} output channels; set `channels` to 1 or more", options.channels);
    }
    shape_.input = image_row(input);
    shape_.input.channels += padding_channels;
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
  }

  void prepare(core::Ops& ops, PassKind pass, std::int64_t rows) const override {
    ops.prepare_conv(shape(rows), pass);
  }

 private:
  void multiply(const Pass& pass, PassKind kind, const void* first, const void* second,
                void* result) const override {
    pass.ops->run(core::Convolution{shape(pass.rows), kind, first, second, result});
  }

  [[nodiscard]] core::ConvShape shape(std::int64_t rows) const {
    return {with_rows(shape_.input, rows), shape_.out_channels, shape_.window};
  }

  core::ConvShape shape_;
};

}  // namespace

LayerPointer make_conv2d(const Shape& input, std::int64_t stored_channels,
                         const Conv2dOptions& options) {
  return std::make_shared<Conv2d>(input, options, stored_channels - input.back());
}

}  // namespace nn

Value Model::conv2d(const std::string& name, Value x, const Conv2dOptions& options) {
  return nn::append_layer<nn::Conv2d>(*network_, name, x, options);
}

}  // namespace millrace
