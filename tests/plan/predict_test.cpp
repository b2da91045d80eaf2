#include <algorithm>

#include <gmock/gmock.h>

#include <gmock/gmock.h>
#include <millrace/error.hpp>

#include <millrace/models.hpp>
#include <millrace/planner.hpp>

#include "plan/predict/profile.hpp"
#include "support/networks.hpp"
#include "support/support.hpp"

namespace millrace::planning {
namespace {

double bubble(const PassCosts& costs, int stages, int micro_batches, const char* schedule) {
  return predict({costs}, {.stages = stages, .micro_batches = micro_batches, .schedule = schedule})
      .timeline.bubble_fraction();
}

/// Each linear layer of a chain takes `fixed + per_row * rows` seconds a pass, times the device's
/// slowness. Copies and the optimizer are free.
Profile invented_profile(const Model& model, const std::vector<double>& slowness, double fixed,
                         double per_row) {
  const nn::Network network = nn::fuse(model.network(), Precision::fp32);
  auto data = std::make_shared<ProfileData>();
  data->layers = layer_identities(network);
  const Link free{0, 1e18};
  for (const double factor : slowness) {
    DeviceProfile device{"", {}, 1e18, 1e18, 0, free, free, free, free, free};
    for (const std::int64_t rows : {1, 1024}) {
      for (const nn::Node& node : network.nodes) {
        const double seconds = node.name.starts_with("fc")
                                   ? factor * (fixed + per_row * static_cast<double>(rows))
                                   : 0;
        device.layers[rows].push_back({seconds, seconds, seconds});
      }
    }
    data->devices.push_back(device);
  }
  return Profile(data);
}

bool says(const Tuning& tuning, const std::string& words) {
  return std::any_of(tuning.reasons.begin(), tuning.reasons.end(), [&](const std::string& reason) {
    return reason.find(words) != std::string::npos;
  });
}

TEST(Simulator, ReproducesTheZeroBubblePaper) {
  // Tables 5 and 9 of arXiv 2401.10241.
  const PassCosts small{18.522, 18.086, 9.337, 0.601};
  const PassCosts large{11.307, 11.254, 8.101, 0.379};
  EXPECT_NEAR(bubble(small, 8, 24, "1f1b"), 0.2431, 5e-5);
  EXPECT_NEAR(bubble(small, 8, 24, "zb-h1"), 0.1585, 5e-5);
  EXPECT_NEAR(bubble(large, 16, 64, "1f1b"), 0.2082, 5e-5);
  EXPECT_NEAR(bubble(large, 16, 64, "zb-h1"), 0.1088, 5e-5);
}

TEST(Simulator, WithFreeTransfersBubblesFollowTheFormulas) {
  for (const int p : {2, 4, 5}) {
    for (const int m : {p, 3 * p}) {
      EXPECT_NEAR(bubble({1, 1, 1}, p, m, "gpipe"), (p - 1.0) / (m + p - 1), 1e-12);
      EXPECT_NEAR(bubble({1, 1, 1}, p, m, "sequential"), 1 - 1.0 / p, 1e-12);
      for (const int v : {2, 3}) {
        const PlanOptions options{
            .stages = p, .micro_batches = m, .schedule = "interleaved", .chunks = v};
        EXPECT_NEAR(predict({{1, 1, 1}}, options).timeline.bubble_fraction(),
                    (p - 1.0) / (v * m + p - 1), 1e-12);
      }
    }
  }
}

TEST(Simulator, ASlowLinkShowsAsExposedTransfer) {
  const Timeline step =
      predict({{1, 2, 0, 10}, {4, 8, 0, 0}}, {.stages = 2, .micro_batches = 1}).timeline;
  EXPECT_DOUBLE_EQ(step.step_seconds, 1 + 10 + 4 + 8 + 10 + 2);
  EXPECT_DOUBLE_EQ(step.devices[0].forward, 1);
  EXPECT_DOUBLE_EQ(step.devices[0].backward, 2);
  EXPECT_DOUBLE_EQ(step.devices[0].exposed_transfer, 20);
  EXPECT_DOUBLE_EQ(step.devices[0].bubble, 12);
  EXPECT_DOUBLE_EQ(step.devices[1].total(), step.step_seconds);
  for (const Span& span : step.spans) {
    if (span.activity == Activity::transfer) {
      EXPECT_DOUBLE_EQ(span.exposed, 10);
      ASSERT_EQ(span.producers.size(), 1);
      EXPECT_EQ(step.spans[span.producers[0]].name, span.from == 0 ? "0F0" : "1B0");
    }
  }
}

TEST(Simulator, RefusesWrongCosts) {
  EXPECT_ERROR(predict({{1, -1, 1}}, {.stages = 2}), InvalidArgument, "-1");
  EXPECT_ERROR(predict({{}, {}, {}}, {.stages = 2}), InvalidArgument, "3 sets", "per stage (2)");
}

TEST(Simulator, AnAllReduceOverHostsTakesTheRingsTime) {
  const Model model = test::chain(2, 1000);
  const Profile profile = invented_profile(model, {1}, 0, 0).with_network({1e-3, 1e6}, 1);
  const Plan planned = plan(model, {.replicas = 4});
  const auto bytes = static_cast<double>(planned.memory()[0].gradients);
  const Timeline step = predict(planned, profile);
  EXPECT_NEAR(step.step_seconds, 2 * 3 * (1e-3 + bytes / 4 / 1e6), 1e-6);
  EXPECT_NEAR(step.devices[2].exposed_all_reduce, step.step_seconds, 1e-6);
}

TEST(Roofline, LiesBetweenTheCardsLimitsAndIsLabelledAnEstimate) {
  const Plan planned = plan(models::resnet50({}), {.batch = 256, .precision = Precision::bf16});
  const Timeline step = predict(planned, Profile::of_gpu("h100"));
  const double streaming = 256 * planned.stages()[0].bytes_per_row / 3.35e12;
  const double arithmetic = 256 * planned.stages()[0].flops_per_row / 989e12;
  EXPECT_GT(step.step_seconds, streaming);
  EXPECT_LT(step.step_seconds, 2 * (streaming + arithmetic));
  EXPECT_NE(step.source.find("estimate"), std::string::npos);
  EXPECT_ERROR(predict(planned, Profile::of_gpu("t4")), InvalidArgument, "bf16", "fp32");
  EXPECT_ERROR(Profile::of_gpu("k80"), InvalidArgument, "k80", "h100");
}

TEST(Planner, GivesTheFasterDeviceMoreLayers) {
  const Model model = test::chain(12);
  const Tuning tuning = tune(model, {.stages = 2, .batch = 64, .micro_batches = 32},
                             invented_profile(model, {1, 3}, 0, 1e-3));
  EXPECT_EQ(tuning.best.plan.stages()[1].parameters, 2 * 42 + 28);  // Three of the twelve.
  EXPECT_TRUE(says(tuning, "Cut before"));
}

TEST(Planner, FindsTheBestNumberOfMicroBatches) {
  // A step takes (m + 1)(1 + 64 / m) times a constant, which is least at m = 8.
  const Model model = test::chain(40);
  const Tuning tuning =
      tune(model, {.split_before = {"fc20"}, .batch = 64}, invented_profile(model, {1}, 1e-3, 1e-3),
           {.choose_micro_batches = true});
  EXPECT_EQ(tuning.best.plan.options().micro_batches, 8);
  EXPECT_TRUE(says(tuning, "Micro-batches: 8"));
  EXPECT_TRUE(says(tuning, "plain replicas would be faster"));
  EXPECT_FALSE(says(tuning, "One device"));
}

TEST(Planner, PrefersAScheduleWithASmallerBubble) {
  const Model model = test::chain(16);
  const Profile profile = invented_profile(model, {1}, 0, 1e-3);
  const PlanOptions options{.stages = 4, .batch = 8, .micro_batches = 8};
  const Tuning tuning = tune(model, options, profile, {.choose_schedule = true});
  EXPECT_LT(tuning.best.timeline.step_seconds,
            0.9 * tune(model, options, profile).best.timeline.step_seconds);
  EXPECT_TRUE(says(tuning, "Schedule: " + tuning.best.plan.options().schedule));
}

TEST(Planner, ChoosesAmongTheSchedulesThatTakeTheChunks) {
  const Model model = test::chain(16);
  const Profile profile = invented_profile(model, {1}, 0, 1e-3);
  const PlanOptions options{.stages = 2, .batch = 8, .micro_batches = 4, .chunks = 3};
  for (const bool choose_micro_batches : {false, true}) {
    const TuneOptions open{choose_micro_batches, true};
    const Plan chosen = tune(model, options, profile, open).best.plan;
    EXPECT_EQ(chosen.options().schedule, "interleaved");
    EXPECT_EQ(chosen.schedule().stages, 6);
    EXPECT_THAT(rows_to_profile(model, options, open), testing::Contains(2));
  }
  EXPECT_ERROR(tune(model, {.stages = 30, .chunks = 3}, profile, {.choose_schedule = true}),
               InvalidArgument, "more stages");
}

TEST(Planner, ChoosesTheFastestScheduleForStatedCosts) {
  const auto chosen = [](const std::vector<PassCosts>& costs, const PlanOptions& options) {
    return predict(costs, options, {.choose_schedule = true}).plan.options().schedule;
  };
  const PassCosts even{1, 1, 1};
  EXPECT_EQ(chosen({even}, {.stages = 4, .micro_batches = 8}), "zb-v");
  EXPECT_EQ(chosen({even}, {.stages = 4, .micro_batches = 8, .chunks = 1}), "zb-h1");
  EXPECT_EQ(chosen({even}, {.stages = 4, .micro_batches = 8, .chunks = 3}), "interleaved");
  // On one device all are equally fast.
  EXPECT_EQ(chosen({even}, {.stages = 1, .micro_batches = 2}), "1f1b");
  // Four sets of costs on two devices fit only the schedules with two chunks.
  EXPECT_EQ(chosen({even, even, even, even}, {.stages = 2, .micro_batches = 4}), "zb-v");
  EXPECT_ERROR(chosen({even, even, even}, {.stages = 2}), InvalidArgument, "one per stage (2)");
}

TEST(Planner, TheTableOfSchedulesSaysWhichChunksPlan) {
  std::vector<std::string> names;
  for (const ScheduleInfo& info : built_in_schedules()) {
    names.push_back(info.name);
    const auto stages = [&](int chunks) {
      return predict({{1, 1, 1}}, {.stages = 2, .schedule = info.name, .chunks = chunks})
          .plan.schedule()
          .stages;
    };
    EXPECT_EQ(stages(0), 2 * info.chunks) << info.name;
    if (info.takes_chunks) {
      EXPECT_EQ(stages(3), 6);
    } else {
      EXPECT_ERROR(stages(3), InvalidArgument, "fixes the chunks");
    }
  }
  EXPECT_EQ(names, schedule_names());
}

TEST(Planner, SaysWhenOneDeviceWouldBeFaster) {
  const Model model = test::small_resnet();
  const Tuning tuning = tune(model, {.stages = 2}, Profile::of_gpu("h100").with_link({1e-2, 1e6}));
  EXPECT_TRUE(says(tuning, "One device would be faster"));
  EXPECT_TRUE(says(tuning, "Batch norm"));
}

TEST(Planner, KeepsWithinTheMemoryLimit) {
  const Model model = models::resnet18({});
  // With a given cut, the plans that fit cannot overtake the others by being refined.
  const PlanOptions options{
      .split_before = {"layer2.1"}, .batch = 256, .precision = Precision::bf16};
  const auto tuned = [&](std::int64_t limit) {
    return tune(model, options, Profile::of_gpu("h100"), {true, false, limit});
  };
  const std::int64_t limit = tuned(0).candidates[0].device_bytes * 3 / 4;
  const Tuning tuning = tuned(limit);
  for (const DeviceMemory& memory : tuning.best.plan.memory()) {
    EXPECT_LE(memory.total(), limit);
  }
  EXPECT_TRUE(says(tuning, "past the limit"));
  EXPECT_ERROR(tuned(1 << 20), OutOfMemory, "1.0 MiB", "smallest needs");
}

TEST(Planner, TakesAProfileThatWasMeasuredOnImagesThatWereNotFolded) {
  const Plan planned = plan(models::resnet18({}), {.precision = Precision::bf16});
  const nn::Network& network = planned.program().network;
  const auto data = std::make_shared<planning::ProfileData>();
  data->precision = Precision::bf16;
  data->layers = planning::layer_identities(network);
  ASSERT_EQ(data->layers[0], "images [115, 115, 16] 0");
  data->layers[0] = "images [224, 224, 8] 0";
  EXPECT_THAT(data->layers, testing::Contains("conv1 [112, 112, 64] 25088"));
  EXPECT_NO_THROW(planning::require_profile_fits(Profile(data), network, Precision::bf16));
}

TEST(Planner, RefusesAnotherModelsProfileAndPassesOnAPlansRefusal) {
  const Profile profile = invented_profile(test::chain(3), {1}, 0, 1);
  EXPECT_ERROR(tune(test::chain(3, 7), {}, profile), InvalidArgument, "another model", "x [7]");
  EXPECT_ERROR(tune(test::chain(3), {.stages = 9}, profile), InvalidArgument, "more stages");
}

TEST(Planner, ProfilesTheSizesThatItWillMeet) {
  const Model model = test::chain(3);
  using Sizes = std::vector<std::int64_t>;
  EXPECT_EQ(rows_to_profile(model, {.batch = 8, .micro_batches = 3}), (Sizes{2, 3}));
  EXPECT_EQ(rows_to_profile(model, {.stages = 2, .batch = 16}, {true}), (Sizes{1, 2, 4, 8}));
}

TEST(Tune, LeavesRoomForTheLibrariesOnTheProfilesGpu) {
  const Model model = models::resnet50({});
  const PlanOptions options{.batch = 256};
  const std::int64_t limit = std::int64_t{14 - 3} << 30;
  ASSERT_GT(plan(model, options).memory()[0].total(), limit);
  const Tuning tuning = tune(model, options, Profile::of_gpu("t4"), {.choose_micro_batches = true});
  EXPECT_LE(tuning.best.plan.memory()[0].total(), limit);
  EXPECT_THAT(tuning.reasons.back(), testing::HasSubstr("11.0 GiB, which leaves 3.0 GiB"));
}

}  // namespace
}  // namespace millrace::planning
