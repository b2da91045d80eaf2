#include <cmath>
#include <csignal>
#include <filesystem>
#include <set>

#include "cli/fixture.hpp"

namespace millrace::test {
namespace {

using Train = Program;

TEST_F(Train, LearnsAndScoresEveryTestRow) {
  write_idx("idx/train", 40);
  write_idx("idx/t10k", 11);
  const Json result = json_of("train --model mlp --data idx --batch 8 --epochs 4 --lr 0.01");
  EXPECT_EQ(result.at("schema_version"), 1);
  ASSERT_EQ(result.at("losses").size(), 20);
  EXPECT_EQ(result.at("step_times").size(), 20);
  EXPECT_NEAR(result.at("losses").front(), std::log(4), 0.3);
  EXPECT_LT(result.at("losses").back(), 0.01);
  EXPECT_GT(result.at("samples_per_second"), 0);
  EXPECT_EQ(result.at("eval").at("correct"), 11);
  EXPECT_EQ(result.at("eval").at("total"), 11);
  EXPECT_EQ(result.at("eval").at("accuracy"), 1.0);
  EXPECT_LT(result.at("eval").at("loss"), 0.01);

  const Json& settings = result.at("settings");
  EXPECT_EQ(settings.at("classes"), 4);
  EXPECT_EQ(settings.at("image_size"), Json({4, 4}));
  EXPECT_EQ(settings.at("precision"), "fp32");
  EXPECT_EQ(settings.at("devices"), Json({"cpu:0"}));
  EXPECT_EQ(result.at("hardware").at("simulated"), false);
  EXPECT_EQ(result.at("hardware").at("shared"), false);
}

TEST_F(Train, StepsRunOnOverEpochsAndTheEarlierLimitWins) {
  write_rows("rows", 10);
  const std::string train = "train --model mlp --data rows --batch 4 --lr 0 --no-shuffle ";
  const Json losses = json_of(train + "--steps 5").at("losses");
  ASSERT_EQ(losses.size(), 5);
  EXPECT_NE(losses[0], losses[1]);
  EXPECT_EQ(losses[0], losses[2]);
  EXPECT_EQ(losses[1], losses[3]);
  EXPECT_EQ(json_of(train + "--steps 5 --epochs 2").at("losses").size(), 4);
}

TEST_F(Train, TwoReplicasTakeOneStepOnSixtyFiveRowsAndReportTheLeftover) {
  write_rows("rows", 65);
  const std::string train = "train --model mlp --data rows --batch 64 --epochs 2 --json";
  const Finished finished = run(train + " --replicas 2");
  ASSERT_EQ(finished.status, 0) << finished.err;
  EXPECT_THAT(finished.err, HasSubstr("drops 1 row of 65"));
  const Json two = Json::parse(finished.out);
  ASSERT_EQ(two.at("losses").size(), 2);
  EXPECT_EQ(two.at("dropped_rows"), 1);
  EXPECT_TRUE(two.at("eval").is_null());
  EXPECT_NEAR(two.at("losses")[1], json_of(train).at("losses")[1], 1e-5);

  write_rows("rows", 63);
  expect_refusal(train + " --replicas 2", {"63 rows, fewer than one batch of 64", "at most 63"});
}

TEST_F(Train, SavesTheSameFileWhateverTheCutScheduleAndWorkers) {
  const auto weights = [&](const std::string& flags) {
    const Finished finished =
        run("train" + small_cnn + "--steps 3 --micro-batches 3 --threads 1 --save w " + flags);
    EXPECT_EQ(finished.status, 0) << finished.err;
    return read_file(folder / "w");
  };
  const std::string plain = weights("");
  EXPECT_TRUE(weights("--stages 3 --workers 3 --pin-threads") == plain);
  EXPECT_TRUE(weights("--split-before conv2,fc2 --schedule gpipe") == plain);
  EXPECT_FALSE(weights("--seed 1") == plain);
}

// With a clipped gradient of norm c, an SGD step moves the weights by lr * c.
TEST_F(Train, TheRateAndTheClippingSetTheLengthOfAStep) {
  const std::string train = "train --model mlp --widths 5 --image-size 3 --data synthetic ";
  EXPECT_EQ(json_of(train + "--steps 0 --save before").at("losses").size(), 0);
  ASSERT_EQ(run("train --weights before --data synthetic --seed 9 --steps 1 --optimizer sgd "
                "--lr 0.5 --clip-grad-norm 0.01 --save after")
                .status,
            0);
  const TensorMap after = read_safetensors(folder / "after").tensors;
  double squares = 0;
  for (const auto& [name, before] : read_safetensors(folder / "before").tensors) {
    for (std::size_t i = 0; i < before.values<float>().size(); ++i) {
      squares += std::pow(after.at(name).values<float>()[i] - before.values<float>()[i], 2);
    }
  }
  EXPECT_NEAR(std::sqrt(squares), 0.005, 1e-6);
}

TEST_F(Train, EveryTrainingFlagChangesTheLosses) {
  std::set<Json> seen;
  for (const char* flags :
       {"", "--optimizer adamw --weight-decay 0.5", "--weight-decay 0.5", "--optimizer sgd",
        "--optimizer sgd --momentum 0.9", "--lr-schedule cosine", "--loss mse", "--no-shuffle",
        "--mean 0", "--deviation 1", "--micro-batch-size 5"}) {
    const Json losses = json_of("train" + small_cnn + "--steps 3 " + flags).at("losses");
    EXPECT_TRUE(seen.insert(losses).second) << flags;
  }
}

TEST_F(Train, ALossThatIsNotFiniteNamesItsStepAndSavesNothing) {
  Safetensors rows = write_rows("rows", 16);
  rows.tensors.at("images").values<float>()[9 * 48] = NAN;
  write_safetensors(folder / "rows", rows);
  (void)json_of("train --model mlp --data rows --batch 4 --steps 0 --save w");
  const std::string earlier = read_file(folder / "w");
  const Finished finished = run("train --model mlp --data rows --batch 4 --no-shuffle --save w");
  EXPECT_EQ(finished.status, 1);
  EXPECT_THAT(finished.err, ::testing::ContainsRegex("millrace: .*step 3"));
  EXPECT_TRUE(read_file(folder / "w") == earlier);
}

TEST_F(Train, ALastUpdateThatOverflowsSavesNothing) {
  const Finished finished =
      run("train" + small_cnn + "--steps 1 --optimizer sgd --lr 1e38 --weight-decay 1e9 --save w");
  EXPECT_EQ(finished.status, 1);
  EXPECT_THAT(finished.err, HasSubstr("not finite after step 1"));
  EXPECT_FALSE(std::filesystem::exists(folder / "w"));
}

TEST_F(Train, AFailedSaveIsAFailureAndKeepsTheOldFile) {
  (void)json_of("train" + small_cnn + "--steps 0 --save w");
  const std::string earlier = read_file(folder / "w");
  setup = "ulimit -f " + std::to_string(earlier.size() / 512 - 1);  // Too little for the header.
  const Finished finished = run("train" + small_cnn + "--steps 1 --save w");
  EXPECT_EQ(finished.status, 1);
  EXPECT_THAT(finished.err, HasSubstr("cannot write 'w'"));
  EXPECT_TRUE(read_file(folder / "w") == earlier);
}

TEST_F(Train, ASignalEndsItWithThatSignalsStatus) {
  for (const int signal : {SIGINT, SIGTERM}) {
    Process process(launch_of("train" + small_cnn + "--stages 2 --epochs 1000000 --json"));
    ASSERT_TRUE(process.await("step 1/"));
    process.send(signal);
    const Finished finished = process.finish();
    EXPECT_EQ(finished.status, 128 + signal);
    EXPECT_EQ(finished.out, "");
    EXPECT_THAT(finished.err, HasSubstr("interrupted"));
    EXPECT_EQ(folder.entries(), 0);
  }
}

TEST_F(Train, ProgressIsPlainLinesInAPipe) {
  const Finished finished = run("train" + small_cnn + "--steps 4");
  EXPECT_THAT(finished.err, ::testing::ContainsRegex("step 4/4  loss [0-9.]+  [0-9.]+ samples/s"));
  EXPECT_EQ(finished.err.find_first_of("\r\033"), std::string::npos);
  EXPECT_THAT(finished.out, ::testing::StartsWith("trained 4 steps"));
}

TEST_F(Train, ProgressIsABarThatFitsATerminal) {
  for (const int columns : {100, 30}) {
    Launch launch = launch_of("train" + small_cnn + "--steps 4 --json");
    launch.terminal_columns = columns;
    const Finished finished = Process(launch).finish();
    EXPECT_EQ(Json::parse(finished.out).at("losses").size(), 4);
    const std::size_t erase = finished.err.find("\r\033[K");
    ASSERT_NE(erase, std::string::npos);
    const std::size_t start = erase + 4;
    const std::string bar = finished.err.substr(start, finished.err.find('\r', start) - start);
    EXPECT_LT(bar.size(), columns);
    EXPECT_THAT(bar, ::testing::MatchesRegex(
                         columns == 100 ? R"(\[#+\.+\] epoch 1/1  step 1/4  loss .*/s .*:.. left)"
                                        : "epoch 1/1  step 1/4.*"));
    EXPECT_EQ(finished.err.back(), '\n');
  }
}

}  // namespace
}  // namespace millrace::test
