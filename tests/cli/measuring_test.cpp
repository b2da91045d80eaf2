#include <algorithm>
#include <csignal>
#include <filesystem>

#include "cli/fixture.hpp"

namespace millrace::test {
namespace {

class Measuring : public Program {
 protected:
  [[nodiscard]] std::vector<std::string> traced_steps(const std::string& name) const {
    std::vector<std::string> steps;
    const Json trace = Json::parse(read_file(folder / name));
    for (const Json& event : trace.at("traceEvents")) {
      if (event.value("cat", "") == "step") {
        steps.push_back(event.at("name"));
      }
    }
    return steps;
  }

  const std::string sweep = "sweep" + small_cnn + "--batch 8 --steps 1 ";
};

using ::testing::ElementsAre;

TEST_F(Measuring, BenchDividesTheStepAmongItsParts) {
  const Json result = json_of("bench" + small_cnn + "--stages 2 --steps 3 --report r.html");
  const double step = result.at("step_seconds");
  EXPECT_GT(result.at("predicted_step_seconds"), 0);
  double busy = 0;
  for (const Json& device : result.at("breakdown")) {
    double sum = 0;
    for (const double part : device) {
      sum += part;
    }
    EXPECT_NEAR(sum, step, 1e-6 * step);
    for (const char* part : {"forward", "backward", "optimizer"}) {
      busy += device.at(part).get<double>();
    }
  }
  EXPECT_NEAR(result.at("bubble_fraction"), 1 - busy / (2 * step), 1e-6);
  const std::string html = read_file(folder / "r.html");
  EXPECT_THAT(html, HasSubstr("<h3>Measured"));
  EXPECT_THAT(html, HasSubstr("<h3>Predicted"));
}

TEST_F(Measuring, ATraceKeepsTheLastSteps) {
  const Json long_bench =
      json_of("bench" + small_cnn +
              "--batch 2 --no-predict --warmup 0 --steps 150 --trace b --trace-steps 2");
  EXPECT_EQ(long_bench.at("step_times").size(), 150);
  EXPECT_EQ(long_bench.at("predicted_step_seconds"), nullptr);
  EXPECT_EQ(traced_steps("b").size(), 2);

  const std::string train = "train" + small_cnn + "--stages 2 --trace t --report r ";
  EXPECT_EQ(run(train + "--steps 9 --trace-steps 3").status, 0);
  EXPECT_THAT(traced_steps("t"), ElementsAre("step 7", "step 8", "step 9"));
  EXPECT_EQ(run(train + "--steps 0").status, 0);
  EXPECT_THAT(traced_steps("t"), ElementsAre());
  EXPECT_EQ(run("plan --costs 1,1,1,0 --trace p").status, 0);
  EXPECT_THAT(traced_steps("p"), ElementsAre("predicted step"));
}

TEST_F(Measuring, APathStaysTextInTheReport) {
  write_rows("<img src=x>\xff", 40);
  EXPECT_EQ(run("train --model mlp --report r --data '<img src=x>\xff'").status, 0);
  EXPECT_THAT(read_file(folder / "r"), HasSubstr("&#60;img src=x&#62;\uFFFD"));
}

TEST_F(Measuring, UnwritableOutputsAreRefusedBeforeTheWork) {
  for (const std::string command : {"train --trace", "train --report", "bench --save-profile",
                                    "plan --save-schedule", "sweep --csv", "sweep --report"}) {
    const Finished finished = run(command + " no/file" + small_cnn);
    EXPECT_EQ(finished.status, 2);
    EXPECT_THAT(finished.err, ::testing::StartsWith("millrace: cannot write 'no/file'"));
  }
  expect_refusal("bench" + small_cnn + "--trace x --report ./x", {"the file of --trace"});
  expect_refusal("bench" + small_cnn + "--trace-steps 1001", {"at most 1000"});
}

TEST_F(Measuring, ASweepCrossesItsListsBesideTheBaselines) {
  const Finished finished = run(sweep +
                                "--micro-batch-sizes 2,4 --schedules 1f1b,zb-h1 "
                                "--stage-counts 2,3 --split-before conv2 --json --report r");
  EXPECT_EQ(finished.err.find("profiling"), finished.err.rfind("profiling"));
  const Json result = Json::parse(finished.out);
  const Json& runs = result.at("runs");
  ASSERT_EQ(runs.size(), 1 + 2 * (1 + 2 * 2));
  EXPECT_EQ(runs[0].at("kind"), "one_device");
  EXPECT_EQ(runs[1].at("kind"), "unpipelined");
  EXPECT_EQ(runs[1].at("micro_batches"), 1);
  EXPECT_EQ(runs[2].at("micro_batches"), 4);
  EXPECT_EQ(runs[2].at("split_before"), Json({"conv2"}));
  EXPECT_EQ(runs.back().at("split_before").size(), 2);
  EXPECT_EQ(runs.back().at("schedule"), "zb-h1");
  EXPECT_EQ(result.at("best").at("kind"), "pipelined");
  for (const Json& point : runs) {
    const double seconds = point.at("step_seconds");
    EXPECT_GT(point.at("predicted_step_seconds"), 0);
    EXPECT_DOUBLE_EQ(point.at("speedup"), runs[0].at("step_seconds").get<double>() / seconds);
    EXPECT_TRUE(point.at("kind") != "pipelined" || result.at("best").at("step_seconds") <= seconds);
  }
  EXPECT_THAT(read_file(folder / "r"), HasSubstr("<h2>Sweep"));
}

TEST_F(Measuring, ASweepRecordsPointsThatAreRefusedOrDoNotFit) {
  const Json refused = json_of(
      "sweep --model resnet18 --image-size 8 --classes 2 --batch 4 --steps 1 --warmup 0 "
      "--optimizer sgd --no-predict --micro-batch-sizes 1,2 --csv s.csv");
  EXPECT_THAT(refused.at("runs")[2].at("problem"), HasSubstr("batch norm"));
  EXPECT_EQ(refused.at("runs")[2].at("step_seconds"), nullptr);
  EXPECT_EQ(refused.at("best").at("micro_batch_size"), 2);
  EXPECT_THAT(read_file(folder / "s.csv"), HasSubstr("\npipelined,1f1b,2,1,,,,,,,,\"batch norm"));

  const std::string large = small_cnn + "--batch 256 --no-predict --stages 2 ";
  const std::vector<std::int64_t> bytes =
      json_of("plan" + large + "--micro-batch-size 8").at("device_bytes");
  const Json limited =
      json_of("sweep" + large + "--steps 1 --micro-batch-sizes 128,8 --memory-limit " +
              std::to_string(std::max(bytes[0], bytes[1])));
  EXPECT_THAT(limited.at("runs")[0].at("problem"), HasSubstr("--memory-limit"));
  EXPECT_EQ(limited.at("best").at("micro_batch_size"), 8);
  EXPECT_EQ(limited.at("best").at("speedup"), nullptr);
}

TEST_F(Measuring, ASweepThatIsKilledLeavesTheFinishedPoints) {
  Process process(launch_of(sweep + "--steps 200 --no-predict --csv s.csv"));
  ASSERT_TRUE(process.await("point 2/"));
  process.send(SIGKILL);
  process.finish();
  EXPECT_THAT(read_file(folder / "s.csv"), HasSubstr("predicted_high\none_device,1f1b,1,8,1,"));
}

TEST_F(Measuring, ASweepRefusesWhatNoPointCanDo) {
  expect_refusal(sweep + "--micro-batches 2", {"--micro-batch-sizes"});
  expect_refusal(sweep + "--micro-batch-sizes 9", {"only 8 rows"});
  expect_refusal(sweep + "--schedules 1f1b,best", {"'best' is unknown"});
  expect_refusal(sweep + "--split-before nowhere --csv s.csv", {"no point", "nowhere"});
  expect_refusal(sweep + "--split-before conv2 --stages 3", {"makes 2 stages"});
  EXPECT_FALSE(std::filesystem::exists(folder / "s.csv"));
}

}  // namespace
}  // namespace millrace::test
