// What Millrace chooses by itself leaves batch norm its rows.

#include <algorithm>
#include <random>

#include <gmock/gmock.h>

#include <millrace/models.hpp>
#include <millrace/planner.hpp>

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
    EXPECT_EQ(tuning.plain_replicas.has_value(),
              options.stages > 1 && options.batch / options.stages >= floor);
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

}  // namespace
}  // namespace millrace::test
