#include <algorithm>
#include <random>

#include <millrace/error.hpp>
#include <millrace/models.hpp>

#include "plan/program.hpp"
#include "support/networks.hpp"
#include "support/support.hpp"

namespace millrace::planning {
namespace {

using Counts = std::vector<std::int64_t>;

std::vector<Command> copies(const Plan& planned, Payload payload) {
  std::vector<Command> found;
  for (const Command& command : planned.program().segment(SegmentKind::forward_backward).commands) {
    if (command.payload == payload) {
      found.push_back(command);
    }
  }
  return found;
}

TEST(Plan, RowsGoToReplicasAndThenToMicroBatchesLargerFirst) {
  const Plan counted = plan(test::chain(2), {.replicas = 2, .batch = 15, .micro_batches = 3});
  EXPECT_EQ(counted.micro_batch_rows(0), (Counts{3, 3, 2}));
  EXPECT_EQ(counted.micro_batch_rows(1), (Counts{3, 2, 2}));
  const Plan sized = plan(test::chain(2), {.replicas = 2, .batch = 17, .micro_batch_size = 4});
  EXPECT_EQ(sized.micro_batch_rows(0), (Counts{4, 4, 1}));
  EXPECT_EQ(sized.micro_batch_rows(1), (Counts{4, 4}));
}

TEST(Plan, CutsByPrefixAndInsideABlock) {
  const Plan planned =
      plan(models::resnet50({.image_size = 64}), {.split_before = {"layer3", "layer2.1.conv2"}});
  EXPECT_EQ(planned.options().split_before,
            (std::vector<std::string>{"layer2.1.conv2", "layer3.0.conv1"}));
  EXPECT_EQ(planned.stages()[0].last_layer, "layer2.1.bn1");
  EXPECT_EQ(planned.stages()[2].parameters, 7'098'368 + 14'964'736 + 2'049'000);
}

TEST(Plan, ResolvedOptionsGiveThePlanAgain) {
  const Plan first = plan(test::small_resnet(), {.stages = 3});
  const Plan second = plan(test::small_resnet(), first.options());
  EXPECT_EQ(second.options().split_before, first.options().split_before);
  EXPECT_EQ(second.memory()[1].total(), first.memory()[1].total());
}

TEST(Plan, CountsResNet50sArithmetic) {
  // torchvision gives 4.089 G multiply-adds. Training takes three times that, less the stem's
  // 0.118.
  const double flops = plan(models::resnet50({}), {}).stages()[0].flops_per_row;
  EXPECT_NEAR(flops / (2e9 * (3 * 4.089 - 0.118)), 1, 0.01);
}

TEST(Partition, MatchesAnExhaustiveSearch) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 50; ++trial) {
    std::vector<double> before{0};
    for (int layer = 0; layer < 9; ++layer) {
      before.push_back(before.back() + static_cast<double>(random() % 100));
    }
    const auto cost = [&](int stage, int begin, int end) {
      return (before[end] - before[begin]) * (stage == 1 ? 2 : 1);
    };
    const auto slowest = [&](int a, int b) {
      return std::max({cost(0, 0, a), cost(1, a, b), cost(2, b, 9)});
    };
    double best = 1e9;
    for (int a = 1; a < 8; ++a) {
      for (int b = a + 1; b < 9; ++b) {
        best = std::min(best, slowest(a, b));
      }
    }
    const std::vector<int> cuts = balanced_cuts(9, 3, cost);
    EXPECT_EQ(slowest(cuts[0], cuts[1]), best);
  }
}

TEST(Plan, ActivationMemoryUnder1F1BDoesNotFollowTheMicroBatches) {
  const auto activations = [](const char* schedule, int count) {
    Counts bytes;
    const PlanOptions options{
        .stages = 4, .batch = 2 * count, .micro_batches = count, .schedule = schedule};
    for (const DeviceMemory& memory : plan(test::small_resnet(), options).memory()) {
      bytes.push_back(memory.activations);
    }
    return bytes;
  };
  EXPECT_EQ(activations("1f1b", 4), activations("1f1b", 64));
  EXPECT_GT(activations("gpipe", 64)[0], 8 * activations("gpipe", 4)[0]);
}

TEST(Plan, PackingKeepsLittleMoreThanBackwardNeeds) {
  // At 224 px the convolutions write 11.1 M values, and the ReLUs 9.6 M.
  const double needed = 32 * 4 * (11.1e6 + 9.6e6);
  const auto bytes = static_cast<double>(plan(models::resnet50({}), {}).memory()[0].activations);
  EXPECT_LT(bytes, 1.1 * needed);
}

TEST(Plan, RecomputationKeepsOnlyTheStagesInputsInFlight) {
  PlanOptions options{.stages = 2, .micro_batches = 8, .schedule = "gpipe"};
  const Model model = models::resnet18({.image_size = 64});
  const std::int64_t kept = plan(model, options).memory()[0].activations;
  options.recompute = true;
  EXPECT_LT(plan(model, options).memory()[0].activations, kept / 2);
}

TEST(Plan, RecomputationAlsoSavesMemoryWhereWeightGradientsRunApart) {
  PlanOptions options{.stages = 4, .micro_batches = 8, .schedule = "zb-h1"};
  const Model model = models::resnet18({.image_size = 64});
  const std::int64_t kept = plan(model, options).memory()[0].activations;
  options.recompute = true;
  EXPECT_LT(plan(model, options).memory()[0].activations, kept / 2);
}

TEST(Plan, FieldsAndSkipConnectionsGoStraightToTheStageThatReadsThem) {
  const Plan unet = plan(test::unet(), {.split_before = {"middle", "join"}, .micro_batches = 1});
  const nn::Network& network = unet.program().network;
  for (const Command& upload : copies(unet, Payload::field)) {
    EXPECT_EQ(upload.writes[0].device, network.nodes[upload.node].name == "labels" ? 2 : 0);
  }
  std::vector<std::pair<int, int>> routes;
  for (const Command& copy : copies(unet, Payload::activation)) {
    if (network.nodes[copy.node].name == "down.bn") {
      routes.emplace_back(copy.reads[0].device, copy.writes[0].device);
    }
  }
  EXPECT_EQ(routes, (std::vector<std::pair<int, int>>{{0, 2}}));
}

TEST(Plan, ACutBetweenBlocksMovesOneTensorEachWay) {
  const Plan planned = plan(models::resnet50({.image_size = 128}),
                            {.split_before = {"layer3"}, .batch = 2, .micro_batches = 1});
  for (const Payload payload : {Payload::activation, Payload::gradient}) {
    ASSERT_EQ(copies(planned, payload).size(), 1);
    EXPECT_EQ(copies(planned, payload)[0].reads[0].bytes(), 2 * 16 * 16 * 512 * 4);
  }
}

TEST(Plan, BucketsCoverTheGradientsOnce) {
  const Plan planned =
      plan(models::resnet18({.image_size = 32}), {.replicas = 2, .bucket_bytes = 4 << 20});
  const StageLayout& stage = planned.program().stages[0];
  std::int64_t end = stage.gradients + 4 * stage.parameters;
  int count = 0;
  for (const Command& bucket : copies(planned, Payload::bucket)) {
    if (bucket.device() == 0) {
      EXPECT_EQ(bucket.writes[0].end, end);
      end = bucket.writes[0].begin;
      ++count;
    }
  }
  EXPECT_EQ(end, stage.gradients);
  EXPECT_GT(count, 4);
}

TEST(Plan, RefusesOneValuePerChannel) {
  const Model model = models::resnet18({.image_size = 32});
  EXPECT_ERROR(plan(model, {.batch = 7, .micro_batches = 4}), InvalidArgument, "layer4.0.bn1",
               "one value per channel", "fewer micro-batches");
  EXPECT_EQ(plan(model, {.batch = 1, .inference_only = true}).memory()[0].gradients, 0);
  EXPECT_EQ(plan(model, {.stages = 2, .batch = 7}).micro_batch_rows(), Counts{7});
}

TEST(Plan, RefusesWrongRequests) {
  const Model model = test::small_resnet();
  EXPECT_ERROR(plan(model, {.split_before = {"tail"}}), InvalidArgument, "'tail'", "block");
  EXPECT_ERROR(plan(model, {.split_before = {"stem.relu"}}), InvalidArgument, "fused", "stem.bn");
  EXPECT_ERROR(plan(model, {.split_before = {"stem"}}), InvalidArgument, "empty");
  EXPECT_ERROR(plan(model, {.split_before = {"fc", "fc"}}), InvalidArgument, "empty");
  EXPECT_ERROR(plan(model, {.stages = 3, .split_before = {"fc"}}), InvalidArgument, "2 stages");
  EXPECT_ERROR(plan(model, {.stages = 11}), InvalidArgument, "more stages", "at most 10");
  EXPECT_ERROR(plan(model, {.batch = 4, .micro_batches = 5}), InvalidArgument,
               "more micro-batches");
  EXPECT_ERROR(plan(model, {.replicas = 3, .batch = 2}), InvalidArgument, "3 replicas");
  EXPECT_ERROR(plan(model, {.micro_batches = 2, .micro_batch_size = 2}), InvalidArgument, "one of");
  EXPECT_ERROR(plan(model, {.batch = 1 << 30, .micro_batch_size = 1}), InvalidArgument, "limit");
  EXPECT_ERROR(plan(model, {.batch = 0}), InvalidArgument, "batch");
  EXPECT_ERROR(plan(model, {.schedule = "fast"}), InvalidArgument, "fast", "1f1b");
  EXPECT_ERROR(plan(model, {.workspace_bytes = 1}), InvalidArgument, "workspace");
  EXPECT_ERROR(plan(models::resnet18({}), {.batch = 1 << 30}), InvalidArgument, "PiB");
  EXPECT_ERROR(plan(Model(), {}), InvalidArgument, "no layers");

  Model untrainable;
  untrainable.output("y", untrainable.linear("fc", untrainable.input("x", {2}), {.features = 2}));
  EXPECT_ERROR(plan(untrainable, {}), InvalidArgument, "nothing to train");
}

}  // namespace
}  // namespace millrace::planning
