#include <random>

#include <gmock/gmock.h>

#include <millrace/models.hpp>
#include <millrace/planner.hpp>

#include "support/support.hpp"

namespace millrace {
namespace {

Prediction searched(const std::vector<PassCosts>& costs, int devices, int micro_batches,
                    int in_flight, int chunks = 1) {
  return predict(
      costs,
      {.stages = devices, .micro_batches = micro_batches, .schedule = "search", .chunks = chunks},
      {.in_flight = in_flight});
}

/// Counted from the actions, in whole micro-batches.
double most_in_flight(const Schedule& schedule) {
  int most = 0;
  for (const std::vector<Action>& actions : schedule.devices) {
    int held = 0;
    for (const Action& action : actions) {
      held += action.kind == ActionKind::forward          ? 1
              : action.kind == ActionKind::input_gradient ? 0
                                                          : -1;
      most = std::max(most, held);
    }
  }
  return most * static_cast<double>(schedule.devices.size()) / schedule.stages;
}

// arXiv 2401.10241, table 5: ZB-2p has bubble rates of 0.0433 and 0.0054.
TEST(ScheduleSearch, MeetsItsBoundAtTheZeroBubblePapersCosts) {
  const PassCosts small{18.522, 18.086, 9.337, 0.601};
  const PassCosts large{11.307, 11.254, 8.101, 0.379};
  // The last stage does all its F and I, and 24 - 16 W, between the first stage's first and last
  // pass.
  const double least = 7 * (18.522 + 18.086 + 2 * 0.601) + 24 * (18.522 + 18.086) + (8 + 1) * 9.337;
  const Prediction tight = searched({small}, 8, 24, 16);
  EXPECT_NEAR(tight.timeline.step_seconds, least, 1e-6);
  EXPECT_NEAR(tight.lower_bound.value(), least, 1e-6);
  EXPECT_NEAR(searched({small}, 8, 24, 24).timeline.bubble_fraction(), 0.0433, 0.00005);
  EXPECT_LT(searched({large}, 16, 64, 48).timeline.bubble_fraction(), 0.0054);
  EXPECT_LT(searched({small}, 8, 24, 16, 2).timeline.bubble_fraction(), 0.0433);
  EXPECT_LT(searched({large}, 16, 64, 32, 2).timeline.bubble_fraction(), 0.0054);
}

TEST(ScheduleSearch, KeepsItsLimitAndItsBoundAndNeverLosesToZbH1) {
  std::mt19937 random(5);
  const auto draw = [&](int least, int most) {
    return std::uniform_int_distribution(least, most)(random);
  };
  for (int trial = 0; trial < 30; ++trial) {
    SCOPED_TRACE(trial);
    const int devices = draw(2, 4);
    const int count = draw(1, 10);
    const int limit = draw(1, 2 * devices);
    const int chunks = 1 + trial % 3 / 2;
    std::vector<PassCosts> costs(devices);
    for (PassCosts& own : costs) {
      own = {draw(5, 20) / 10.0, draw(5, 20) / 10.0, draw(0, 20) / 10.0, draw(0, 10) / 10.0};
    }
    const Prediction found = searched(costs, devices, count, limit, chunks);
    EXPECT_LE(most_in_flight(found.plan.schedule()), limit);
    EXPECT_LE(found.lower_bound.value(), found.timeline.step_seconds + 1e-9);
    const Prediction usual =
        predict(costs, {.stages = devices, .micro_batches = count, .schedule = "zb-h1"});
    if (limit >= devices && chunks == 1) {
      EXPECT_LE(found.timeline.step_seconds, usual.timeline.step_seconds + 1e-9);
    }
  }
}

TEST(ScheduleSearch, UsesTheMemoryThatItIsGivenAndNoMore) {
  const Model model = models::resnet18({});
  const Profile profile = Profile::of_gpu("h100").with_link({0, 5e9});
  PlanOptions options{.split_before = {"layer2", "layer3", "layer4"},
                      .batch = 384,
                      .micro_batches = 12,
                      .schedule = "zb-h1"};
  const Prediction usual = tune(model, options, profile).best;
  const std::int64_t bytes = usual.plan.fullest_device_bytes();
  options.schedule = "search";
  for (const std::int64_t limit : {bytes * 3 / 4, 2 * bytes}) {
    const Prediction found = tune(model, options, profile, {.memory_limit = limit}).best;
    EXPECT_LE(found.plan.fullest_device_bytes(), limit);
    EXPECT_LE(found.lower_bound.value(), found.timeline.step_seconds);
    EXPECT_EQ(found.timeline.step_seconds<0.95 * usual.timeline.step_seconds, limit> bytes);
  }
  options.schedule = "gpipe";
  EXPECT_ERROR(tune(model, options, profile, {.in_flight = 4}), OutOfMemory, "keeps 12",
               "--in-flight of 4");
}

TEST(CutSearch, FindsWhatTryingEveryCutFinds) {
  std::mt19937 random(7);
  for (int trial = 0; trial < 6; ++trial) {
    Model model;
    Value x = model.input("x", {64});
    for (int layer = 0; layer < 12; ++layer) {
      x = model.linear("l" + std::to_string(layer), x, {256 << random() % 5});
    }
    model.mse(x, model.target("y", model.shape(x)));
    const Profile profile = Profile::of_gpu("a100").with_link({1e-5, trial % 2 == 0 ? 2e9 : 2e10});
    PlanOptions options{
        .stages = 4, .batch = 6144, .micro_batches = 6, .schedule = trial < 3 ? "1f1b" : "zb-h1"};
    const double found = tune(model, options, profile).best.timeline.step_seconds;
    const std::vector<std::string> cuts = cut_points(model);
    double least = found;
    for (std::size_t a = 0; a < cuts.size(); ++a) {
      for (std::size_t b = a + 1; b < cuts.size(); ++b) {
        for (std::size_t c = b + 1; c < cuts.size(); ++c) {
          options.split_before = {cuts[a], cuts[b], cuts[c]};
          least = std::min(least, predict(plan(model, options), profile).step_seconds);
        }
      }
    }
    EXPECT_LE(found, 1.005 * least) << trial;
  }
}

TEST(Tuning, EndsWithWhatItsHandlerThrows) {
  int calls = 0;
  const auto stop = [&] {
    if (++calls == 3) {
      throw std::logic_error("stop");
    }
  };
  EXPECT_THROW(static_cast<void>(tune(models::resnet18({}), {.stages = 2}, Profile::of_gpu("h100"),
                                      {.on_candidate = stop})),
               std::logic_error);
  EXPECT_EQ(calls, 3);
}

TEST(Tuning, SaysWhetherStagesOrReplicasShouldCrossTheNetwork) {
  const Profile profile = Profile::of_gpu("h100").with_network({5e-6, 1e9}, 2);
  for (const bool many_weights : {false, true}) {
    // Wide activations under few weights, or the reverse.
    const Model model = many_weights
                            ? models::mlp({.image_size = 32, .widths = {4096, 4096, 4096}})
                            : models::cnn({.image_size = 64, .classes = 2, .widths = {64, 1, 1}});
    const Tuning tuning =
        tune(model, {.split_before = {many_weights ? "fc2" : "conv2"}, .replicas = 2, .batch = 256},
             profile);
    EXPECT_EQ(tuning.other_neighbours.value().step_seconds < tuning.best.timeline.step_seconds,
              many_weights);
    EXPECT_THAT(tuning.reasons,
                testing::Contains(testing::StartsWith(many_weights ? "Stages should cross"
                                                                   : "Replicas should cross")));
  }
}

}  // namespace
}  // namespace millrace
