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

    Signature& signature = declare();
    signature.output = pools() ? row_shape(recipe.pool.output()) : input;
    signature.parameters = {vector_state("weight", channels_, one),
                            vector_state("bias", channels_, zero)};
    signature.statistics = {vector_state("running_mean", channels_, zero),
                            vector_state("running_var", channels_, one)};
    // The mean and the inverse deviation of each norm, and then the winners or the mask.
    signature.saved.assign(2 * norms(), {.piece_bytes = channels_ * size_of(DType::float32)});
    const std::int64_t elements = element_count(input);
    if (pools()) {
      signature.saved.push_back({.row_bytes = element_count(signature.output)});
    } else if (masks()) {
      const bool packs = channels_ % core::kMaskChannels == 0;
      signature.saved.push_back(
          {.row_bytes = packs ? elements / 4 : elements, .activations = packs});
    }
    signature.recipe = recipe;
    signature.settings = fmt::format("{} {} {} {}", options.momentum, options.epsilon,
                                     recipe.frozen, static_cast<int>(recipe.function));
    signature.counts_batches = true;
    signature.input_gradient_reads.inputs = norms();
    signature.takes_two_terms = true;
    declare_costs(static_cast<double>(elements));
    if (!recipe.frozen) {
      signature.piece_sum_bytes = channels_ * std::int64_t{sizeof(core::PieceSums)};
      signature.fewest_rows = positions_ == 1 ? 2 : 1;
    }
  }

  void prepare(PassKind kind, const Pass& pass) const override {
    const bool backward = kind != PassKind::forward;
    const bool measures = backward || (!recipe_.frozen && pass.mode != Mode::evaluate);
    if (measures && shape(pass).runs.ranks == 1) {
      pass.ops->prepare_norm({shape(pass), backward, recipe_.relu, recipe_.residual,
                              recipe_.shortcut.has_value(), recipe_.pool});
    }
  }

  void forward(const Pass& pass) const override {
    const auto norm = [&](std::size_t index, const BatchNormOptions& options) {
      return core::Norm{.momentum = options.momentum,
                        .epsilon = options.epsilon,
                        .x = pass.inputs[index],
                        .scale = pass.parameters[2 * index],
                        .shift = pass.parameters[2 * index + 1],
                        .running_mean = pass.statistics[2 * index],
                        .running_variance = pass.statistics[2 * index + 1],
                        .mean = static_cast<float*>(pass.saved[2 * index]),
                        .inverse_deviation = static_cast<float*>(pass.saved[2 * index + 1])};
    };
    auto* bytes = static_cast<std::uint8_t*>(pass.saved.back());
    pass.ops->run(core::BatchNormForward{
        .shape = shape(pass),
        .mode = recipe_.frozen ? Mode::evaluate : pass.mode,
        .relu = recipe_.relu,
        .norm = norm(0, recipe_.options),
        .shortcut = recipe_.shortcut ? norm(1, *recipe_.shortcut) : core::Norm{},
        .residual = recipe_.residual && !recipe_.shortcut ? pass.inputs[1] : nullptr,
        .pool = recipe_.pool,
        .y = pass.output,
        .mask = masks() ? bytes : nullptr,
        .winners = pools() ? bytes : nullptr,
        .half = pass.half,
        .table = pass.table,
        .function = recipe_.function});
  }

  void input_gradient(const Pass& pass) const override {
    const auto norm = [&](std::size_t index) {
      return core::NormGradient{
          .x = pass.inputs[index],
          .scale = pass.parameters[2 * index],
          .shift = pass.parameters[2 * index + 1],
          .mean = static_cast<const float*>(pass.saved[2 * index]),
          .inverse_deviation = static_cast<const float*>(pass.saved[2 * index + 1]),
          .dx = pass.input_gradients[index],
          .dscale = pass.gradients[2 * index],
          .dshift = pass.gradients[2 * index + 1]};
    };
    const auto* bytes = static_cast<const std::uint8_t*>(pass.saved.back());
    pass.ops->run(core::BatchNormBackward{
        .shape = shape(pass),
        .relu = recipe_.relu,
        .dy = pass.output_gradient,
        .norm = norm(0),
        .shortcut = recipe_.shortcut ? norm(1) : core::NormGradient{},
        .pool = recipe_.pool,
        .mask = masks() ? bytes : nullptr,
        .winners = pools() ? bytes : nullptr,
        .dresidual = recipe_.residual && !recipe_.shortcut ? pass.input_gradients[1] : nullptr,
        .frozen = recipe_.frozen,
        .half = pass.half,
        .table = pass.table,
        .function = recipe_.function});
  }

 private:
  [[nodiscard]] std::size_t norms() const { return recipe_.shortcut ? 2 : 1; }
  [[nodiscard]] bool pools() const { return recipe_.pool.input.channels > 0; }
  [[nodiscard]] bool masks() const { return recipe_.residual && recipe_.relu; }

  /// Each direction first reduces and then applies, so it reads x again, and the gradient too.
  void declare_costs(double elements) {
    Signature& signature = declare();
    const double inputs = static_cast<double>(norms()) * elements;
    signature.cost(PassKind::forward) =
        recipe_.frozen ? PassCost{6 * inputs} : PassCost{6 * inputs, inputs, inputs, 2};
    // Counted for two terms where a residual block follows, and for bf16: winners and mask are
    // small.
    const auto outputs = static_cast<double>(element_count(signature.output));
    const double terms = pools() ? 2.5 * outputs : recipe_.residual ? 2.0625 * elements : elements;
    const bool writes_their_sum = recipe_.residual && !recipe_.shortcut;
    signature.cost(PassKind::input_gradient) = {
        10 * inputs, inputs + (writes_their_sum ? elements : terms),
        inputs + terms + (writes_their_sum ? elements : 0), 2};
  }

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
