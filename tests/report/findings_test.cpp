#include "report/studies.hpp"

namespace millrace::test {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;

TEST(Findings, AnUnevenCutComesBeforeASmallBubble) {
  const Study study =
      study_of_costs({{1, 1, 1, 0}, {1.4, 1.4, 1.4, 0}}, {.stages = 2, .micro_batches = 8});
  EXPECT_THAT(findings(study),
              ElementsAre(HasSubstr("Stage 1 takes 1.4x as long as stage 0"),
                          HasSubstr("--micro-batches 16 is predicted to save 4%")));
}

TEST(Findings, TheBubbleIsBlamedOnItsCause) {
  const auto first = [](const PlanOptions& options) {
    return findings(study_of_costs({{1, 1, 1, 0}}, options)).at(0);
  };
  // (p - 1) / (m + p - 1)
  EXPECT_THAT(
      first({.stages = 4, .micro_batches = 7}),
      AllOf(HasSubstr("7 micro-batches on 4 devices"), HasSubstr("30%"), HasSubstr("zb-h1")));
  EXPECT_THAT(first({.stages = 4, .micro_batches = 7, .schedule = "zb-h1"}),
              Not(HasSubstr("zb-h1")));
  EXPECT_THAT(first({.stages = 2, .micro_batches = 1}), HasSubstr("take turns"));
  EXPECT_THAT(first({.stages = 2, .micro_batches = 8, .schedule = "sequential"}),
              HasSubstr("--schedule zb-h1 is predicted to save 48%"));
  EXPECT_THAT(first({.stages = 2, .micro_batches = 49}), HasSubstr("compute for 98% of the step"));
}

TEST(Findings, ABadCutIsGivenABetterOne) {
  const Model model = models::by_name("resnet50", {});
  const Study study = study_on_h100(model, {.split_before = {"layer4"}, .batch = 256});
  const std::string better = study.alternatives->best.plan.options().split_before.at(0);
  EXPECT_THAT(findings(study),
              Contains(AllOf(HasSubstr("Stage 0 takes"), HasSubstr("cut before " + better))));
  EXPECT_THAT(findings(study_on_h100(model, {.split_before = {better}, .batch = 256})),
              Not(Contains(HasSubstr("cut before"))));
}

TEST(Findings, ATinyModelIsSentBackToOneDevice) {
  EXPECT_THAT(findings(study_on_h100(models::by_name("mlp", {.image_size = 8}), {.stages = 2})),
              Contains(HasSubstr("One device is predicted to be faster")));
}

TEST(Findings, WaitsAreRankedByTheirShareOfTheMeasuredStep) {
  Study study = study_of_costs({{1, 1, 1, 0}}, {.stages = 2, .micro_batches = 8});
  study.remedies.clear();
  study.measured = {.step_seconds = 100,
                    .devices = {{.forward = 50, .exposed_transfer = 10, .waiting_for_data = 40},
                                {.forward = 50, .exposed_all_reduce = 30, .waiting_for_host = 20}}};
  EXPECT_THAT(findings(study),
              ElementsAre(HasSubstr("Device 0 waits 40% of the step for the next batch"),
                          HasSubstr("Device 1 waits 30% of the step for the all-reduce"),
                          HasSubstr("Device 1 waits 20% of the step for the host"),
                          HasSubstr("Device 0 waits 10% of the step for transfers"),
                          HasSubstr("100 s where 27 s was predicted")));
  study.shared_hardware = true;
  EXPECT_THAT(findings(study).at(0), HasSubstr("share"));
}

TEST(Findings, MoreMicroBatchesAreNotAdvisedWhereTheHostIsTheLimit) {
  Study study = study_of_costs({{1, 1, 1, 0}}, {.stages = 2, .micro_batches = 8});
  const Breakdown device{.forward = 40, .waiting_for_host = 50, .bubble = 10};
  study.predicted = {.step_seconds = 100, .devices = {device, device}};
  study.remedies = {{RemedyKind::batch, "--micro-batches 16", 0.1},
                    {RemedyKind::micro_batches, "--micro-batches 4", 0.2},
                    {RemedyKind::schedule, "--schedule zb-h1", 0.01}};
  EXPECT_THAT(
      findings(study),
      ElementsAre(HasSubstr(
          "for the host to launch work; --micro-batches 4 is predicted to save 20% of the step.")));
}

TEST(Findings, ASweepOpensWithItsBestPointEvenIfOneDeviceWins) {
  Study study = study_of_costs({{1, 1, 1, 0}}, {.stages = 2});
  study.sweep = small_sweep();
  EXPECT_THAT(findings(study).at(0), AllOf(HasSubstr("size is 3"), HasSubstr("1.50x the speed")));
  study.sweep[0].measured_seconds = 1;
  EXPECT_THAT(findings(study).at(0), HasSubstr("one device is 2.00x as fast"));
}

TEST(Findings, NoAdviceLeavesBatchNormTooFewRows) {
  const Study study = study_on_h100(models::by_name("resnet18", {}), {.stages = 2, .batch = 32});
  EXPECT_THAT(findings(study), Contains(HasSubstr("--batch 64 --micro-batches 4")));
  EXPECT_THAT(findings(study), Not(Contains(HasSubstr("; --micro-batches"))));
}

TEST(Findings, ASweepAlsoNamesTheFastestSizeThatSuitsBatchNorm) {
  Study study = study_of_costs({{1, 1, 1, 0}}, {.stages = 2});
  study.sweep = small_sweep();
  study.sweep[3].starves_batch_norm = true;
  EXPECT_THAT(findings(study).at(0), HasSubstr("The best micro-batch size is 3"));
  EXPECT_THAT(findings(study).at(1), HasSubstr("The fastest that keeps them is 6"));
}

}  // namespace
}  // namespace millrace::test
