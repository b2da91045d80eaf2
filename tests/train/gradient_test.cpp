// Every layer's gradients against central differences of the loss.

#include <functional>

#include "train/training.hpp"

namespace millrace::test {
namespace {

struct LayerCase {
  const char* name;
  std::function<Value(Model&, Value)> add;
};

/// A linear layer in front gives the layer under test an input whose gradient is needed.
Model probed(const std::function<Value(Model&, Value)>& add, bool labels, bool cross_entropy) {
  Model model;
  const Value y = add(model, model.linear("probe", model.input("x", {4, 3, 2}), {.features = 3}));
  Shape shape = model.shape(y);
  shape.resize(shape.size() - (labels ? 1 : 0));
  const Value target = labels ? model.labels("y", shape) : model.target("y", shape);
  if (cross_entropy) {
    model.cross_entropy(y, target, 0.5F);
  } else {
    model.mse(y, target);
  }
  return model;
}

/// The step is small enough to cross no ReLU's kink here, and large enough for fp32's rounding of
/// the loss to leave three digits.
void expect_matches_differences(const Model& model, bool random) {
  constexpr float kStep = 1e-3F;
  const Recipe run{.plan = {.batch = 2}};
  const TensorMap batch = random_batch(model, 2, 0);
  Trainer trainer = make_trainer(model, run);
  TensorMap weights = trainer.weights();
  const auto loss = [&] {
    if (random) {  // Only a new run draws the same masks again.
      trainer = make_trainer(model, run);
    }
    trainer.set_weights(weights);
    return trainer.forward_backward(views_of(batch)).loss();
  };
  std::vector<float> analytic;
  std::vector<double> numeric;
  for (const auto& [name, gradient] : first_gradients(model, run)) {
    const std::span<float> values = weights.at(name).values<float>();
    for (std::size_t i = 0; i < values.size(); i += 1 + values.size() / 8) {
      const float original = values[i];
      values[i] = original + kStep;
      const double above = loss();
      values[i] = original - kStep;
      numeric.push_back((above - loss()) / (2 * kStep));
      analytic.push_back(gradient.values<float>()[i]);
      values[i] = original;
    }
  }
  EXPECT_LT(relative_error(analytic, numeric), 2e-3);
}

TEST_F(Training, EveryLayerPassesAFiniteDifferenceCheck) {
  const std::vector<LayerCase> cases{
      {"conv",
       [](Model& m, Value x) {
         return m.conv2d("l", x, {.channels = 2, .kernel = {3, 2}, .stride = {2, 1}, .padding = 1});
       }},
      {"grouped, dilated conv",
       [](Model& m, Value x) {
         return m.conv2d("l", x,
                         {.channels = 6, .kernel = 2, .padding = 1, .groups = 3, .dilation = 2});
       }},
      {"transposed conv",
       [](Model& m, Value x) {
         return m.conv2d("l", x,
                         {.channels = 2,
                          .kernel = 3,
                          .stride = 2,
                          .padding = 1,
                          .transposed = true,
                          .output_padding = {1, 0}});
       }},
      {"group norm", [](Model& m, Value x) { return m.group_norm("l", x, {.groups = 3}); }},
      {"layer norm", [](Model& m, Value x) { return m.layer_norm("l", x, {.epsilon = 0.1F}); }},
      {"gelu", [](Model& m, Value x) { return m.activation("l", x, Activation::gelu); }},
      {"batch norm, silu",
       [](Model& m, Value x) { return m.activation("r", m.batch_norm("l", x), Activation::silu); }},
      {"multiply", [](Model& m, Value x) { return m.multiply("l", x, m.batch_norm("n", x)); }},
      {"gate", [](Model& m, Value x) { return m.multiply("l", m.global_average_pool("p", x), x); }},
      {"scale", [](Model& m, Value x) { return m.scale("l", x, {.initial = 0.5F}); }},
      {"resize",
       [](Model& m, Value x) {
         return m.resize("l", x, {7, 2});
       }},
      {"pad",
       [](Model& m, Value x) {
         return m.pad("l", x, {1, -1, 0, 2});
       }},
      {"ceil mode", [](Model& m, Value x) { return m.average_pool("l", x, {.ceil_mode = true}); }},
      {"linear", [](Model& m, Value x) { return m.linear("l", x, {.features = 2}); }},
      {"batch norm", [](Model& m, Value x) { return m.batch_norm("l", x); }},
      {"batch norm, relu", [](Model& m, Value x) { return m.relu("r", m.batch_norm("l", x)); }},
      {"batch norm, add", [](Model& m, Value x) { return m.add("a", x, m.batch_norm("l", x)); }},
      {"batch norm, add, relu",
       [](Model& m, Value x) { return m.relu("r", m.add("a", m.batch_norm("l", x), x)); }},
      {"relu", [](Model& m, Value x) { return m.relu("l", x); }},
      {"add", [](Model& m, Value x) { return m.add("l", x, m.add("a", x, x)); }},
      {"add, relu", [](Model& m, Value x) { return m.relu("r", m.add("l", x, x)); }},
      {"max pool",
       [](Model& m, Value x) {
         return m.max_pool("l", x, {.kernel = 3, .stride = 2, .padding = 1});
       }},
      {"average pool",
       [](Model& m, Value x) { return m.average_pool("l", x, {.stride = 1, .padding = 1}); }},
      {"global average pool", [](Model& m, Value x) { return m.global_average_pool("l", x); }},
      {"flatten", [](Model& m, Value x) { return m.flatten("l", x); }},
      {"dropout", [](Model& m, Value x) { return m.dropout("l", x, 0.3F); }},
      {"concat",
       [](Model& m, Value x) {
         return m.concat("l", {x, m.linear("side", x, {.features = 1}), x});
       }},
      {"upsample",
       [](Model& m, Value x) {
         return m.upsample("l", x, {2, 3});
       }},
  };
  for (const LayerCase& layer : cases) {
    SCOPED_TRACE(layer.name);
    expect_matches_differences(probed(layer.add, false, false),
                               layer.name == std::string("dropout"));
  }
}

TEST_F(Training, EveryLossPassesAFiniteDifferenceCheck) {
  const auto per_pixel = [](Model& /*model*/, Value x) { return x; };
  const auto per_row = [](Model& model, Value x) { return model.flatten("flat", x); };
  expect_matches_differences(probed(per_pixel, true, true), false);
  expect_matches_differences(probed(per_row, true, true), false);
  expect_matches_differences(probed(per_pixel, true, false), false);
}

}  // namespace
}  // namespace millrace::test
