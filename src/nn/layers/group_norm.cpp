#include <cmath>

#include "nn/layers/layers.hpp"
#include "support/text.hpp"

namespace millrace {
namespace nn {
namespace {

class GroupNormLayer final : public Layer {
 public:
  GroupNormLayer(const Shape& input, const GroupNormOptions& options)
      : GroupNormLayer(input, options, {1, positions_of(input), input.back(), options.groups}) {
    declare().recipe = options;
  }

  /// A layer norm has one group, and takes each position as a sample.
  GroupNormLayer(const Shape& input, const LayerNormOptions& options)
      : GroupNormLayer(input, {1, options.epsilon, options.affine},
                       {positions_of(input), 1, input.back()}) {
    declare().recipe = options;
  }

  void forward(const Pass& pass) const override { run_norm(pass, nullptr, pass.output); }

  void input_gradient(const Pass& pass) const override {
    run_norm(pass, pass.output_gradient.first, pass.input_gradients[0]);
  }

  void weight_gradient(const Pass& pass) const override {
    const core::GroupShape all = shape(pass);
    const void* dy = pass.output_gradient.first;
    pass.ops->run(core::ProductSums{all, dy, pass.inputs[0], nullptr, pass.gradients[0],
                                    static_cast<const float*>(pass.saved[0]),
                                    static_cast<const float*>(pass.saved[1])});
    pass.ops->run(
        core::BiasGradient{all.samples * all.positions, all.channels, dy, pass.gradients[1]});
  }

 private:
  GroupNormLayer(const Shape& input, const GroupNormOptions& options, const core::GroupShape& row)
      : row_(row), epsilon_(options.epsilon) {
    const bool valid =
        row.groups > 0 && row.channels % row.groups == 0 && epsilon_ > 0 && std::isfinite(epsilon_);
    if (!valid) {
      support::fail(
          "it has {} groups and an epsilon of {}; use groups that divide its {} channels, and an "
          "epsilon above 0",
          row.groups, epsilon_, row.channels);
    }
    Signature& signature = declare();
    signature.output = input;
    if (options.affine) {
      signature.parameters = {vector_state("weight", row.channels, {.value = 1}),
                              vector_state("bias", row.channels, {})};
    }
    signature.has_weight_pass = options.affine;
    signature.saved.assign(2, {.row_bytes = row.samples * row.groups * size_of(DType::float32)});
    signature.settings = fmt::format("{} {} {}", row.samples, row.groups, epsilon_);
    signature.input_gradient_reads = signature.weight_gradient_reads = {.inputs = 1, .saved = true};
    const auto elements = static_cast<double>(row.elements());
    signature.costs = {PassCost{8 * elements}, PassCost{12 * elements},
                       PassCost{5 * elements, elements, 0, 4}};
  }

  [[nodiscard]] core::GroupShape shape(const Pass& pass) const {
    return {pass.rows * row_.samples, row_.positions, row_.channels, row_.groups};
  }

  void run_norm(const Pass& pass, const void* dy, void* result) const {
    const bool affine = !pass.parameters.empty();
    pass.ops->run(core::GroupNorm{
        shape(pass), epsilon_, pass.inputs[0], dy, affine ? pass.parameters[0] : nullptr,
        affine ? pass.parameters[1] : nullptr, static_cast<float*>(pass.saved[0]),
        static_cast<float*>(pass.saved[1]), result});
  }

  core::GroupShape row_;
  float epsilon_;
};

}  // namespace
}  // namespace nn

Value Model::group_norm(const std::string& name, Value x, const GroupNormOptions& options) {
  return nn::append_layer<nn::GroupNormLayer>(*network_, name, x, options);
}

Value Model::layer_norm(const std::string& name, Value x, const LayerNormOptions& options) {
  return nn::append_layer<nn::GroupNormLayer>(*network_, name, x, options);
}

}  // namespace millrace
