#include <filesystem>

#include "cli/fixture.hpp"

namespace millrace::test {
namespace {

TEST_F(Program, EachMemberIsSavedAsThatSeedWouldBeAlone) {
  // The order of the rows follows --seed too, and members share it.
  const std::string train = "train" + small_cnn + "--batch 8 --steps 5 --no-shuffle --threads 1 ";
  const Json all = json_of(train + "--seed 5 --ensemble 3 --devices cpu:0,cpu:1 --save all.st");
  const Json alone = json_of(train + "--seed 7 --save alone.st");
  const Json& last = all.at("members").at(2);
  EXPECT_EQ(last.at("seed"), 7);
  EXPECT_EQ(last.at("devices"), Json({"cpu:0"}));
  EXPECT_EQ(last.at("losses"), alone.at("losses"));
  EXPECT_NE(all.at("members").at(1).at("losses"), alone.at("losses"));
  const TensorMap saved = read_safetensors(folder / "all.2.st").tensors;
  for (const auto& [name, tensor] : read_safetensors(folder / "alone.st").tensors) {
    EXPECT_TRUE(std::equal(tensor.bytes().begin(), tensor.bytes().end(),
                           saved.at(name).bytes().begin(), saved.at(name).bytes().end()));
  }
  const std::int64_t bytes = alone.at("device_bytes").at(0);
  EXPECT_EQ(all.at("device_bytes"), Json({2 * bytes, bytes}));
  EXPECT_EQ(all.at("hardware").at("shared"), true);
}

TEST_F(Program, AnEnsembleScoresItsMembersAndTheirAverage) {
  write_idx("train", 32);
  write_idx("t10k", 11);
  const Json trained =
      json_of("train --model mlp --widths 8 --data . --batch 4 --ensemble 2 --save w");
  const Json& members = trained.at("members");
  EXPECT_EQ(trained.at("eval").at("total"), 11);
  // The logarithm is concave, so the average's loss lies below the members' mean.
  EXPECT_LT(2 * trained.at("eval").at("loss").get<double>(),
            members[0].at("eval").at("loss").get<double>() +
                members[1].at("eval").at("loss").get<double>());
  EXPECT_NEAR(json_of("eval --weights w.1 --data .").at("loss"), members[1].at("eval").at("loss"),
              1e-6);
  EXPECT_NEAR(json_of("eval --weights w --data . --ensemble 2").at("loss"),
              trained.at("eval").at("loss"), 1e-6);
  expect_refusal("eval --weights w --data . --ensemble 3", {"w.2"});
}

TEST_F(Program, AMemberThatDivergesIsNamedAndNothingIsSaved) {
  const Finished finished =
      run("train" + small_cnn + "--ensemble 2 --optimizer sgd --lr 1e30 --steps 9 --save w");
  EXPECT_EQ(finished.status, 1);
  EXPECT_THAT(finished.err, testing::ContainsRegex("member [01] .*not finite at step"));
  EXPECT_FALSE(std::filesystem::exists(folder / "w.0"));
}

TEST_F(Program, BenchTimesAnEnsemble) {
  const Json result =
      json_of("bench" + small_cnn + "--ensemble 2 --steps 4 --warmup 0 --trace t --report r");
  EXPECT_THAT(result.at("source").get<std::string>(), testing::ContainsRegex("member [01]$"));
  EXPECT_GT(result.at("breakdown").at(0).at("forward"), 0);
  EXPECT_THAT(read_file(folder / "t"), HasSubstr("traceEvents"));
  EXPECT_THAT(read_file(folder / "r"), HasSubstr("2 members"));
  EXPECT_EQ(result.at("step_times").size(), 4);
  EXPECT_EQ(result.at("settings").at("ensemble"), 2);
  EXPECT_EQ(result.at("settings").at("replicas"), 1);
}

TEST_F(Program, AnEnsembleThatCannotRunIsRefused) {
  const std::string train = "train" + small_cnn + "--ensemble ";
  expect_refusal(train + "0", {"--ensemble"});
  expect_refusal(train + "2000000000", {"members"});
  expect_refusal(train + "2 --stages 2 --devices cpu:0,cpu:1,cpu:2", {"multiple of 2"});
  std::filesystem::create_directory(folder / "w.1");
  expect_refusal(train + "2 --save w", {"w.1"});
}

}  // namespace
}  // namespace millrace::test
