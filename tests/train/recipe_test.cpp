// The fine-tuning recipe in the library, against its formulas.

#include <cmath>
#include <numbers>

#include <millrace/models.hpp>

#include "train/training.hpp"

namespace millrace::test {
namespace {

constexpr std::int64_t kIgnoredPixel = 255;

/// The logits of each of 2x2 pixels are a linear function of its three values.
Model pixel_classifier(const CrossEntropyOptions& options, std::int64_t classes = 4) {
  Model model;
  Value x = model.input("x", {2, 2, 3});
  x = model.conv2d("first", x, {.channels = 4, .kernel = 1});
  x = model.conv2d("last", x, {.channels = classes, .kernel = 1, .bias = true});
  model.output("logits", x);
  model.cross_entropy(x, model.labels("labels", {2, 2}), options);
  return model;
}

/// The early rows have few labels that count, so a mean for each micro-batch would be wrong.
TensorMap partly_labelled(const Model& model) {
  TensorMap rows = random_batch(model, 8, 1);
  for (const int i : {0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 30}) {
    rows.at("labels").values<std::int64_t>()[i] = kIgnoredPixel;
  }
  return rows;
}

TEST_F(Replicas, SmoothedLossAndGradientAreMeansOverTheLabelsThatCountOnEveryLayout) {
  constexpr double kSmoothing = 0.25;
  const Model model =
      pixel_classifier({.label_smoothing = kSmoothing, .ignore_index = kIgnoredPixel});
  const TensorMap rows = partly_labelled(model);
  const Tensor logits = make_trainer(model, {{.batch = 8}}).predict(views_of(rows)).at("logits");
  double loss = 0;
  std::vector<double> bias_gradient(4);
  for (int pixel = 0; pixel < 32; ++pixel) {
    const std::int64_t label = rows.at("labels").values<std::int64_t>()[pixel];
    const auto own = logits.values<float>().subspan(std::size_t{4} * pixel, 4);
    const double total = std::exp(own[0]) + std::exp(own[1]) + std::exp(own[2]) + std::exp(own[3]);
    for (int c = 0; c < 4 && label != kIgnoredPixel; ++c) {
      const double target = kSmoothing / 4 + (c == label ? 1 - kSmoothing : 0);
      loss -= target * (own[c] - std::log(total)) / 20;
      bias_gradient[c] += (std::exp(own[c]) / total - target) / 20;
    }
  }
  for (PlanOptions layout : std::vector<PlanOptions>{
           {}, {.stages = 2, .micro_batches = 4}, {.replicas = 3, .micro_batches = 2}}) {
    layout.batch = 8;
    Trainer trainer = make_trainer(model, {layout});
    const Evaluation scored = trainer.evaluate(views_of(rows));
    EXPECT_EQ(scored.total, 20);
    EXPECT_NEAR(scored.loss, loss, 1e-6);
    const StepResult step = trainer.forward_backward(views_of(rows));
    EXPECT_NEAR(step.loss(), loss, 1e-6);
    EXPECT_EQ(step.accuracy(), scored.accuracy());
    EXPECT_LT(relative_error(trainer.gradients().at("last.bias").values<float>(), bias_gradient),
              1e-5);
  }
}

TEST_F(Training, ABatchWithOnlyIgnoredLabelsHasNoLossAndOtherLabelsAreStillChecked) {
  const Model model = pixel_classifier({.ignore_index = -100});
  TensorMap rows = random_batch(model, 4, 1);
  std::ranges::fill(rows.at("labels").values<std::int64_t>(), -100);
  Trainer trainer = make_trainer(model, {{.batch = 4}, Sgd{.lr = 1}});
  EXPECT_EQ(trainer.step(views_of(rows)).loss(), 0);
  EXPECT_TRUE(same_bits(trainer.weights(), initial_weights(model, 0)));
  rows.at("labels").values<std::int64_t>()[5] = -1;
  EXPECT_ERROR(trainer.step(views_of(rows)), DataError, "row 1", "label -1");
}

TEST_F(Training, TopFiveCountsTheLabelsAmongTheFiveLargestLogits) {
  const Model model = pixel_classifier({.ignore_index = kIgnoredPixel}, 9);
  const TensorMap rows = partly_labelled(model);
  const Evaluation scored = make_trainer(model, {{.batch = 3}}).evaluate(views_of(rows));
  std::int64_t expected = 0;
  for (std::size_t pixel = 0; pixel < 32; ++pixel) {
    const auto logits = scored.outputs.at("logits").values<float>().subspan(9 * pixel, 9);
    std::vector<float> sorted(logits.begin(), logits.end());
    std::ranges::sort(sorted);
    const std::int64_t label = rows.at("labels").values<std::int64_t>()[pixel];
    expected += label != kIgnoredPixel && logits[label] >= sorted[4] ? 1 : 0;
  }
  EXPECT_GT(expected, scored.correct);
  EXPECT_EQ(scored.top5(), static_cast<double>(expected) / 20);
}

TEST_F(Training, TheRateRisesThroughTheWarmUpAndThenFollowsTheCosine) {
  const Model model = chain(1);
  Trainer trainer = make_trainer(
      model,
      {{.batch = 2}, Sgd{.lr = 0.1}, {.rate_schedule = CosineRate{.steps = 7, .warmup = 3}}});
  const TensorMap rows = random_batch(model, 2, 0);
  for (int step = 1; step <= 8; ++step) {
    const double share =
        step <= 3 ? step / 3.0 : (1 + std::cos(std::numbers::pi * (step - 4) / 4)) / 2;
    EXPECT_NEAR(trainer.step(views_of(rows)).learning_rate(), 0.1 * share, 1e-12) << step;
  }
}

TEST_F(Training, CombiningGroupsEqualTheirProductWrittenOut) {
  const Model model = chain(3);
  Recipe run{{.batch = 6}, Sgd{.lr = 0.1, .weight_decay = 0.5}};
  run.plan.parameter_groups = {{.names = {"fc2.bias"}, .lr_scale = 3, .weight_decay = 0},
                               {.names = {"*.bias"}, .weight_decay = 0},
                               {.names = {"fc2"}, .lr_scale = 3}};
  const TensorMap expected = train(model, run);
  run.plan.parameter_groups = {{.names = {"*.bias"}, .weight_decay = 0, .combines = true},
                               {.names = {"fc2"}, .lr_scale = 3, .combines = true}};
  EXPECT_TRUE(same_bits(train(model, run), expected));
}

TEST_F(Training, ABuiltInModelTakesAnotherLoss) {
  const Model model = models::mlp(
      {.image_size = 2, .channels = 1, .classes = 3, .custom_loss = [](Model& own, Value logits) {
         own.mse(logits, own.target("scores", {3}));
       }});
  const TensorMap rows = random_batch(model, 2, 0);
  const Evaluation scored = make_trainer(model, {{.batch = 2}}).evaluate(views_of(rows));
  double loss = 0;
  for (int i = 0; i < 6; ++i) {
    loss += std::pow(
        scored.outputs.at("logits").values<float>()[i] - rows.at("scores").values<float>()[i], 2);
  }
  EXPECT_NEAR(scored.loss, loss / 6, 1e-6);
}

}  // namespace
}  // namespace millrace::test
