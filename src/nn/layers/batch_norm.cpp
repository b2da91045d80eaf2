#include <cmath>

#include "nn/layers/layers.hpp"
#include "support/text.hpp"

namespace millrace {
namespace nn {
namespace {

class BatchNorm final : public Layer {
 public:
  BatchNorm(const Shape& input, const NormRecipe& recipe)
      : positions_(positions_of(input)), channels_(input.back()), recipe_(recipe) {
    const BatchNormOptions& options = recipe.options;
    const bool valid = options.momentum >= 0 && options.momentum <= 1 && options.epsilon > 0 &&
                       std::isfinite(options.epsilon);
    if (!valid) {
      support::fail(
          "momentum is {} and epsilon {}; use a momentum from 0 to 1 and an epsilon above 0",
          options.momentum, options.epsilon);
    }
    const Initializer zero{};
    const Initializer one{.value = 1};
    const SavedSpec per_channel{.piece_bytes = channels_ * size_of(DType::float32)};
    const auto elements = static_cast<double>(element_count(input));

    Signature& signature = declare();
    signature.output = input;
    signature.parameters = {vector_state("weight", channels_, one),
                            vector_state("bias", channels_, zero)};
    signature.statistics = {vector_state("running_mean", channels_, zero),
                            vector_state("running_var", channels_, one)};
    signature.saved = {per_channel, per_channel};
    signature.recipe = recipe;
    signature.settings = fmt::format("{} {} {}", options.momentum, options.epsilon, recipe.frozen);
    signature.counts_batches = true;
    signature.input_gradient_reads.inputs = 1;
    signature.input_gradient_reads.output = recipe.residual && recipe.relu;
    signature.takes_two_terms = true;
    // Each direction first reduces and then applies, so it reads x (and the gradient) again.
    signature.cost(PassKind::forward) = {6 * elements, recipe.frozen ? 0 : elements};
    signature.cost(PassKind::input_gradient) = {10 * elements, 2 * elements};
    if (!recipe.frozen) {
      signature.piece_sum_bytes = channels_ * std::int64_t{sizeof(core::PieceSums)};
      signature.fewest_rows = positions_ == 1 ? 2 : 1;
    }
  }

  void forward(const Pass& pass) const override {
    pass.ops->run(core::BatchNormForward{.shape = shape(pass),
                                         .mode = recipe_.frozen ? Mode::evaluate : pass.mode,
                                         .relu = recipe_.relu,
                                         .momentum = recipe_.options.momentum,
                                         .epsilon = recipe_.options.epsilon,
                                         .x = pass.inputs[0],
                                         .residual = recipe_.residual ? pass.inputs[1] : nullptr,
                                         .scale = pass.parameters[0],
                                         .shift = pass.parameters[1],
                                         .running_mean = pass.statistics[0],
                                         .running_variance = pass.statistics[1],
                                         .mean = static_cast<float*>(pass.saved[0]),
                                         .inverse_deviation = static_cast<float*>(pass.saved[1]),
                                         .y = pass.output,
                                         .half = pass.half,
                                         .table = pass.table});
  }

  void input_gradient(const Pass& pass) const override {
    pass.ops->run(
        core::BatchNormBackward{.shape = shape(pass),
                                .relu = recipe_.relu,
                                .dy = pass.output_gradient,
                                .x = pass.inputs[0],
                                .y = pass.output,
                                .scale = pass.parameters[0],
                                .shift = pass.parameters[1],
                                .mean = static_cast<const float*>(pass.saved[0]),
                                .inverse_deviation = static_cast<const float*>(pass.saved[1]),
                                .dx = pass.input_gradients[0],
                                .dresidual = recipe_.residual ? pass.input_gradients[1] : nullptr,
                                .dscale = pass.gradients[0],
                                .dshift = pass.gradients[1],
                                .frozen = recipe_.frozen,
                                .half = pass.half,
                                .table = pass.table});
  }

 private:
  [[nodiscard]] core::NormShape shape(const Pass& pass) const {
    return {positions_, channels_, recipe_.frozen ? core::Runs{pass.rows, pass.rows} : pass.runs};
  }

  std::int64_t positions_;
  std::int64_t channels_;
  NormRecipe recipe_;
};

}  // namespace

LayerPointer make_batch_norm(const Shape& input, const NormRecipe& recipe) {
  return std::make_shared<BatchNorm>(input, recipe);
}

}  // namespace nn

Value Model::batch_norm(const std::string& name, Value x, const BatchNormOptions& options) {
  return nn::append_layer<nn::BatchNorm>(*network_, name, x, nn::NormRecipe{options});
}

}  // namespace millrace
