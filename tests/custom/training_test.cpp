#include <algorithm>
#include <cmath>
#include <set>

#include <millrace/checkpoint.hpp>
#include <millrace/ensemble.hpp>
#include <millrace/planner.hpp>

#include "custom/layers.hpp"

namespace millrace::test {
namespace {

/// The same network from a user's parts or from the built-in ones.
Model twin(bool own) {
  Model model;
  Value x = model.linear("fc0", model.input("x", {5}), {.features = 8});
  x = own ? model.layer("relu", own_relu(), {x}) : model.relu("relu", x);
  x = own ? model.layer("drop", own_dropout(), {x}) : model.dropout("drop", x);
  x = model.linear("fc1", x, {.features = 3});
  model.output("logits", x);
  const Value labels = model.labels("labels");
  const Value wanted = model.target("wanted", {3});
  own ? model.loss(own_mse(), x, labels) : model.mse(x, labels);
  own ? model.loss(own_mse(), x, wanted, 0.25F) : model.mse(x, wanted, 0.25F);
  return model;
}

void expect_same_scores(const Evaluation& own, const Evaluation& built_in) {
  EXPECT_NEAR(own.loss, built_in.loss, 1e-5);
  EXPECT_EQ(own.correct, built_in.correct);
  EXPECT_EQ(own.total, built_in.total);
  EXPECT_TRUE(all_close(own.outputs, built_in.outputs, 1e-5));
}

TEST_P(OnEachDevice, OwnLayersAndLossesTrainAndEvaluateAsTheBuiltInOnesDo) {
  const PlanOptions options{.stages = 2, .batch = 9, .micro_batches = 2};
  Trainer own(plan(twin(true), options), devices(2), Sgd{.lr = 0.1});
  Trainer built_in(plan(twin(false), options), devices(2), Sgd{.lr = 0.1});
  for (int step = 0; step < 3; ++step) {
    const TensorMap batch = random_batch(twin(true), 9, step);
    const StepResult result = own.step(views_of(batch));
    const StepResult expected = built_in.step(views_of(batch));
    EXPECT_NEAR(result.loss(), expected.loss(), 1e-5);
    EXPECT_EQ(result.accuracy(), expected.accuracy());
  }
  EXPECT_TRUE(all_close(own.weights(), built_in.weights(), 1e-5));
  const TensorMap rows = random_batch(twin(true), 13, 7);
  expect_same_scores(own.evaluate(views_of(rows)), built_in.evaluate(views_of(rows)));
}

TEST_P(OnEachDevice, AnEnsembleScoresItsAverageWithAnOwnLoss) {
  const auto evaluate = [&](bool own) {
    Ensemble ensemble(plan(twin(own), {.batch = 4}), devices(2), 2, Sgd{.lr = 0.1});
    ensemble.step(views_of(random_batch(twin(own), 4, 0)));
    return ensemble.evaluate(views_of(random_batch(twin(own), 11, 1))).average;
  };
  expect_same_scores(evaluate(true), evaluate(false));
}

TEST_P(OnEachDevice, APipelinesGradientsMatchFiniteDifferencesOfItsLoss) {
  const Model model = custom_model();
  const Plan planned = plan(model, {.stages = 2, .batch = 6, .schedule = "zb-h1"});
  const Devices two = devices(2);
  const TensorMap batch = random_batch(model, 6, 0);
  Trainer trainer(planned, two);
  trainer.forward_backward(views_of(batch));
  for (const auto& entry : trainer.gradients()) {
    const auto loss_at = [&](float step) {
      Trainer moved(planned, two, Adam{}, {.graphs = false});  // It draws the same numbers.
      TensorMap weights = moved.weights();
      weights.at(entry.first).values<float>().back() += step;
      moved.set_weights(weights);
      return moved.forward_backward(views_of(batch)).loss();
    };
    EXPECT_NEAR(entry.second.values<float>().back(), (loss_at(0.01F) - loss_at(-0.01F)) / 0.02,
                2e-4)
        << entry.first;
  }
}

TEST_P(OnEachDevice, EveryScheduleCutAndRecomputationGivesTheSameBits) {
  const Model model = custom_model();
  const PlanOptions whole{.batch = 9, .micro_batches = 4};
  const TensorMap expected = trained_weights(model, GetParam(), whole, {.graphs = false});
  std::uint64_t seed = 0;
  for (const std::string& schedule : schedule_names()) {
    for (const bool recompute : {false, true, false, true}) {
      PlanOptions options = whole;
      options.schedule = schedule;
      options.recompute = recompute;
      options.split_before = random_cuts(model, 3, ++seed);
      EXPECT_TRUE(same_bits(trained_weights(model, GetParam(), options), expected))
          << schedule << ", recompute " << recompute << ", seed " << seed;
    }
  }
}

TEST_P(OnEachDevice, OwnParametersStatisticsAndRandomNumbersResumeExactlyOnAnotherCut) {
  const TemporaryFolder folder;
  const Model model = custom_model();
  Trainer first(plan(model, {.batch = 6, .micro_batches = 2}), devices(), Adam{}, {.seed = 3});
  first.step(views_of(random_batch(model, 6, 0)));
  save_checkpoint(first, folder.file("one"));
  Trainer second(plan(model, {.stages = 3, .batch = 6, .micro_batches = 2}), devices(3));
  load_checkpoint(second, folder.file("one"));
  for (Trainer* trainer : {&first, &second}) {
    trainer->step(views_of(random_batch(model, 6, 1)));
  }
  EXPECT_TRUE(same_bits(second.weights(), first.weights()));
}

TEST_P(OnEachDevice, ReplicasGiveTheGradientsOfOneDevice) {
  const Model model = custom_model();
  const auto gradients = [&](const PlanOptions& options) {
    const Plan planned = plan(model, options);
    Trainer trainer(planned, devices(planned.device_count()));
    trainer.forward_backward(views_of(random_batch(model, 11, 0)));
    return trainer.gradients();
  };
  EXPECT_TRUE(all_close(
      gradients({.stages = 2, .replicas = 2, .batch = 11, .schedule = "zb-h1", .bucket_bytes = 1}),
      gradients({.batch = 11}), 1e-5));
}

TEST_P(OnEachDevice, FreezingAnyPartLeavesItAloneAndTheOtherGradientsAsTheyWere) {
  const Model model = custom_model();
  const TensorMap batch = random_batch(model, 8, 0);
  const auto trainer_for = [&](const std::vector<std::string>& frozen, std::uint64_t seed) {
    PlanOptions options{.split_before = random_cuts(model, 1, seed),
                        .replicas = 2,
                        .batch = 8,
                        .micro_batches = 2,
                        .schedule = seed % 2 == 0 ? "zb-h1" : "1f1b",
                        .recompute = seed % 3 == 0};
    options.shard_optimizer = seed % 4 < 2;
    if (!frozen.empty()) {
      options.parameter_groups = {{.names = frozen, .frozen = true}};
    }
    return Trainer(plan(model, options), devices(4), Sgd{.lr = 0.1});
  };
  Trainer whole = trainer_for({}, 0);
  const TensorMap before = whole.weights();
  whole.step(views_of(batch));
  const TensorMap after = whole.weights();

  const std::vector<std::vector<std::string>> choices{
      {"gate0.weight"}, {"gate1.bias"},
      {"grow0"},        {"grow1", "gate1"},
      {"fc0", "gate0"}, {"fc0", "gate0", "grow0", "fc1"},
      {"fc0"},          {"fc1", "grow1", "gate1", "fc2"}};
  std::uint64_t seed = 0;
  for (const std::vector<std::string>& frozen : choices) {
    TensorMap expected = after;
    for (auto& entry : expected) {
      const auto covers = [&](const std::string& name) { return entry.first.starts_with(name); };
      if (std::ranges::any_of(frozen, covers) && !entry.first.ends_with(".mean")) {
        entry.second = before.at(entry.first);
      }
    }
    Trainer trainer = trainer_for(frozen, ++seed);
    trainer.step(views_of(batch));
    EXPECT_TRUE(same_bits(trainer.weights(), expected)) << "choice " << seed;
  }
}

TEST_P(OnEachDevice, ACheckpointResumesAndItsWeightsServeInferenceOnOtherCuts) {
  const Model model = custom_model();
  const TemporaryFolder folder;
  const std::string path = folder.file("own.safetensors");
  Trainer first(plan(model, {.batch = 6, .micro_batches = 2}), devices());
  first.step(views_of(random_batch(model, 6, 0)));
  save_checkpoint(first, path);
  const TensorMap rows = random_batch(model, 7, 1);

  Trainer server(plan(model, {.stages = 2, .batch = 3, .inference_only = true}), devices(2));
  server.load_weights(path);
  EXPECT_TRUE(all_close(server.predict(views_of(rows)), first.predict(views_of(rows)), 1e-6));

  Trainer second(plan(model, {.stages = 3, .batch = 6, .micro_batches = 2}), devices(3));
  load_checkpoint(second, path);
  for (Trainer* trainer : {&first, &second}) {
    trainer->step(views_of(random_batch(model, 6, 2)));
  }
  EXPECT_TRUE(same_bits(second.weights(), first.weights()));
}

TEST_P(OnEachDevice, StatisticsMoveOncePerMicroBatchAndServeEvaluation) {
  Model model;
  const Value x = model.input("x", {1});
  const Value y = model.layer("gate", gate(), {x, x});
  model.output("y", y);
  model.mse(y, model.target("wanted", {1}));
  Trainer trainer(plan(model, {.batch = 2, .micro_batches = 2, .recompute = true}), devices());
  const TensorMap batch = random_batch(model, 2, 0);
  trainer.step(views_of(batch));

  const std::span<const float> rows = batch.at("x").values<float>();
  const TensorMap weights = trainer.weights();
  const auto value = [&](const char* name) { return weights.at(name).values<float>()[0]; };
  const double mean = rows[0] / 4 + rows[1] / 2;
  EXPECT_NEAR(value("gate.mean"), mean, 1e-6);
  EXPECT_NEAR(trainer.predict(views_of(batch)).at("y").values<float>()[1],
              std::tanh(value("gate.weight") * (rows[1] - mean) + value("gate.bias")) * rows[1],
              1e-6);
}

/// fc, then "grow" with this hook, then a loss.
Model hooked(const std::function<void(const std::string&, const LayerPass&)>& hook) {
  Model model;
  const Value x = model.linear("fc", model.input("x", {3}), {.features = 3});
  model.loss(own_mse(), model.layer("grow", growth({}, hook), {x}), model.labels("labels"));
  return model;
}

TEST_P(OnEachDevice, APassThatNobodyNeedsIsNotCalled) {
  const auto passes = [&](const std::string& frozen) {
    std::set<std::string> called;
    const Model model = hooked([&](const std::string& name, auto&) { called.insert(name); });
    static_cast<void>(
        trained_weights(model, GetParam(),
                        {.batch = 2, .parameter_groups = {{.names = {frozen}, .frozen = true}}}));
    return called;
  };
  EXPECT_EQ(passes("fc"), (std::set<std::string>{"forward", "weight_gradient"}));
  EXPECT_EQ(passes("grow"), (std::set<std::string>{"forward", "input_gradient"}));
}

TEST_P(OnEachDevice, WhatAPassThrowsReachesTheCallerWithTheLayersName) {
  for (const std::string failing : {"forward", "input_gradient", "weight_gradient"}) {
    const Model model = hooked([&](const std::string& name, const LayerPass& /*pass*/) {
      if (name == failing) {
        throw std::out_of_range("my own words");
      }
    });
    EXPECT_ERROR(trained_weights(model, GetParam(), {.stages = 2, .replicas = 2, .batch = 4}),
                 DeviceError, "layer 'grow' failed in " + failing + " on " + GetParam(),
                 "my own words");
  }
  const Model odd = hooked([](auto&, auto&) { throw 1; });  // NOLINT(misc-throw-*)
  EXPECT_ERROR(trained_weights(odd, GetParam(), {}), DeviceError, "'grow'", "no std::exception");
  const Model wide =
      hooked([](auto&, const LayerPass& pass) { static_cast<void>(pass.output.get<double>()); });
  EXPECT_ERROR(trained_weights(wide, GetParam(), {}), DeviceError, "output as elements of 8 bytes");
}

TEST_P(OnEachDevice, AnOwnLossSaysWhichLabelsItTakes) {
  const Model model = hooked({});
  Trainer trainer(plan(model, {.batch = 2}), devices());
  TensorMap batch = random_batch(model, 2, 0);
  std::ranges::fill(batch.at("labels").values<std::int64_t>(), -1);
  EXPECT_EQ(trainer.step(views_of(batch)).loss(), 0);
  batch.at("labels").values<std::int64_t>()[1] = -2;
  EXPECT_ERROR(trainer.step(views_of(batch)), DataError, "label -2", "-1 to 2");
}

TEST_P(OnEachDevice, ThePlannerProfilesOwnLayersAlsoOutsideGraphs) {
  const Model model = custom_model([](auto& own) { own.support.graphs = false; });
  const Profile profile = Profile::measure(model, devices(2), {.rows = {2}, .repeats = 1});
  const Tuning tuning = tune(model, {.stages = 2, .batch = 8, .micro_batches = 4}, profile,
                             {.choose_schedule = true});
  EXPECT_TRUE(same_bits(trained_weights(model, GetParam(), tuning.best.plan.options()),
                        trained_weights(model, GetParam(), {.batch = 8, .micro_batches = 4})));
}

}  // namespace
}  // namespace millrace::test
