#include <algorithm>

#include "nn/layers/layers.hpp"
#include "support/text.hpp"

namespace millrace {
namespace nn {
namespace {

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
    declare().recipe = ConcatRecipe{};
    declare().costs.fill({.kernels = static_cast<int>(parts.size())});
  }

  void forward(const Pass& pass) const override {
    for (std::size_t part = 0; part < pass.inputs.size(); ++part) {
      const std::int64_t width = edges_[part + 1] - edges_[part];
      pass.ops->run(core::ColumnCopy{pass.rows * positions_, width, pass.inputs[part], width, 0,
                                     pass.output, edges_.back(), edges_[part]});
    }
  }

  void input_gradient(const Pass& pass) const override {
    for (std::size_t part = 0; part < pass.input_gradients.size(); ++part) {
      if (pass.input_gradients[part] != nullptr) {
        const std::int64_t width = edges_[part + 1] - edges_[part];
        pass.ops->run(core::ColumnCopy{pass.rows * positions_, width, pass.output_gradient.first,
                                       edges_.back(), edges_[part], pass.input_gradients[part],
                                       width, 0});
      }
    }
  }

 private:
  std::int64_t positions_ = 0;
  std::vector<std::int64_t> edges_{0};
};

}  // namespace
}  // namespace nn

Value Model::concat(const std::string& name, const std::vector<Value>& parts) {
  return nn::append_layer(*network_, name, parts, [](const std::vector<Shape>& shapes) {
    return std::make_shared<nn::Concat>(shapes);
  });
}

}  // namespace millrace
