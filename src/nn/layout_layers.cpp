// Layers that rearrange or convert values.

#include <algorithm>
#include <cmath>

#include "nn/layers.hpp"
#include "support/text.hpp"

namespace millrace::nn {
namespace {

class Input final : public Layer {
 public:
  Input(const Shape& shape, std::int64_t stored_channels, const InputOptions& options) {
    if (options.dtype != DType::float32 && options.dtype != DType::uint8) {
      support::fail("its type is {}; an input is float32 or uint8", to_string(options.dtype));
    }
    conversion_.positions = positions_of(shape);
    conversion_.channels = shape.back();
    conversion_.padded_channels = stored_channels;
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
    }
    declare().output = shape;
    declare().output.back() = stored_channels;
  }

  void forward(const Pass& pass) const override {
    core::InputConversion conversion = conversion_;
    conversion.positions *= pass.rows;
    conversion.x = pass.inputs[0];
    conversion.y = pass.output;
    pass.ops->convert_input(conversion);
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

class Flatten final : public Layer {
 public:
  explicit Flatten(const Shape& input) : positions_(positions_of(input)), channels_(input.back()) {
    declare().output = {positions_ * channels_};
  }

  void forward(const Pass& pass) const override {
    transpose(pass, positions_, channels_, pass.inputs[0], pass.output);
  }

  void input_gradient(const Pass& pass) const override {
    transpose(pass, channels_, positions_, pass.output_gradient.first, pass.input_gradients[0]);
  }

 private:
  static void transpose(const Pass& pass, std::int64_t outer, std::int64_t inner, const void* from,
                        void* to) {
    if (outer == 1 || inner == 1) {
      pass.ops->add(pass.rows * outer * inner, {from}, false, to);
    } else {
      pass.ops->transpose(pass.rows, outer, inner, from, to);
    }
  }

  std::int64_t positions_;
  std::int64_t channels_;
};

class Concat final : public Layer {
 public:
  explicit Concat(const std::vector<Shape>& parts) {
    if (parts.empty()) {
      support::fail("it has no inputs; give it one or more");
    }
    Shape output = parts[0];
    for (const Shape& part : parts) {
      if (!std::equal(part.begin(), part.end() - 1, output.begin(), output.end() - 1)) {
        support::fail("its inputs have the shapes {} and {}; only their last sizes may differ",
                      to_string(parts[0]), to_string(part));
      }
      edges_.push_back(edges_.back() + part.back());
    }
    output.back() = edges_.back();
    positions_ = positions_of(output);
    declare().output = std::move(output);
  }

  void forward(const Pass& pass) const override {
    for (std::size_t part = 0; part < pass.inputs.size(); ++part) {
      const std::int64_t width = edges_[part + 1] - edges_[part];
      pass.ops->copy_columns({pass.rows * positions_, width, pass.inputs[part], width, 0,
                              pass.output, edges_.back(), edges_[part]});
    }
  }

  void input_gradient(const Pass& pass) const override {
    for (std::size_t part = 0; part < pass.input_gradients.size(); ++part) {
      if (pass.input_gradients[part] != nullptr) {
        const std::int64_t width = edges_[part + 1] - edges_[part];
        pass.ops->copy_columns({pass.rows * positions_, width, pass.output_gradient.first,
                                edges_.back(), edges_[part], pass.input_gradients[part], width, 0});
      }
    }
  }

 private:
  std::int64_t positions_ = 0;
  std::vector<std::int64_t> edges_{0};
};

}  // namespace

LayerPointer make_input(const Shape& shape, std::int64_t stored_channels,
                        const InputOptions& options) {
  return std::make_shared<Input>(shape, stored_channels, options);
}

LayerPointer make_flatten(const Shape& input) {
  return std::make_shared<Flatten>(input);
}

LayerPointer make_concat(const std::vector<Shape>& parts) {
  return std::make_shared<Concat>(parts);
}

}  // namespace millrace::nn
