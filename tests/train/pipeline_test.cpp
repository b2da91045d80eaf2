// Cutting, scheduling and replicating must not change what is learned.

#include <cmath>

#include "plan/schedule/built_in.hpp"
#include "train/training.hpp"

namespace millrace::test {
namespace {

TEST_F(Training, UnevenMicroBatchesOnThreeStagesGiveTheOneDeviceGradients) {
  const Model model = chain(4);
  EXPECT_TRUE(all_close(first_gradients(model, {{.stages = 3, .batch = 8, .micro_batches = 3}}),
                        first_gradients(model, {{.batch = 8}}), 1e-6));
}

TEST_F(Training, FewerMicroBatchesThanStagesRunInEverySchedule) {
  const Model model = chain(8);
  for (int count = 1; count <= 3; ++count) {
    const TensorMap expected = train(model, {{.batch = 6, .micro_batches = count}});
    for (const std::string& schedule : schedule_names()) {
      const Recipe run{{.stages = 4, .batch = 6, .micro_batches = count, .schedule = schedule}};
      EXPECT_TRUE(same_bits(train(model, run), expected)) << schedule << " " << count;
    }
  }
}

TEST_F(Replicas, OneSgdStepIsTheSameOverStagesMicroBatchesAndReplicas) {
  const Model model = chain(4);
  const auto step = [&](const PlanOptions& options) {
    return train(model, {options, Sgd{.lr = 1}, {}, 1});
  };
  const TensorMap expected = step({.batch = 17});
  EXPECT_FALSE(all_close(initial_weights(model, 0), expected, 1e-2));
  EXPECT_TRUE(all_close(step({.replicas = 2, .batch = 17}), expected, 1e-6));
  EXPECT_TRUE(all_close(step({.stages = 2, .replicas = 2, .batch = 17, .micro_batch_size = 4}),
                        expected, 1e-6));
  EXPECT_TRUE(all_close(step({.stages = 3, .replicas = 2, .batch = 17, .bucket_bytes = 1}),
                        expected, 1e-6));
}

TEST_F(Training, ARowOfEachMicroBatchChangesTheUpdate) {
  const Model model = chain(3);
  for (const bool graphs : {true, false}) {
    const auto step = [&](int changed_row) {
      TensorMap batch = random_batch(model, 8, 0);
      Trainer trainer = make_trainer(
          model, {{.stages = 2, .batch = 8, .micro_batches = 4}, Sgd{1}, {.graphs = graphs}});
      trainer.step(views_of(batch));  // The second step replays what the first one ran.
      if (changed_row >= 0) {
        batch.at("x").values<float>()[changed_row * 6] += 1;
      }
      trainer.step(views_of(batch));
      return trainer.weights();
    };
    const TensorMap unchanged = step(-1);
    for (int micro_batch = 0; micro_batch < 4; ++micro_batch) {
      EXPECT_FALSE(all_close(step(2 * micro_batch + 1), unchanged, 1e-5)) << micro_batch;
    }
  }
}

TEST_F(Training, ClippingUsesOneNormOverTheWholeModel) {
  constexpr double kMaxNorm = 0.01;
  const Model model = chain(4);
  Recipe run{{.batch = 8, .micro_batches = 2}, Sgd{.lr = 10}, {.clip_grad_norm = kMaxNorm}, 1};
  const TensorMap gradients = first_gradients(model, run);
  double squares = 0;
  for (const auto& entry : gradients) {
    for (const float value : entry.second.values<float>()) {
      squares += static_cast<double>(value) * value;
    }
  }
  const double norm = std::sqrt(squares);
  ASSERT_GT(norm, 5 * kMaxNorm);
  TensorMap expected = initial_weights(model, 0);
  for (auto& [name, weight] : expected) {
    for (std::size_t i = 0; i < weight.values<float>().size(); ++i) {
      weight.values<float>()[i] -=
          static_cast<float>(10 * gradients.at(name).values<float>()[i] * kMaxNorm / (norm + 1e-6));
    }
  }
  const TensorMap one_stage = train(model, run);
  EXPECT_TRUE(all_close(one_stage, expected, 1e-6));
  run.plan.stages = 3;
  EXPECT_TRUE(same_bits(train(model, run), one_stage));
  const StepResult result = make_trainer(model, run).step(views_of(random_batch(model, 8, 0)));
  EXPECT_NEAR(result.gradient_norm().value_or(0) / norm, 1, 1e-6);
}

TEST_F(Training, ASkipConnectionMayJumpOverAStage) {
  const PlanOptions whole{.batch = 4, .micro_batches = 2};
  PlanOptions cut = whole;
  cut.split_before = {"middle", "join"};
  EXPECT_TRUE(same_bits(first_gradients(unet(), {cut}), first_gradients(unet(), {whole})));
}

TEST_F(Training, RandomDagsTrainToTheSameBitsWhateverTheCutAndSchedule) {
  const std::vector<std::string> schedules = schedule_names();
  const int dags = std::string(kDeviceKind) == "cpu" ? 30 : 6;
  for (int seed = 0; seed < dags; ++seed) {
    const Model model = random_dag(seed);
    Recipe run{
        {.batch = 11, .micro_batches = 2 + seed % 4}, AdamW{.lr = 0.01}, {.clip_grad_norm = 0.5}};
    const TensorMap expected = train(model, run);
    for (int variant = 0; variant < std::ssize(schedules); ++variant) {
      run.plan.schedule = schedules[variant];
      const int chunks = planning::chunks_of(run.plan.schedule);
      const int devices = 2 + (seed + variant) % (4 / chunks);
      run.plan.split_before = random_cuts(model, devices * chunks - 1, seed + 100 * variant);
      run.plan.recompute = (seed / 2 + variant) % 2 == 1;
      ASSERT_TRUE(same_bits(train(model, run), expected))
          << "DAG " << seed << ", " << run.plan.schedule;
    }
  }
}

TEST_F(Replicas, TwoOfThemTrainToTheSameBitsWhateverTheCutAndBuckets) {
  for (int seed = 0; seed < 4; ++seed) {
    const Model model = random_dag(seed);
    Recipe run{{.replicas = 2, .batch = 13, .micro_batches = 3}};
    const TensorMap expected = train(model, run);
    run.plan.split_before = random_cuts(model, 1, seed);
    run.plan.bucket_bytes = 600;
    EXPECT_TRUE(same_bits(train(model, run), expected)) << "DAG " << seed;
  }
}

TEST_F(Training, RecomputationAndGraphsLeaveTheRunningStatisticsAlone) {
  const Model model = small_resnet();
  Recipe run{{.stages = 2, .batch = 6, .micro_batches = 3}, Adam{}, {.graphs = false}};
  const TensorMap expected = train(model, run);
  EXPECT_EQ(expected.at("stem.bn.num_batches_tracked").values<std::int64_t>()[0], 2 * 3);
  run.options.graphs = true;
  run.plan.recompute = true;
  EXPECT_TRUE(same_bits(train(model, run), expected));
  run.steps = 0;  // Nor does warming up touch them.
  EXPECT_TRUE(same_bits(train(model, run), initial_weights(model, 0)));
}

TEST_F(Training, GraphsFollowAChangingLearningRate) {
  const Model model = chain(3);
  Recipe run{{.stages = 2, .batch = 4}, Adam{.lr = 0.05}, {.rate_schedule = CosineRate{20}}, 20};
  const TensorMap with_graphs = train(model, run);
  run.options.graphs = false;
  EXPECT_TRUE(same_bits(train(model, run), with_graphs));
  run.options.rate_schedule = ConstantRate{};
  EXPECT_FALSE(all_close(train(model, run), with_graphs, 1e-2));
}

TEST_F(Replicas, AccumulatingCallsEqualOneStepOverAllTheirRows) {
  Model model;
  Value x = model.linear("fc0", model.input("x", {6}), {.features = 8});
  x = model.linear("fc1", model.dropout("drop", x), {.features = 4});
  model.cross_entropy(x, model.labels("labels"));
  const TensorMap rows = random_batch(model, 16, 0);
  const auto half = [&](std::int64_t first) {
    return Batch{{"x", rows.at("x").view().slice(first, 8)},
                 {"labels", rows.at("labels").view().slice(first, 8)}};
  };
  const TensorMap expected = train(model, {{.batch = 16}, Sgd{.lr = 1}, {}, 1});
  for (const Accumulate first : {Accumulate::more, Accumulate::last}) {
    for (const Accumulate second : {Accumulate::more, Accumulate::last}) {
      Trainer trainer =
          make_trainer(model, {{.stages = 2, .replicas = 2, .batch = 8}, Sgd{.lr = 1}});
      trainer.forward_backward(half(0), first);
      trainer.forward_backward(half(8), second);
      trainer.update();
      EXPECT_TRUE(all_close(trainer.weights(), expected, 1e-6));
    }
  }
}

}  // namespace
}  // namespace millrace::test
