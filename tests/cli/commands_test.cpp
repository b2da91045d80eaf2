#include <algorithm>
#include <sstream>

#include "cli/fixture.hpp"

namespace millrace::test {
namespace {

TEST_F(Program, HelpHasExamplesAndTheManualHasEveryFlag) {
  const std::string manual = read_file(MILLRACE_TESTS_DIR "/../docs/reference/command-line.md");
  const std::string overview = run("--help").out;
  for (const std::string command :
       {"train", "eval", "bench", "plan", "sweep", "scaling", "devices", "selftest"}) {
    EXPECT_THAT(overview, HasSubstr("millrace " + command));
    const Finished help = run(command + " --help");
    EXPECT_EQ(help.status, 0);
    EXPECT_THAT(help.out, HasSubstr("Examples:\n  millrace " + command));
    std::istringstream lines(help.out);
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with("  --")) {
        const std::string flag = line.substr(2, line.find(' ', 2) - 2);
        EXPECT_NE(manual.find("`" + flag), std::string::npos) << flag;
      }
    }
  }
  EXPECT_THAT(run("--version").out, ::testing::MatchesRegex("millrace [0-9.]+\n"));
}

TEST_F(Program, DevicesListsTheCpu) {
  const Json result = json_of("devices");
  const Json& cpu = result.at("hardware").at("devices").back();
  EXPECT_EQ(cpu.at("name"), "cpu:0");
  EXPECT_GT(cpu.at("total_bytes"), 0);
  EXPECT_EQ(cpu.at("precisions"), Json({"fp32"}));
  EXPECT_EQ(result.at("default_devices"), Json({"cpu:0"}));
  EXPECT_THAT(run("devices").out, HasSubstr("default: --devices cpu:0"));
}

TEST_F(Program, BenchReportsTheMedianOfItsTimedSteps) {
  const Json result =
      json_of("bench --model mlp --steps 5 --warmup 1 --devices cpu:0,cpu:0 --stages 2");
  std::vector<double> seconds = result.at("step_times");
  ASSERT_EQ(seconds.size(), 5);
  std::sort(seconds.begin(), seconds.end());
  EXPECT_GT(seconds[0], 0);
  EXPECT_EQ(result.at("step_seconds"), seconds[2]);
  EXPECT_EQ(result.at("samples_per_second"), 32 / seconds[2]);
  EXPECT_EQ(result.at("device_bytes").size(), 2);
  EXPECT_EQ(result.at("settings").at("data"), "synthetic");
  EXPECT_EQ(result.at("hardware").at("shared"), true);

  const Finished crowded = run("bench --model mlp --steps 1 --devices cpu:0,cpu:0 --stages 2");
  EXPECT_THAT(crowded.out, HasSubstr("median of 1"));
  EXPECT_THAT(crowded.err, HasSubstr("share hardware"));
}

TEST_F(Program, PlanShowsTheCutWithoutTheDevices) {
  const std::string plan =
      "plan --model resnet18 --split-before layer3 --replicas 32 --batch 256 --micro-batches 3 "
      "--no-predict";
  const Json result = json_of(plan + " --list-cuts");
  EXPECT_EQ(result.at("device_bytes").size(), 64);
  EXPECT_EQ(result.at("micro_batch_rows")[31], Json({3, 3, 2}));
  const Json& stages = result.at("stages");
  EXPECT_EQ(stages.at(1).at("first_layer"), "layer3.0.conv1");
  // torchvision's count.
  EXPECT_EQ(stages[0].at("parameters").get<int>() + stages[1].at("parameters").get<int>(),
            11689512);
  EXPECT_THAT(result.at("cut_points"), ::testing::Contains("layer2.1.conv2"));
  EXPECT_THAT(run(plan).out, HasSubstr("2 x 3 rows, 1 x 2 rows"));
}

TEST_F(Program, PlanSizesMemoryByTheOptimizerAndTheWorkspace) {
  const auto memory = [&](const std::string& flags) {
    return json_of("plan --no-predict --model mlp --workspace 4.5MiB " + flags).at("memory").at(0);
  };
  constexpr double kParameterBytes = 4 * (785 * 256 + 257 * 128 + 129 * 10);
  EXPECT_EQ(memory("").at("workspace"), 9 << 19);
  EXPECT_NEAR(memory("").at("optimizer"), 2 * kParameterBytes, 4096);
  EXPECT_NEAR(memory("--optimizer sgd --momentum 0.9").at("optimizer"), kParameterBytes, 4096);
  EXPECT_NEAR(memory("--replicas 2 --shard-optimizer").at("optimizer"), kParameterBytes, 4096);
  EXPECT_LT(memory("--optimizer sgd").at("optimizer"), 4096);
}

TEST_F(Program, DevicesThatTheCutLeavesBecomeReplicas) {
  const auto layout = [&](const std::string& flags) {
    const Json settings = json_of("plan --no-predict --model cnn " + flags).at("settings");
    return Json({settings.at("stages"), settings.at("replicas")});
  };
  const std::string four = "--devices cpu:0,cpu:1,cpu:2,cpu:3 ";
  EXPECT_EQ(layout(four), Json({1, 4}));
  EXPECT_EQ(layout(four + "--stages 2"), Json({2, 2}));
  EXPECT_EQ(layout(four + "--split-before conv2"), Json({2, 2}));
  EXPECT_EQ(layout(four + "--replicas 1"), Json({4, 1}));
  EXPECT_EQ(layout("--split-before conv2 --split-before fc1"), Json({3, 1}));
  EXPECT_EQ(json_of("train" + small_cnn + "--steps 1 --stages 2").at("settings").at("devices"),
            Json({"cpu:0", "cpu:1"}));
  expect_refusal("plan --model cnn " + four + "--stages 3", {"4 devices", "a multiple of 3"});
  expect_refusal("plan --model cnn " + four + "--replicas 3", {"4 devices", "3 replicas"});
  expect_refusal("plan --model cnn " + four + "--stages 2 --replicas 1", {"take 2 devices"});
}

TEST_F(Program, AResultThatCannotBeWrittenIsAFailure) {
  const Finished finished = run("devices --json >/dev/full");
  EXPECT_EQ(finished.status, 1);
  EXPECT_THAT(finished.err, HasSubstr("standard output"));
}

}  // namespace
}  // namespace millrace::test
