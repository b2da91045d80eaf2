#include "nn/layers.hpp"
#include "support/text.hpp"

namespace millrace::nn {
namespace {

class Sum final : public Layer {
 public:
  Sum(const Shape& input, int inputs, bool relu) : elements_(element_count(input)), relu_(relu) {
    Signature& signature = declare();
    signature.output = input;
    signature.input_gradient_reads.output = relu;
    signature.takes_two_terms = true;
    const auto elements = static_cast<double>(elements_);
    signature.cost(PassKind::forward) = {elements};
    signature.cost(PassKind::input_gradient) = {elements, (inputs - 1) * (relu ? 2 : 1) * elements};
  }

  void forward(const Pass& pass) const override {
    const core::Terms terms{pass.inputs[0], pass.inputs.size() > 1 ? pass.inputs[1] : nullptr};
    pass.ops->add(pass.rows * elements_, terms, relu_, pass.output);
  }

  void input_gradient(const Pass& pass) const override {
    for (void* gradient : pass.input_gradients) {
      if (gradient == nullptr) {
        continue;
      }
      if (relu_) {
        pass.ops->relu_backward(pass.rows * elements_, pass.output_gradient, pass.output, gradient);
      } else {
        pass.ops->add(pass.rows * elements_, pass.output_gradient, false, gradient);
      }
    }
  }

 private:
  std::int64_t elements_;
  bool relu_;
};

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
    signature.random = true;
    signature.cost(PassKind::forward) = {10 * static_cast<double>(elements_)};
    signature.cost(PassKind::input_gradient) = {static_cast<double>(elements_)};
  }

  void forward(const Pass& pass) const override {
    if (pass.mode == core::Mode::evaluate) {
      pass.ops->add(pass.rows * elements_, {pass.inputs[0]}, false, pass.output);
      return;
    }
    pass.ops->dropout_forward({.rows = pass.rows,
                               .row_elements = elements_,
                               .probability = probability_,
                               .layer = id_,
                               .key = pass.key,
                               .x = pass.inputs[0],
                               .y = pass.output,
                               .mask = static_cast<std::uint8_t*>(pass.saved[0])});
  }

  void input_gradient(const Pass& pass) const override {
    pass.ops->dropout_backward(pass.rows * elements_, probability_, pass.output_gradient.first,
                               static_cast<const std::uint8_t*>(pass.saved[0]),
                               pass.input_gradients[0]);
  }

 private:
  std::int64_t elements_;
  float probability_;
  std::uint32_t id_;
};

}  // namespace

LayerPointer make_sum(const Shape& input, int inputs, bool relu) {
  return std::make_shared<Sum>(input, inputs, relu);
}

LayerPointer make_dropout(const Shape& input, float probability, std::uint32_t id) {
  return std::make_shared<Dropout>(input, probability, id);
}

}  // namespace millrace::nn
