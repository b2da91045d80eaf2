#include "nn/layers/layers.hpp"
#include "support/text.hpp"

namespace millrace {
namespace nn {
namespace {

class Dropout final : public Layer {
 public:
  Dropout(const Shape& input, float probability, std::uint32_t id)
      : elements_(element_count(input)), probability_(probability), id_(id) {
    const bool valid = probability >= 0 && probability < 1;
    if (!valid) {
      support::fail("the probability is {}; use one from 0 up to, but not including, 1",
                    probability);
    }
    Signature& signature = declare();
    signature.output = input;
    signature.saved = {{.row_bytes = elements_}};
    signature.settings = fmt::format("{}", probability);
    signature.recipe = DropoutRecipe{probability};
    signature.random = true;
    signature.cost(PassKind::forward) = {10 * static_cast<double>(elements_)};
    signature.cost(PassKind::input_gradient) = {static_cast<double>(elements_)};
  }

  void forward(const Pass& pass) const override {
    if (pass.mode == Mode::evaluate) {
      pass.ops->run(core::Add{pass.rows * elements_, {pass.inputs[0]}, false, pass.output});
      return;
    }
    pass.ops->run(core::DropoutForward{.rows = pass.rows,
                                       .row_elements = elements_,
                                       .probability = probability_,
                                       .layer = id_,
                                       .key = pass.key,
                                       .x = pass.inputs[0],
                                       .y = pass.output,
                                       .mask = static_cast<std::uint8_t*>(pass.saved[0])});
  }

  void input_gradient(const Pass& pass) const override {
    pass.ops->run(core::DropoutBackward{
        pass.rows * elements_, probability_, pass.output_gradient.first,
        static_cast<const std::uint8_t*>(pass.saved[0]), pass.input_gradients[0]});
  }

 private:
  std::int64_t elements_;
  float probability_;
  std::uint32_t id_;
};

}  // namespace
}  // namespace nn

Value Model::dropout(const std::string& name, Value x, float probability) {
  return nn::append_layer<nn::Dropout>(*network_, name, x, probability,
                                       nn::next_random_id(*network_));
}

}  // namespace millrace
