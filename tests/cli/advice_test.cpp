// The planner's answers, as a user gets them.

#include <csignal>
#include <regex>
#include <set>

#include "cli/fixture.hpp"

namespace millrace::test {
namespace {

class Advice : public Program {
 protected:
  const std::string resnet50 = "plan --model resnet50 --gpu h100 --stages 4 ";
  const std::string far_sweep = "sweep --model resnet18 --gpu h100 --stages 2 --batch 256 ";
};

TEST_F(Advice, ASlowLinkMovesTheCutAndItsWaitIsExplained) {
  const std::string slow = resnet50 + "--batch 256 --micro-batches 8 --link 25GB/s ";
  const Json chosen = json_of(slow);
  EXPECT_LE(chosen["step_seconds"],
            json_of(slow + "--split-before layer2.1,layer3.1,layer4.1")["step_seconds"]);
  EXPECT_THAT(chosen["findings"][0],
              HasSubstr("which delays device 1, whose results device 3 needs"));
}

TEST_F(Advice, EachRemedyGainsWhatItSays) {
  const Json now = json_of(resnet50 + "--micro-batches 16");
  const std::string findings = now["findings"].dump();
  const std::regex remedy("(--[-a-z0-9 ]+) is predicted to save ([0-9]+)%");
  int tried = 0;
  for (std::sregex_iterator match(findings.begin(), findings.end(), remedy);
       match != std::sregex_iterator(); ++match, ++tried) {
    const std::string change = match->str(1);
    const Json then = json_of(resnet50 + change +
                              (change.starts_with("--schedule") ? " --micro-batches 16" : ""));
    EXPECT_GE(100 * (1 - then["step_seconds"].get<double>() / now["step_seconds"].get<double>()),
              std::stod(match->str(2)) - 0.5)
        << change;
  }
  EXPECT_EQ(tried, 2);
  EXPECT_THAT(findings, HasSubstr("--micro-batches 4 "));
}

TEST_F(Advice, ASearchedScheduleIsSavedAndTrainsToTheBitsOf1f1b) {
  const Json found = json_of(
      "plan --costs '1,1,1,.5;2,1,1,.5' --micro-batches 8 --schedule search --in-flight 4 "
      "--save-schedule s.csv");
  EXPECT_LE(found["lower_bound_seconds"], found["step_seconds"]);
  const std::string train = "train" + small_cnn + "--stages 2 --micro-batches 8 --steps 3 --save ";
  ASSERT_EQ(run(train + "usual").status, 0);
  for (const char* schedule : {"s.csv", "search", "search --chunks 2 --in-flight 1"}) {
    ASSERT_EQ(run(train + "other --schedule " + schedule).status, 0) << schedule;
    EXPECT_TRUE(read_file(folder / "other") == read_file(folder / "usual")) << schedule;
  }
  const std::string uneven =
      "plan --costs 1,1,1,.5 --stages 4 --micro-batches 16 --chunks 1 --schedule auto --in-flight "
      "8";
  EXPECT_EQ(json_of(uneven)["settings"]["schedule"], "search");
}

TEST_F(Advice, ASignalEndsTheSearch) {
  Process process(
      launch_of("plan --model mlp --widths 8,8,8,8,8,8,8,8 --image-size 4 --stages 8 --batch 2048 "
                "--schedule auto --micro-batches auto --threads 1 --save-profile p.json"));
  ASSERT_TRUE(process.await("saved the profile"));
  process.send(SIGINT);
  const Finished finished = process.finish();
  EXPECT_EQ(finished.status, 128 + SIGINT);
  EXPECT_EQ(finished.out, "");
}

TEST_F(Advice, LinksScaleAndCardsTakeFigures) {
  const Json quarter = json_of(resnet50 + "--link 0.25x");
  EXPECT_THAT(quarter["assumed_speeds"], HasSubstr("90 GB/s after 8 us"));  // 80% of 450 / 4.
  const Json own =
      json_of("plan --model resnet50 --stages 4 --gpu bf16=989,memory=3350,link=112.5,host=64");
  EXPECT_NEAR(own["step_seconds"], quarter["step_seconds"], 1e-12);
  EXPECT_LT(own["predicted_interval"][0], own["step_seconds"]);
  EXPECT_GT(own["predicted_interval"][1], own["step_seconds"]);
  expect_refusal("plan --model cnn --gpu bf16=800", {"`memory`"});
  expect_refusal("plan --model cnn --gpu h100,speed=3", {"speed=3", "TFLOP/s"});
  expect_refusal("plan --model cnn --gpu h100 --link 0x", {"scaled by 0"});
}

TEST_F(Advice, ASweepPredictsFilesAndHoldsItsCutWithoutADevice) {
  ASSERT_EQ(run("plan --costs 1,1,1,0 --stages 2 --micro-batches 8 --save-schedule s.csv").status,
            0);
  const std::string points =
      far_sweep + "--link 0.1x --schedules 1f1b,s.csv --micro-batch-sizes 16,32,128 ";
  const Json runs = json_of(points + "--hold-cut")["runs"];
  ASSERT_EQ(runs.size(), 6);
  for (std::size_t i = 1; i < runs.size(); ++i) {
    EXPECT_TRUE(runs[i]["step_seconds"].is_null());
    EXPECT_EQ(runs[i]["split_before"], runs[1]["split_before"]);
  }
  EXPECT_EQ(runs[5]["predicted_step_seconds"], runs[3]["predicted_step_seconds"]);  // It is 1f1b.
  const std::string equals = run(far_sweep + "--schedules 1f1b,s.csv --micro-batch-sizes 32").out;
  EXPECT_THAT(equals, testing::AllOf(HasSubstr("s.csv, 2 stages (tied)"),
                                     HasSubstr("Cut A is before"), Not(HasSubstr("(best)"))));
}

TEST_F(Advice, ASweepsPointsTakeTurns) {
  const Finished finished =
      run("sweep" + small_cnn + "--micro-batch-sizes 8,16 --steps 4 --check-prediction --json");
  EXPECT_GT(finished.err.rfind("point 1/4"), finished.err.find("point 4/4"));
  const Json best = Json::parse(finished.out)["best"];
  EXPECT_EQ(best["step_times"].size(), 4);
  EXPECT_GT(best["spread"], 0);
  EXPECT_LT(best["predicted_low"], best["predicted_high"]);
}

TEST_F(Advice, LayersAreListedAndTracedWithTheMemory) {
  const Json result =
      json_of("bench" + small_cnn + "--stages 2 --micro-batches 4 --layers --trace t.json");
  std::set<std::string> passes;
  for (const Json& layer : result["layers"]) {
    passes.insert(layer["layer"].get<std::string>() + " " + layer["pass"].get<std::string>());
    EXPECT_GT(layer["bandwidth_share"], 0);
  }
  EXPECT_THAT(passes, testing::IsSupersetOf(
                          {"conv2 forward", "conv2 input gradient", "conv2 weight gradient"}));
  const Json trace = Json::parse(read_file(folder / "t.json"));
  std::set<std::int64_t> levels;
  int slices = 0;
  for (const Json& event : trace["traceEvents"]) {
    slices += event["name"] == "conv2" ? 1 : 0;
    if (event["ph"] == "C" && event["pid"] == 2) {
      levels.insert(event["args"]["bytes"].get<std::int64_t>());
    }
  }
  EXPECT_EQ(slices, 5 * 4 * 3);  // Steps, micro-batches and passes.
  ASSERT_EQ(levels.size(), 3);   // Under 1f1b the first of two stages holds up to two.
  EXPECT_THAT(levels, testing::ElementsAre(0, *levels.rbegin() / 2, *levels.rbegin()));
}

}  // namespace
}  // namespace millrace::test
