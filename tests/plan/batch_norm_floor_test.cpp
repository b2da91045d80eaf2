// What Millrace chooses by itself leaves batch norm its rows.

#include <algorithm>
#include <random>

#include <gmock/gmock.h>

#include <millrace/models.hpp>
#include <millrace/planner.hpp>

#include "support/networks.hpp"
#include "support/support.hpp"

namespace millrace::test {
namespace {

const Model kNormalising = models::by_name("cnn", {.image_size = 8, .widths = {4, 4, 8}});

std::int64_t fewest_rows(const Plan& plan) {
  return plan.micro_batch_rows(plan.options().replicas - 1).back();
}

TEST(BatchNormFloor, TheDefaultCountAndTheTunedOneKeepSixteenRowsOrTheBatch) {
  std::mt19937 random(1);
  const Profile profile = Profile::of_gpu("h100");
  for (int trial = 0; trial < 20; ++trial) {
    const PlanOptions options{.stages = 1 + static_cast<int>(random() % 4),
                              .batch = 2 + static_cast<std::int64_t>(random() % 200)};
    const std::int64_t floor = std::min<std::int64_t>(options.batch, 16);
    const Plan planned = plan(kNormalising, options);
    EXPECT_EQ(planned.schedule().micro_batches,
              std::min<std::int64_t>(options.batch / floor,
                                     options.stages == 1 ? 1 : 4 * options.stages));
    const Tuning tuning = tune(kNormalising, options, profile, {.choose_micro_batches = true});
    for (const Candidate& tried : tuning.candidates) {
      EXPECT_GE(fewest_rows(plan(kNormalising, tried.options)), floor) << options.batch;
    }
    // Replicas under the floor share their statistics, so they need only a row each.
    ASSERT_EQ(tuning.plain_replicas.has_value(),
              options.stages > 1 && options.batch >= options.stages);
    if (tuning.plain_replicas) {
      EXPECT_FALSE(plan(kNormalising, tuning.plain_replicas->options).starves_batch_norm());
    }
  }
}

TEST(BatchNormFloor, TheNoteNamesTheBatchThatFillsThePipeline) {
  const Plan limited = plan(kNormalising, {.stages = 4, .replicas = 2, .batch = 64});
  EXPECT_FALSE(limited.starves_batch_norm());
  EXPECT_THAT(limited.batch_norm_note(), testing::HasSubstr("a batch of 512 would fill"));
  EXPECT_EQ(plan(kNormalising, {.stages = 4, .replicas = 2, .batch = 512}).batch_norm_note(), "");
  EXPECT_EQ(plan(kNormalising, {.batch = 8}).batch_norm_note(), "");
}

TEST(BatchNormFloor, ACountThatTheUserGivesStands) {
  const Plan given = plan(kNormalising, {.stages = 2, .batch = 32, .micro_batches = 8});
  EXPECT_EQ(fewest_rows(given), 4);
  EXPECT_TRUE(given.starves_batch_norm());
  EXPECT_THAT(given.batch_norm_note(), testing::HasSubstr("as few as 4 rows"));
  EXPECT_TRUE(plan(kNormalising, {.batch = 34, .micro_batch_size = 16}).starves_batch_norm());
}

TEST(BatchNormFloor, InferenceAndModelsWithoutBatchNormHaveNone) {
  EXPECT_EQ(fewest_rows(plan(kNormalising, {.stages = 2, .inference_only = true})), 4);
  const Plan plain = plan(models::by_name("mlp", {.image_size = 8}), {.stages = 2});
  EXPECT_EQ(fewest_rows(plain), 4);
  EXPECT_EQ(plain.batch_norm_note(), "");
}

TEST(NormRows, MicroBatchesHoldWholeRunsAndThePlannerChoosesAmongThem) {
  const Plan planned =
      plan(kNormalising, {.stages = 2, .replicas = 2, .batch = 44, .norm_rows = 8});
  EXPECT_THAT(planned.micro_batch_rows(0), testing::ElementsAre(16, 8));
  EXPECT_THAT(planned.micro_batch_rows(1), testing::ElementsAre(16, 4));
  EXPECT_FALSE(planned.starves_batch_norm());
  EXPECT_THAT(planned.batch_norm_note(), testing::HasSubstr("last run has only 4"));
  EXPECT_EQ(fewest_rows(plan(kNormalising, {.stages = 2, .batch = 32, .norm_rows = 4})), 4);
}

TEST(NormRows, ARunThatWouldSpanMicroBatchesIsRefused) {
  EXPECT_ERROR(plan(kNormalising, {.batch = 24, .micro_batches = 3, .norm_rows = 12}),
               InvalidArgument, "2 runs", "at most 2 micro-batches");
  EXPECT_ERROR(plan(kNormalising, {.batch = 24, .micro_batch_size = 8, .norm_rows = 12}),
               InvalidArgument, "multiple of 12");
  EXPECT_ERROR(plan(kNormalising, {.norm_rows = -1}), InvalidArgument, "norm rows");
}

TEST(NormRows, TheLedgerShowsWhatTheReplicasExchange) {
  const auto exchanged = [](const PlanOptions& options, const std::string& start) {
    const Timeline step = predict(plan(kNormalising, options), Profile::of_gpu("h100"));
    return std::ranges::count_if(step.spans, [&](const Span& span) {
      return span.device == 0 && span.name.starts_with(start) && span.bytes > 0;
    });
  };
  const TensorMap state = initial_weights(kNormalising, 0);
  const auto norms = std::ranges::count_if(
      state, [](const auto& entry) { return entry.first.ends_with("running_mean"); });
  EXPECT_EQ(exchanged({.replicas = 4, .batch = 16}, "statistics of"), norms);
  EXPECT_EQ(exchanged({.replicas = 4, .batch = 16}, "backward sums of"), norms);
  EXPECT_EQ(exchanged({.replicas = 4, .batch = 64}, "statistics of"), 0);
  EXPECT_EQ(exchanged({.replicas = 4, .batch = 64}, "running statistics"), 0);
  EXPECT_EQ(exchanged({.replicas = 4, .batch = 16, .norm_rows = 4}, "statistics of"), 0);
  EXPECT_EQ(exchanged({.replicas = 4, .batch = 16, .norm_rows = 4}, "running statistics"), 1);
  EXPECT_THAT(plan(kNormalising, {.replicas = 4, .batch = 16}).batch_norm_note(),
              testing::HasSubstr("a batch of 64 would avoid"));
}

TEST(FrozenStatistics, TheyLiftTheFloorOnlyWhenNoNormIsLeft) {
  EXPECT_EQ(micro_batch_floor(kNormalising, {.frozen_statistics = {"*"}}), 1);
  EXPECT_EQ(micro_batch_floor(test::small_resnet(), {.frozen_statistics = {"block"}}), 16);
  EXPECT_ERROR(plan(kNormalising, {.frozen_statistics = {"*", "blok"}}), InvalidArgument, "'blok'");
  EXPECT_ERROR(plan(test::chain(2), {.frozen_statistics = {"fc0"}}), InvalidArgument, "has none");
}

}  // namespace
}  // namespace millrace::test
