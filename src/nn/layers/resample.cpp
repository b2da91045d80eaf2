#include <algorithm>

#include "nn/layers/layers.hpp"
#include "support/text.hpp"

namespace millrace {
namespace nn {
namespace {

core::AxisMap resized_axis(std::int64_t size, int outputs, Resizing mode) {
  if (outputs < 1 || std::max<std::int64_t>(size, outputs) > core::kMaxResizedSide) {
    support::fail("a side goes from {} to {} pixels; keep both from 1 to {}", size, outputs,
                  core::kMaxResizedSide);
  }
  const auto inputs = static_cast<int>(size);
  if (mode == Resizing::nearest) {
    return {inputs, outputs, inputs, 0, outputs};
  }
  if (mode == Resizing::bilinear_aligned) {
    return {inputs, outputs, inputs - 1, 0, std::max(outputs - 1, 1), true};
  }
  return {inputs, outputs, 2 * inputs, inputs - outputs, 2 * outputs, true};
}

core::AxisMap padded_axis(std::int64_t size, std::int64_t before, std::int64_t after) {
  constexpr std::int64_t kLongest = 1 << 28;
  const std::int64_t outputs = size + before + after;
  if (outputs < 1 || std::max(outputs, size) > kLongest || std::min(before, after) < -size) {
    support::fail("margins of {} and {} do not suit a side of {} pixels; leave 1 to {}", before,
                  after, size, kLongest);
  }
  return {static_cast<int>(size), static_cast<int>(outputs), 1, static_cast<int>(-before)};
}

class Resampling final : public Layer {
 public:
  Resampling(const Shape& input, Size2d size, Resizing mode)
      : Resampling(input.back(), resized_axis(image_row(input).height, size.height, mode),
                   resized_axis(image_row(input).width, size.width, mode), mode) {}

  Resampling(const Shape& input, const Margins& margins)
      : Resampling(input.back(), padded_axis(image_row(input).height, margins.top, margins.bottom),
                   padded_axis(image_row(input).width, margins.left, margins.right), margins) {}

  void forward(const Pass& pass) const override {
    pass.ops->run(
        core::Resample{pass.rows, channels_, down_, across_, false, pass.inputs[0], pass.output});
  }

  void input_gradient(const Pass& pass) const override {
    pass.ops->run(core::Resample{pass.rows, channels_, down_, across_, true,
                                 pass.output_gradient.first, pass.input_gradients[0]});
  }

 private:
  Resampling(std::int64_t channels, const core::AxisMap& down, const core::AxisMap& across,
             const Recipe& recipe)
      : channels_(channels), down_(down), across_(across) {
    Signature& signature = declare();
    signature.output = {down.outputs, across.outputs, channels};
    signature.recipe = recipe;
    signature.settings = fmt::format("{} {} {} {} {}", down.step, down.start, across.step,
                                     across.start, down.blends);
    signature.costs.fill(
        {.flops = (down.blends ? 8 : 1) * static_cast<double>(element_count(signature.output))});
  }

  std::int64_t channels_;
  core::AxisMap down_;
  core::AxisMap across_;
};

}  // namespace
}  // namespace nn

Value Model::resize(const std::string& name, Value x, Size2d size, Resizing mode) {
  return nn::append_layer<nn::Resampling>(*network_, name, x, size, mode);
}

Value Model::pad(const std::string& name, Value x, const Margins& margins) {
  return nn::append_layer<nn::Resampling>(*network_, name, x, margins);
}

}  // namespace millrace
