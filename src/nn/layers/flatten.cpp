#include "nn/layers/layers.hpp"

namespace millrace {
namespace nn {
namespace {

class Flatten final : public Layer {
 public:
  explicit Flatten(const Shape& input) : positions_(positions_of(input)), channels_(input.back()) {
    declare().output = {positions_ * channels_};
    declare().recipe = FlattenRecipe{};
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
      pass.ops->run(core::Add{pass.rows * outer * inner, {from}, false, to});
    } else {
      pass.ops->run(core::Transpose{pass.rows, outer, inner, from, to});
    }
  }

  std::int64_t positions_;
  std::int64_t channels_;
};

}  // namespace
}  // namespace nn

Value Model::flatten(const std::string& name, Value x) {
  return nn::append_layer<nn::Flatten>(*network_, name, x);
}

}  // namespace millrace
