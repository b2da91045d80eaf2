#include <cmath>
#include <optional>

#include <millrace/safetensors.hpp>

#include "train/training.hpp"

namespace millrace::test {
namespace {

Batch first_rows(const TensorMap& tensors, std::int64_t first, std::int64_t count) {
  Batch batch = views_of(tensors);
  for (auto& entry : batch) {
    entry.second = entry.second.slice(first, count);
  }
  return batch;
}

TEST_F(Training, AUNetLearnsToLabelPixels) {
  const Model model = unet();
  const auto brightness_classes = [&](std::uint64_t seed) {
    TensorMap batch = random_batch(model, 4, seed);
    const std::span<const float> pixels = batch.at("image").values<float>();
    for (std::size_t i = 0; i < pixels.size(); ++i) {
      batch.at("labels").values<std::int64_t>()[i] = pixels[i] < -0.5F  ? 0
                                                     : pixels[i] < 0.5F ? 1
                                                                        : 2;
    }
    return batch;
  };
  Trainer trainer = make_trainer(model, {{.stages = 2, .batch = 4, .micro_batches = 2},
                                         Adam{.lr = 0.05},
                                         {.rate_schedule = CosineRate{80}}});
  for (int step = 0; step < 80; ++step) {
    trainer.step(views_of(brightness_classes(step)));
  }
  const Evaluation score = trainer.evaluate(views_of(brightness_classes(1000)));
  EXPECT_EQ(score.total, 4 * 8 * 8);
  EXPECT_GT(score.correct, 0.8 * 256);  // Guessing gets 0.38.
}

TEST_F(Training, ARegressorLearnsFromBothItsInputs) {
  const Model model = two_input_regressor();
  const auto one_target_from_each = [&](std::uint64_t seed) {
    TensorMap batch = random_batch(model, 16, seed);
    for (std::size_t row = 0; row < 16; ++row) {
      const std::span<float> y = batch.at("y").values<float>().subspan(2 * row);
      y[0] = batch.at("features").values<float>()[3 * row];
      for (float& pixel : batch.at("image").values<float>().subspan(16 * row, 16)) {
        pixel = y[1];
      }
    }
    return batch;
  };
  Trainer trainer = make_trainer(
      model, {{.split_before = {"join"}, .batch = 16, .micro_batches = 2}, Adam{.lr = 0.02}});
  for (int step = 0; step < 80; ++step) {
    EXPECT_EQ(trainer.step(views_of(one_target_from_each(step))).accuracy(), std::nullopt);
  }
  // Either input alone leaves a loss of 0.5.
  EXPECT_LT(trainer.evaluate(views_of(one_target_from_each(1000))).loss, 0.05);
}

TEST_F(Training, EvaluationCountsEveryRowOnce) {
  const Model model = small_resnet();
  Trainer trainer = make_trainer(model, {{.stages = 3, .batch = 8, .micro_batches = 2}});
  trainer.step(views_of(random_batch(model, 8, 0)));
  const TensorMap before = trainer.weights();
  const TensorMap rows = random_batch(model, 31, 1);
  const Evaluation all = trainer.evaluate(views_of(rows));

  double loss = 0;
  std::int64_t correct = 0;
  for (std::int64_t row = 0; row < 31; ++row) {
    const TensorMap alone = trainer.predict({{"images", rows.at("images").view().slice(row, 1)}});
    const std::span<const float> logits = alone.at("logits").values<float>();
    EXPECT_LT(relative_error(all.outputs.at("logits").values<float>().subspan(4 * row, 4), logits),
              1e-6);
    const std::int64_t label = rows.at("labels").values<std::int64_t>()[row];
    double sum = 0;
    for (const float logit : logits) {
      sum += std::exp(static_cast<double>(logit));
    }
    loss += (std::log(sum) - logits[label]) / 31;
    correct += std::max_element(logits.begin(), logits.end()) - logits.begin() == label ? 1 : 0;
  }
  EXPECT_NEAR(all.loss / loss, 1, 1e-6);
  EXPECT_EQ(all.correct, correct);
  EXPECT_EQ(all.total, 31);
  EXPECT_EQ(trainer.evaluate(first_rows(rows, 0, 0)).total, 0);
  EXPECT_TRUE(same_bits(trainer.weights(), before));
}

TEST_F(Training, EvaluatingBetweenAnyTwoCallsChangesNothing) {
  const Model model = small_resnet();
  const Recipe run{{.stages = 2, .batch = 6, .micro_batches = 3}, Adam{}, {.clip_grad_norm = 0.1}};
  Trainer trainer = make_trainer(model, run);
  const TensorMap other = random_batch(model, 5, 9);
  for (int step = 0; step < run.steps; ++step) {
    trainer.forward_backward(views_of(random_batch(model, 6, step)));
    EXPECT_EQ(trainer.evaluate(views_of(other)).rows, 5);
    trainer.clip_grad_norm(0.1);
    EXPECT_EQ(trainer.evaluate(views_of(other)).rows, 5);
    trainer.update();
    EXPECT_EQ(trainer.evaluate(views_of(other)).rows, 5);
  }
  EXPECT_TRUE(same_bits(trainer.weights(), train(model, run)));
}

TEST_F(Training, WeightsSavedFromOneCutLoadIntoAnother) {
  const Model model = small_resnet();
  const TemporaryFolder folder;
  Trainer first = make_trainer(model, {{.stages = 3, .batch = 4, .micro_batches = 1}});
  const TensorMap batch = random_batch(model, 4, 0);
  first.step(views_of(batch));
  first.save_weights(folder.file("weights"), {{"note", "kept"}});
  Trainer second = make_trainer(model, {{.batch = 4, .inference_only = true}});
  second.load_weights(folder.file("weights"));
  EXPECT_TRUE(same_bits(second.weights(), first.weights()));
  // A plan for inference folds norms into convolutions, which a GPU rounds in another way.
  EXPECT_TRUE(all_close(second.predict(views_of(batch)), first.predict(views_of(batch)),
                        std::string(kDeviceKind) == "cpu" ? 0 : 1e-6));
  EXPECT_EQ(read_safetensors(folder.file("weights")).metadata.at("note"), "kept");
  EXPECT_ERROR(second.step(views_of(batch)), InvalidArgument, "inference_only");
}

TEST_F(Training, WeightsThatDoNotFitAreNamedAndChangeNothing) {
  const Model model = chain(2);
  Trainer trainer = make_trainer(model, {});
  TensorMap wrong = initial_weights(model, 5);
  wrong.erase("fc0.bias");
  wrong["fc9.bias"] = Tensor(DType::float32, {1});
  wrong["fc1.bias"] = Tensor(DType::float32, {7});
  EXPECT_ERROR(trainer.set_weights(wrong), DataError, "Missing: fc0.bias", "Extra: fc9.bias",
               "fc1.bias is [7] and not [4]");
  EXPECT_TRUE(same_bits(trainer.weights(), initial_weights(model, 0)));
}

TEST_F(Training, AWrongBatchOrCallIsRefusedAndTrainingGoesOn) {
  const Model model = chain(2);
  const Recipe run{{.batch = 4}, Adam{}, {}, 1};
  Trainer trainer = make_trainer(model, run);
  const TensorMap good = random_batch(model, 4, 0);
  const auto with = [&](const char* name, const Tensor& tensor) {
    Batch batch = views_of(good);
    batch[name] = tensor.view();
    trainer.step(batch);
  };
  Tensor labels = good.at("labels");
  labels.values<std::int64_t>()[2] = 4;
  EXPECT_ERROR(with("labels", labels), DataError, "row 2", "label 4", "0 to 3");
  EXPECT_ERROR(with("labels", Tensor(DType::int64, {3})), DataError, "3 rows");
  EXPECT_ERROR(with("x", Tensor(DType::uint8, {4, 6})), DataError, "uint8", "float32");
  EXPECT_ERROR(with("x", Tensor(DType::float32, {4, 7})), DataError, "[4, 7]", "[6]");
  EXPECT_ERROR(trainer.step({{"x", good.at("x").view()}}), DataError, "no 'labels'");
  EXPECT_ERROR(trainer.step(first_rows(good, 0, 3)), DataError, "3 rows", "plan is for 4");
  EXPECT_ERROR(trainer.update(), InvalidArgument, "forward_backward");
  trainer.step(views_of(good));
  EXPECT_TRUE(same_bits(trainer.weights(), train(model, run)));
}

TEST_F(Training, APlanThatDoesNotSuitTheDevicesIsRefused) {
  const Plan small = plan(chain(2), {.optimizer_states = 1});
  const Devices devices = devices_for(small);
  EXPECT_ERROR(Trainer(plan(chain(2), {.stages = 2}), devices), InvalidArgument, "needs 2 devices");
  EXPECT_ERROR(Trainer(small, devices, Adam{}), InvalidArgument, "optimizer_states");
  EXPECT_ERROR(Trainer(plan(chain(3, 1 << 20), {}), devices), OutOfMemory, "TiB", "free",
               "smaller");
}

TEST_F(Training, ALossThatIsNotFiniteNamesItsStepAndIsNeverSaved) {
  const Model model = chain(3);
  const TemporaryFolder folder;
  Trainer trainer = make_trainer(model, {{.stages = 2, .batch = 4}});
  TensorMap batch = random_batch(model, 4, 0);
  const StepResult first = trainer.step(views_of(batch));
  batch.at("x").values<float>()[7] = NAN;
  const auto run_on = [&] {
    for (int step = 0; step < 10; ++step) {
      trainer.step(views_of(batch));
    }
  };
  EXPECT_ERROR(run_on(), NumericError, "loss", "step 2");
  EXPECT_ERROR(trainer.save_weights(folder.file("weights")), NumericError, "step 2");
  EXPECT_FALSE(std::filesystem::exists(folder.file("weights")));
  EXPECT_TRUE(std::isfinite(first.loss()));
}

TEST_F(Training, AGradientThatOverflowsStopsTheRunThoughTheLossIsFinite) {
  Model model;
  const Value y = model.linear("fc", model.input("x", {1}), {.features = 1});
  model.mse(y, model.target("y", {1}));
  TensorMap batch = random_batch(model, 1, 0);
  batch.at("x").values<float>()[0] = 1e30F;
  batch.at("y").values<float>()[0] = 1e10F;
  for (const double clip : {0.0, 1.0}) {
    Trainer trainer = make_trainer(model, {{.batch = 1}, Sgd{}, {.clip_grad_norm = clip}});
    trainer.set_weights(
        {{"fc.weight", Tensor(DType::float32, {1, 1})}, {"fc.bias", Tensor(DType::float32, {1})}});
    EXPECT_ERROR(trainer.step(views_of(batch)).loss(), NumericError, "gradient", "step 1");
  }
}

TEST_F(Training, ResultsOutliveLaterStepsAndTheTrainer) {
  const Model model = chain(2);
  std::vector<StepResult> late;
  std::vector<double> prompt;
  {
    Trainer eager = make_trainer(model, {{.stages = 2, .batch = 4}});
    Trainer lazy = make_trainer(model, {{.stages = 2, .batch = 4}});
    for (int step = 0; step < 8; ++step) {
      prompt.push_back(eager.step(views_of(random_batch(model, 4, step))).loss());
      late.push_back(lazy.step(views_of(random_batch(model, 4, step))));
    }
  }
  for (std::size_t step = 0; step < late.size(); ++step) {
    EXPECT_TRUE(late[step].ready());
    EXPECT_EQ(late[step].index(), step + 1);
    EXPECT_EQ(late[step].loss(), prompt[step]);
  }
}

}  // namespace
}  // namespace millrace::test
