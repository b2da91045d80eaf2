// Batch norm's rows are a setting of the training, not of the hardware. The reference is one device
// whose micro-batches are the runs, which tests/parity holds against PyTorch.

#include <algorithm>
#include <cmath>
#include <random>

#include <gmock/gmock.h>

#include "train/training.hpp"

namespace millrace::test {
namespace {

const Sgd kPlainSgd{.lr = 0.05, .momentum = 0.5};

/// A bias before a batch norm has no gradient, so what is computed for it is rounding alone.
TensorMap without_vanishing(TensorMap gradients) {
  std::erase_if(gradients, [](const auto& entry) {
    return std::ranges::all_of(entry.second.template values<float>(),
                               [](float value) { return std::abs(value) < 1e-6F; });
  });
  return gradients;
}

TEST_F(Replicas, NormRowsGiveTheSameWeightsAndStatisticsOnEveryLayout) {
  const Model model = small_resnet();
  const TensorMap expected = train(model, {{.batch = 24, .micro_batches = 4}, kPlainSgd});
  EXPECT_FALSE(all_close(train(model, {{.batch = 24}, kPlainSgd}), expected, 1e-3));
  for (PlanOptions layout : std::vector<PlanOptions>{
           {},
           {.stages = 2},
           {.stages = 2, .micro_batches = 3, .schedule = "zb-h1"},
           {.replicas = 2},
           {.replicas = 3, .shard_optimizer = true},
           {.stages = 2, .replicas = 2, .recompute = true},
           {.replicas = 3, .micro_batch_size = 6},
           {.replicas = 3, .recompute = true, .bucket_bytes = 1},
           {.stages = 2, .replicas = 3, .schedule = "zb-v", .bucket_bytes = 1}}) {
    layout.batch = 24;
    layout.norm_rows = 6;
    EXPECT_TRUE(all_close(train(model, {layout, kPlainSgd}), expected, 1e-5))
        << layout.stages << " stages, " << layout.replicas << " replicas";
  }
}

TEST_F(Replicas, RandomNetworksAndRunsGiveTheGradientsOfOneDevice) {
  std::mt19937 random(1);
  const std::vector<std::string> schedules{"1f1b", "zb-h1", "gpipe"};
  for (int seed = 0; seed < 8; ++seed) {
    const Model model = random_dag(seed);
    const std::int64_t length = 4 + random() % 3;
    const std::int64_t batch = length * (1 + random() % 3) + (seed % 2 == 0 ? 0 : 3);
    const PlanOptions layout{.split_before = random_cuts(model, 1, seed),
                             .replicas = static_cast<int>(2 + random() % 3),
                             .batch = batch,
                             .schedule = schedules[seed % 3],
                             .recompute = seed % 4 == 1,
                             .norm_rows = length};
    const PlanOptions one_device{.batch = batch, .micro_batch_size = length};
    EXPECT_TRUE(all_close(without_vanishing(first_gradients(model, {layout})),
                          without_vanishing(first_gradients(model, {one_device})), 1e-4))
        << "seed " << seed;
  }
}

TEST_F(Replicas, SmallOnesLearnWhatOneDeviceLearns) {
  const Model model = small_resnet();
  EXPECT_TRUE(all_close(train(model, {{.replicas = 4, .batch = 16}, kPlainSgd}),
                        train(model, {{.batch = 16}, kPlainSgd}), 1e-5));
}

TEST_F(Replicas, AccumulatedBatchesAllReachTheRunningStatistics) {
  const Model model = small_resnet();
  const auto accumulate = [&](const PlanOptions& layout) {
    Trainer trainer = make_trainer(model, {layout, kPlainSgd});
    for (int batch = 0; batch < 2; ++batch) {
      trainer.forward_backward(views_of(random_batch(model, 12, batch)), Accumulate::more);
    }
    trainer.update();
    return trainer.weights();
  };
  const TensorMap expected = accumulate({.batch = 12, .micro_batches = 2});
  EXPECT_TRUE(all_close(accumulate({.replicas = 2, .batch = 12, .norm_rows = 6}), expected, 1e-5));
  EXPECT_TRUE(all_close(accumulate({.replicas = 3, .batch = 12, .norm_rows = 6}), expected, 1e-5));
}

bool is_statistic(const std::string& name) {
  return name.find(".running_") != std::string::npos || name.ends_with("num_batches_tracked");
}

TEST_F(Replicas, FrozenStatisticsStayAndAllowMicroBatchesOfOneRow) {
  const Model model = small_resnet();
  const TensorMap expected = train(model, {{.batch = 8, .frozen_statistics = {"*"}}, kPlainSgd});
  const TensorMap initial = initial_weights(model, 0);
  for (const auto& [name, tensor] : expected) {
    EXPECT_EQ(relative_error(tensor, initial.at(name)) == 0, is_statistic(name)) << name;
  }
  const PlanOptions deep{.stages = 2, .replicas = 2, .batch = 8, .frozen_statistics = {"*"}};
  EXPECT_THAT(plan(model, deep).micro_batch_rows(), testing::Each(1));
  EXPECT_TRUE(all_close(train(model, {deep, kPlainSgd}), expected, 1e-5));
}

TEST_F(Replicas, FrozenStatisticsAreLeftOutWhenOthersAreAddedUp) {
  const Model model = small_resnet();
  PlanOptions layout{.batch = 8, .norm_rows = 4, .frozen_statistics = {"block"}};
  const TensorMap expected = train(model, {layout, kPlainSgd});
  for (const int replicas : {2, 4}) {
    layout.replicas = replicas;
    EXPECT_TRUE(all_close(train(model, {layout, kPlainSgd}), expected, 1e-5));
  }
}

}  // namespace
}  // namespace millrace::test
