// The arithmetic and the diagnosis, on steps whose times are made up.

#include "measure/scaling_account.hpp"

#include <cmath>
#include <random>

#include <gmock/gmock.h>

#include "measure/scaling_diagnosis.hpp"

namespace millrace::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

/// Each device's bubble is what remains of the longest one's time.
Timeline step_of(std::vector<Breakdown> devices) {
  Timeline step;
  for (const Breakdown& device : devices) {
    step.step_seconds = std::max(step.step_seconds, device.total());
  }
  for (Breakdown& device : devices) {
    device.bubble += step.step_seconds - device.total();
  }
  step.devices = std::move(devices);
  return step;
}

ScalingRun run_of(const std::vector<Timeline>& steps, int width = 1, std::size_t epoch = 1000) {
  std::vector<std::string> names;
  while (names.size() < steps[0].devices.size()) {
    names.push_back("cuda:" + std::to_string(names.size()));
  }
  measuring::ScalingAccount account(names, static_cast<int>(names.size()) / width);
  for (std::size_t step = 0; step < steps.size(); ++step) {
    account.add(steps[step], (step + 1) % epoch == 0);
  }
  return account.run();
}

struct Compared {
  ScalingRun run;
  std::vector<ScalingCause> causes;
  std::string text;
};

Compared compare_runs(const ScalingRun& one, ScalingRun run) {
  measuring::compare_with_one(one, run);
  Compared result{run};
  for (const ScalingFinding& finding : measuring::diagnose_scaling(one, run)) {
    result.causes.push_back(finding.cause);
    result.text += finding.text + "\n";
  }
  return result;
}

Compared compare_steady(const std::vector<Breakdown>& one, const std::vector<Breakdown>& many) {
  const int width = static_cast<int>(one.size());
  return compare_runs(run_of({step_of(one), step_of(one)}, width),
                      run_of({step_of(many), step_of(many)}, width));
}

Compared course_of(const std::vector<double>& times, std::size_t epoch = 1000) {
  std::vector<Timeline> steps;
  steps.reserve(times.size());
  for (const double time : times) {
    steps.push_back(step_of({{.forward = time}}));
  }
  const ScalingRun run = run_of(steps, 1, epoch);
  return compare_runs(run, run);
}

TEST(ScalingAccount, PerfectScalingHasNoFinding) {
  const Compared result = compare_steady({{.forward = 1}}, {{.forward = 1}, {.forward = 1}});
  EXPECT_EQ(result.run.efficiency.value, 1);
  EXPECT_EQ(result.text, "");
}

TEST(ScalingAccount, EachCauseGetsItsShareAndTheLargestComesFirst) {
  const Compared result = compare_steady(
      {{.forward = 10}}, {{.forward = 11, .exposed_all_reduce = 4, .waiting_for_data = 3},
                          {.forward = 13, .exposed_all_reduce = 4, .waiting_for_data = 3}});
  EXPECT_DOUBLE_EQ(result.run.efficiency.value, 10 / 20.0);
  EXPECT_NEAR(result.run.loss.all_reduce, 4 / 20.0, 1e-12);
  EXPECT_NEAR(result.run.loss.data, 3 / 20.0, 1e-12);
  EXPECT_NEAR(result.run.loss.slow_device, 2 / 20.0, 1e-12);
  EXPECT_NEAR(result.run.loss.contention, 1 / 20.0, 1e-12);
  EXPECT_THAT(result.causes, ElementsAre(ScalingCause::all_reduce, ScalingCause::data,
                                         ScalingCause::slow_device, ScalingCause::contention));
  EXPECT_THAT(result.text, HasSubstr("cuda:1 computes 1.18 times as long as cuda:0"));
}

TEST(ScalingAccount, AReplicaThatIsLaunchedLateIsNoSlowDevice) {
  const Compared result =
      compare_steady({{.forward = 1}}, {{.forward = 1}, {.forward = 1, .waiting_for_host = 1}});
  EXPECT_DOUBLE_EQ(result.run.loss.host, 0.5);
  EXPECT_THAT(result.causes, ElementsAre(ScalingCause::host));
}

TEST(ScalingAccount, APipelineThatSlowsDownAsAWholeHasNoSlowDevice) {
  const Breakdown slowed{.forward = 4, .bubble = 2};
  const Compared result = compare_steady({{.forward = 2, .bubble = 1}, {.forward = 2, .bubble = 1}},
                                         {slowed, slowed, slowed, slowed});
  EXPECT_DOUBLE_EQ(result.run.loss.contention, 0.5);
  EXPECT_THAT(result.causes, ElementsAre(ScalingCause::contention));
}

TEST(ScalingAccount, ASlowFirstDeviceIsNamedThoughTheEfficiencyHidesIt) {
  const Compared result = compare_steady({{.forward = 2}}, {{.forward = 2}, {.forward = 1}});
  EXPECT_EQ(result.run.efficiency.value, 1);
  EXPECT_THAT(result.causes, ElementsAre(ScalingCause::slow_device));
  EXPECT_THAT(result.text, HasSubstr("cuda:0 computes 2.00 times"));
}

TEST(ScalingAccount, DevicesThatAreSlowInTurnAreNotNamed) {
  const Timeline alone = step_of({{.forward = 1}});
  const Compared result =
      compare_runs(run_of({alone, alone}), run_of({step_of({{.forward = 2}, {.forward = 1}}),
                                                   step_of({{.forward = 1}, {.forward = 2}})}));
  EXPECT_THAT(result.text, HasSubstr("no device is slow throughout"));
}

TEST(ScalingAccount, ThePartsAddUpWhateverTheSteps) {
  std::mt19937 random(1);
  const auto time = [&] { return std::uniform_real_distribution(0.1, 1.0)(random); };
  const auto random_run = [&](int replicas, int width) {
    std::vector<Timeline> steps(7);
    for (Timeline& step : steps) {
      step.devices.resize(static_cast<std::size_t>(replicas) * width);
      for (Breakdown& device : step.devices) {
        device = {time(), time(), time(), time(), time(), time(), time(), time()};
      }
      step = step_of(step.devices);
    }
    return run_of(steps, width);
  };
  for (int trial = 0; trial < 30; ++trial) {
    const int width = 1 + trial % 3;
    const ScalingRun run = compare_runs(random_run(1, width), random_run(2 + trial % 4, width)).run;
    const ScalingLoss& loss = run.loss;
    EXPECT_NEAR(loss.all_reduce + loss.data + loss.host + loss.transfer + loss.slow_device +
                    loss.contention,
                1 - run.efficiency.value, 1e-12);
  }
}

TEST(ScalingAccount, TheNoiseOfAFewStepsIsTheirStandardError) {
  const ScalingRun run = course_of({1, 2, 3, 6}).run;
  EXPECT_DOUBLE_EQ(run.step_seconds.value, 3);
  EXPECT_DOUBLE_EQ(run.step_seconds.noise, std::sqrt((4 + 1 + 0 + 9) / 3.0 / 4));
  EXPECT_FALSE(run.drift);
  EXPECT_FALSE(run.epoch_cost);
}

TEST(ScalingAccount, DriftIsFoundButNotInNoise) {
  const Compared heating = course_of({4, 4, 4, 4, 4, 4, 5, 5, 5, 5, 5, 5});
  EXPECT_DOUBLE_EQ(heating.run.drift.value().value, 0.25);
  EXPECT_THAT(heating.causes, ElementsAre(ScalingCause::drift));
  EXPECT_EQ(course_of({2, 6, 2, 6, 4, 4, 5, 5, 3, 7, 3, 7}).text, "");
}

TEST(ScalingAccount, TheCostOfAnEpochBoundaryIsItsExcess) {
  const Compared result = course_of({1, 1, 4, 1, 1, 4, 1, 1}, 3);
  EXPECT_THAT(result.run.epoch_starts, ElementsAre(2, 5));
  EXPECT_DOUBLE_EQ(result.run.epoch_cost.value().value, 3);
  EXPECT_THAT(result.causes, ElementsAre(ScalingCause::epoch_boundaries));
  EXPECT_THAT(result.text, HasSubstr("42.9% of the run"));  // 6 of 14.
}

TEST(ScalingAccount, TrafficCountsARingAndLeavesOutCopiesWithinADevice) {
  Timeline step = step_of(std::vector<Breakdown>(4, {.forward = 2}));
  step.spans = {{.activity = Activity::upload, .bytes = 100, .from = kHostDevice, .to = 1},
                {.activity = Activity::transfer, .bytes = 7, .from = 1, .to = 1},
                {.activity = Activity::all_reduce, .bytes = 400, .from = 1, .to = 1}};
  const ScalingDevice device = run_of({step, step}).devices[1];
  EXPECT_EQ(device.with_host.received, 100 / 2);
  EXPECT_EQ(device.with_host.sent, 0);
  EXPECT_EQ(device.with_peers.received, 2 * 3 * 100 / 2);
  EXPECT_EQ(device.with_peers.sent, device.with_peers.received);
}

}  // namespace
}  // namespace millrace::test
