#include <algorithm>
#include <cmath>

#include "nn/layers/layers.hpp"
#include "support/text.hpp"

namespace millrace {
namespace nn {
namespace {

/// Turns a field of the batch into activations.
class Input final : public Layer {
 public:
  Input(const Shape& shape, const ImageLayout& layout, const InputOptions& options) {
    if (options.dtype != DType::float32 && options.dtype != DType::uint8) {
      support::fail("its type is {}; an input is float32 or uint8", to_string(options.dtype));
    }
    Shape& output = declare().output = shape;
    output.back() = layout.channels;
    if (layout.folding.height > 0) {
      output = row_shape(layout.folding.folded(1));
    }
    conversion_.folding = layout.folding;
    conversion_.positions = positions_of(output);
    conversion_.channels = shape.back();
    conversion_.padded_channels = output.back();
    conversion_.dtype = options.dtype;
    conversion_.per_channel = std::max(options.mean.size(), options.deviation.size()) > 1;
    const std::int64_t entries = conversion_.per_channel ? shape.back() : 1;
    for (std::int64_t channel = 0; channel < entries; ++channel) {
      const double mean = entry(options.mean, channel, 0);
      const double deviation = entry(options.deviation, channel, 1);
      if (!std::isfinite(mean) || !std::isfinite(deviation) || deviation <= 0) {
        support::fail(
            "a mean is {} and its deviation {}; use finite values and a deviation above 0", mean,
            deviation);
      }
      const double range = options.dtype == DType::uint8 ? 255 : 1;
      conversion_.scale[channel] = static_cast<float>(1 / (range * deviation));
      conversion_.shift[channel] = static_cast<float>(-mean / deviation);
      declare().settings += fmt::format("{} {} {};", to_string(options.dtype), mean, deviation);
    }
    declare().recipe = options;
  }

  void forward(const Pass& pass) const override {
    core::InputConversion conversion = conversion_;
    conversion.positions *= pass.rows;
    conversion.x = pass.inputs[0];
    conversion.y = pass.output;
    pass.ops->run(conversion);
  }

 private:
  [[nodiscard]] double entry(const std::vector<float>& values, std::int64_t channel,
                             double otherwise) const {
    if (values.size() <= 1) {
      return values.empty() ? otherwise : values[0];
    }
    if (std::ssize(values) != conversion_.channels ||
        conversion_.channels > core::kMaxNormalisedChannels) {
      support::fail(
          "it has {} channels and {} means or deviations; give one for all, or one for each of at "
          "most {} channels",
          conversion_.channels, values.size(), core::kMaxNormalisedChannels);
    }
    return values[channel];
  }

  core::InputConversion conversion_;
};

}  // namespace

LayerPointer make_input(const Shape& shape, const ImageLayout& layout,
                        const InputOptions& options) {
  return std::make_shared<Input>(shape, layout, options);
}

}  // namespace nn

Value Model::input(const std::string& name, const Shape& shape, const InputOptions& options) {
  return nn::append(*network_, name, nn::NodeKind::input, {}, [&](nn::Node& node) {
    if (shape.empty()) {
      support::fail("its shape is empty; use [1] for one number per row");
    }
    nn::require_sizes(shape);
    node.layer = nn::make_input(shape, {shape.back()}, options);
    node.field = {name, options.dtype, shape};
  });
}

}  // namespace millrace
