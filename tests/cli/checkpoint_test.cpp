#include <csignal>
#include <filesystem>
#include <sstream>
#include <thread>

#include <millrace/millrace.hpp>

#include "cli/fixture.hpp"
#include "support/support.hpp"

namespace millrace::test {
namespace {

class Resume : public Program {
 protected:
  /// Standard error of a run that must succeed.
  std::string notes_of(const std::string& arguments) const {
    const Finished finished = run(arguments);
    EXPECT_EQ(finished.status, 0) << arguments << "\n" << finished.err;
    return finished.err;
  }

  [[nodiscard]] TensorMap tensors_of(const std::string& name) const {
    return read_safetensors(folder / name).tensors;
  }

  [[nodiscard]] int step_of(const std::string& name) const {
    const std::string state =
        read_safetensors(folder / name).metadata.at("millrace.checkpoint.state");
    return Json::parse(state).at("models").at(0).at("steps");
  }

  [[nodiscard]] std::vector<Json> lines_of(const std::string& name) const {
    std::vector<Json> lines;
    std::istringstream text(read_file(folder / name));
    for (std::string line; std::getline(text, line);) {
      lines.push_back(Json::parse(line, nullptr, /*allow_exceptions=*/false));
    }
    return lines;
  }

  /// Three steps make an epoch.
  const std::string job = [this] {
    write_idx("idx/train", 28);
    write_idx("idx/t10k", 8);
    return "train --model cnn --widths 4,4,8 --data idx --batch 8 --threads 1 --lr 0.01 --seed 3 ";
  }();
};

TEST_F(Resume, TenStepsEqualFourAndSixMoreOnAnyCutWithTheStoredSettings) {
  const std::string first = job + "--stages 2 --optimizer adamw --clip-grad-norm 0.5 ";
  const Json whole = json_of(first + "--steps 10 --checkpoint whole");
  notes_of(first + "--steps 4 --checkpoint four");
  setup = "mkdir -p elsewhere && cd elsewhere";
  for (const char* cut : {"", "--stages 1", "--split-before conv2,fc2 --schedule zb-h1",
                          "--devices cpu:0 --recompute"}) {
    const Json rest =
        json_of("train --resume ../four --steps 10 --checkpoint ../ten " + std::string(cut));
    EXPECT_EQ(rest.at("resumed_steps"), 4);
    EXPECT_EQ(rest.at("settings").at("steps"), 10);
    EXPECT_EQ(rest.at("losses"), Json(whole.at("losses").begin() + 4, whole.at("losses").end()));
    EXPECT_EQ(rest.at("eval"), whole.at("eval"));
    EXPECT_TRUE(same_bits(tensors_of("ten"), tensors_of("whole"))) << cut;
  }
  EXPECT_EQ(step_of("four"), 4);
}

TEST_F(Resume, NamesEachSettingThatIsOverridden) {
  notes_of(job +
           "--epochs 1 --no-shuffle --stages 4 --replicas 2 --micro-batches 2 --checkpoint a");
  const Finished finished =
      run("train --resume a --lr 0.5 --seed 3 --batch 4 --epochs 2 --no-shuffle=false --stages 2 "
          "--replicas 1 --json");
  EXPECT_THAT(finished.err, HasSubstr("--lr 0.5 overrides the checkpoint's 0.01"));
  EXPECT_THAT(finished.err, HasSubstr("--batch 4 overrides the checkpoint's 8"));
  EXPECT_THAT(finished.err, HasSubstr("--no-shuffle false overrides the checkpoint's true"));
  EXPECT_THAT(finished.err, Not(HasSubstr("--seed")));
  EXPECT_THAT(finished.err, HasSubstr("epoch 2/2  step 4/10"));
  const Json settings = Json::parse(finished.out).at("settings");
  EXPECT_EQ(settings.at("shuffle"), true);
  EXPECT_EQ(settings.at("micro_batch_size"), 2);
  EXPECT_EQ(settings.at("steps"), 3 + 7);
}

TEST_F(Resume, RefusesWhatCannotContinue) {
  notes_of(job + "--steps 2 --checkpoint a --save w");
  const std::string before = read_file(folder / "a");
  expect_refusal("train --resume w", {"not a checkpoint", "--weights"});
  expect_refusal("train --resume nowhere --checkpoint b", {"nowhere"});
  expect_refusal("train --resume a --optimizer sgd", {"--optimizer adam", "cannot change to sgd"});
  expect_refusal("train --resume a --model mlp", {"--model cnn"});
  expect_refusal("train --resume a --ensemble 2", {"a single model, not an ensemble of 2"});
  expect_refusal("train --resume a --steps 1", {"at step 2", "give more"});
  expect_refusal("train --resume a --save a", {"the file of --resume"});
  expect_refusal(job + "--checkpoint no/a", {"cannot write 'no/a'"});
  expect_refusal(job + "--log no/log", {"cannot write 'no/log'"});
  expect_refusal(job + "--log a", {"another kind of file"});
  expect_refusal(job + "--checkpoint b --save b", {"the file of --save"});
  expect_refusal(job + "--checkpoint-every 5", {"add --checkpoint"});
  expect_refusal("train" + small_cnn + "--eval-every 5", {"test split"});
  EXPECT_TRUE(read_file(folder / "a") == before);
}

TEST_F(Resume, OneCommandSurvivesSignalsAndKillsAndEndsAsIfUndisturbed) {
  const std::string whole = job + "--steps 150 --lr-schedule cosine ";
  const std::string again = whole + "--checkpoint a --resume a --checkpoint-every 1 --log log";
  for (const int signal : {SIGINT, SIGKILL, SIGTERM, SIGKILL, SIGUSR1, SIGHUP}) {
    Process process(launch_of(again));
    ASSERT_TRUE(process.await("saved step"));
    process.send(signal);
    const Finished finished = process.finish();
    if (finished.status != 0) {  // Unless it outran a test that was held up.
      EXPECT_EQ(finished.status, signal == SIGKILL ? -SIGKILL : 128 + signal) << finished.err;
    }
    if (finished.status > 0) {
      EXPECT_THAT(finished.err, HasSubstr("after step " + std::to_string(step_of("a"))));
    }
  }
  notes_of(again + " --checkpoint-every 0");
  const Json losses = json_of(whole + "--checkpoint whole").at("losses");
  EXPECT_TRUE(same_bits(tensors_of("a"), tensors_of("whole")));
  Json logged;
  for (const Json& line : lines_of("log")) {
    if (line.contains("loss")) {
      logged[line.at("step").get<int>() - 1] = line.at("loss");
    }
  }
  EXPECT_EQ(logged, losses);
  EXPECT_EQ(json_of(again).at("losses").size(), 0);
}

TEST_F(Resume, ASignalSavesAndASecondOneEndsItAtOnce) {
  Process patient(launch_of(job + "--epochs 10000000 --checkpoint a"));
  ASSERT_TRUE(patient.await("step 1/"));
  patient.send(SIGTERM);
  EXPECT_EQ(patient.finish().status, 128 + SIGTERM);
  EXPECT_GE(step_of("a"), 1);

  Process hasty(launch_of(job + "--epochs 10000000 --checkpoint b"));
  ASSERT_TRUE(hasty.await("step 1/"));
  for (const int signal : {SIGSTOP, SIGINT, SIGTERM, SIGCONT}) {  // Both arrive at the last.
    hasty.send(signal);
  }
  EXPECT_GT(hasty.finish().status, 128);
  EXPECT_FALSE(std::filesystem::exists(folder / "b"));
}

TEST_F(Resume, AFullDiskLosesNeitherTheRunNorTheEarlierCheckpoint) {
  notes_of(job + "--steps 2 --checkpoint a --save w");
  const std::string before = read_file(folder / "a");
  // The limit leaves room for the checkpoint's tensors, which is all that is tried beforehand.
  setup = "ulimit -f " + std::to_string(before.size() / 512 - 1);
  const Finished finished = run(
      "train --resume a --checkpoint a --checkpoint-every 1 --steps 5 --save w --log /dev/full");
  EXPECT_EQ(finished.status, 1);
  EXPECT_THAT(finished.err, HasSubstr("step 4 was not saved"));
  EXPECT_THAT(finished.err, HasSubstr("the log has gaps"));
  EXPECT_THAT(finished.err, testing::EndsWith("the weights are in 'w'\n"));
  EXPECT_EQ(tensors_of("w").at("bn1.num_batches_tracked").values<std::int64_t>()[0], 5);
  EXPECT_TRUE(read_file(folder / "a") == before);
}

TEST_F(Resume, ADivergingRunKeepsItsLastGoodCheckpoint) {
  Safetensors rows = write_rows("rows", 16);
  rows.tensors.at("images").values<float>()[9 * 48] = NAN;
  write_safetensors(folder / "rows", rows);
  EXPECT_EQ(run("train --model mlp --data rows --batch 4 --no-shuffle --checkpoint a "
                "--checkpoint-every 1")
                .status,
            1);
  EXPECT_EQ(step_of("a"), 2);
}

TEST_F(Resume, ARunThatDivergesAndStaysFiniteCanGoBack) {
  notes_of(job + "--steps 30 --optimizer sgd --momentum 0.9 --checkpoint a");
  const std::string notes =
      run("train --resume a --checkpoint a --checkpoint-every 1 --steps 33 --lr 300").err;
  EXPECT_THAT(notes, HasSubstr("'a.good' is from before that"));
  EXPECT_EQ(step_of("a"), 33);
  EXPECT_EQ(step_of("a.good"), 30);
  EXPECT_THAT(run("train --resume a --checkpoint a --steps 40").err,
              testing::EndsWith("--resume a.good\n"));
  const Json back = json_of("train --resume a.good --checkpoint a --steps 33");
  EXPECT_EQ(back.at("losses")[2],
            json_of(job + "--steps 33 --optimizer sgd --momentum 0.9").at("losses")[32]);
}

TEST_F(Resume, AnEarlyEndWithOnlySaveKeepsACheckpointAndSaysWhereLast) {
  notes_of(job + "--save w");
  const std::string before = read_file(folder / "w");
  Process process(launch_of(job + "--epochs 10000000 --save w"));
  ASSERT_TRUE(process.await("step 1/"));
  process.send(SIGINT);
  const std::string said = process.finish().err;
  const std::string last = said.substr(said.rfind('\n', said.size() - 2) + 1);
  const std::string step = std::to_string(std::stoi(last.substr(5)));
  EXPECT_EQ(last, "step " + step + " is kept; continue with --resume w.step-" + step +
                      ".ckpt --save w\n");
  EXPECT_EQ(std::to_string(step_of("w.step-" + step + ".ckpt")), step);
  EXPECT_TRUE(read_file(folder / "w") == before);
}

TEST_F(Resume, OtherDataWithAsManyRowsStartsTheEpochAgain) {
  notes_of(job + "--steps 2 --checkpoint a");
  std::filesystem::copy(folder / "idx", folder / "moved");
  EXPECT_EQ(json_of("train --resume a --epochs 1 --data moved").at("losses").size(), 1);
  write_idx("moved/train", 28, 90);
  const Finished other = run("train --resume a --epochs 1 --data moved --json");
  EXPECT_THAT(other.err, HasSubstr("as many rows as before, but other ones"));
  EXPECT_EQ(Json::parse(other.out).at("losses").size(), 3);
}

TEST_F(Resume, HostileSettingsAreRefusedInPlainWords) {
  const Model model = models::by_name("mlp", {.image_size = 2, .widths = {2}});
  Trainer trainer(plan(model), open_devices("cpu:0"), Adam{});
  std::string keys = R"({"version":1)";
  for (int key = 0; key < 40000; ++key) {
    keys += ",\"" + std::to_string(key) + "\":0";
  }
  for (const auto& [settings, cause] :
       {std::pair{R"({"version":)" + std::string(100000, '[') + std::string(100000, ']') + "}",
                  "damaged: its JSON nests"},
        {keys + "}", "damaged: key 'flags' not found"}}) {
    save_checkpoint(trainer, folder / "a", {.metadata = {{"millrace.settings", settings}}});
    expect_refusal("train --resume a", {cause});
  }
}

TEST_F(Resume, TorchrunIsRefusedWithTheLineToUse) {
  setup = "export WORLD_SIZE=4 LOCAL_RANK=0 RANK=0";
  expect_refusal(job + "--save 'my weights'",
                 {"mpirun -n 4 --bind-to none", "--seed 3 --save 'my weights'\n"});
}

TEST_F(Resume, AnotherRunsCheckpointIsKept) {
  notes_of(job + "--steps 3 --checkpoint a");
  EXPECT_THAT(notes_of(job + "--steps 1 --checkpoint a"), HasSubstr("add --resume a"));
  notes_of(job + "--steps 2 --checkpoint a");
  EXPECT_EQ(step_of("a.old-1"), 3);
  EXPECT_EQ(step_of("a.old-2"), 1);
  EXPECT_EQ(step_of("a"), 2);
}

TEST_F(Resume, TheLogAndTheScoresFollowTrainingWithoutChangingIt) {
  write_file(folder / "log", "{\"cut sho");
  const Json result = json_of(job + "--steps 4 --eval-every 2 --log log");
  EXPECT_EQ(result.at("losses"), json_of(job + "--steps 4").at("losses"));
  const Json two = json_of(job + "--steps 2").at("eval");
  ASSERT_EQ(result.at("evals").size(), 2);
  EXPECT_EQ(result.at("evals")[0].at("loss"), two.at("loss"));

  const std::vector<Json> lines = lines_of("log");
  ASSERT_EQ(lines.size(), 7);
  EXPECT_EQ(lines[3].at("step"), 2);
  EXPECT_EQ(lines[3].at("eval"), two);
  EXPECT_EQ(lines[4].at("epoch"), 1);
  EXPECT_EQ(lines[5].at("epoch"), 2);
  EXPECT_EQ(lines[5].at("lr"), 0.01);
  EXPECT_EQ(lines[5].at("loss"), result.at("losses")[3]);
  EXPECT_EQ(lines[6].at("eval"), result.at("eval"));
}

TEST_F(Resume, AnEnsembleContinuesAndItsCheckpointServesAsWeights) {
  const Json whole = json_of(job + "--ensemble 2 --steps 5 --checkpoint whole");
  notes_of(job + "--ensemble 2 --steps 2 --checkpoint a");
  notes_of("train --resume a --checkpoint a --steps 5 --eval-every 2 --log log");
  EXPECT_TRUE(same_bits(tensors_of("a"), tensors_of("whole")));
  EXPECT_EQ(lines_of("log").at(0).at("members").at(1).at("loss"),
            whole.at("members").at(1).at("losses").at(2));
  EXPECT_EQ(lines_of("log").at(2).at("eval").at("members").size(), 2);
  EXPECT_EQ(json_of("eval --weights a --data idx --batch 8 --threads 1 --ensemble 2").at("loss"),
            whole.at("eval").at("loss"));
  expect_refusal("eval --weights a --data idx", {"add --ensemble 2"});
}

TEST_F(Resume, FineTuningReplacesTheClassifierAndFreezesTheRest) {
  notes_of(
      "train --model cnn --widths 4,4,8 --image-size 4 --classes 2 --data synthetic --steps 1 "
      "--checkpoint old");
  const std::string tune = "train --weights old --data idx --batch 8 --steps 2 ";
  expect_refusal(tune, {"--replace-classifier"});
  expect_refusal(tune + "--classes 4", {"has 2 classes in its fc2, not 4", "--replace-class"});
  expect_refusal(tune + "--replace-classifier --freeze conv9", {"conv9"});
  notes_of(tune + "--replace-classifier --freeze conv1,conv2 --checkpoint a");
  notes_of("train --resume a --checkpoint a --steps 3");
  const auto kept = [&](const char* name) {
    return same_bits({{name, tensors_of("a").at(name)}}, {{name, tensors_of("old").at(name)}});
  };
  EXPECT_EQ(tensors_of("a").at("fc2.weight").shape(), (Shape{4, 8}));
  EXPECT_TRUE(kept("conv2.weight"));
  EXPECT_FALSE(kept("fc1.weight"));
  notes_of("train --resume a --checkpoint a --steps 4 --freeze none");
  EXPECT_FALSE(kept("conv2.weight"));
}

TEST_F(Resume, ABadTestRowDoesNotEndTrainingAndABadTrainingRowLosesNoStep) {
  const std::string png = read_file(MILLRACE_TESTS_DIR "/cli/version1/photos/cat/0.png");
  for (const std::string row : {"train/a/0", "train/a/1", "train/b/0", "train/b/1", "val/a/0"}) {
    write_file(folder / "photos/" + row + ".png", png);
  }
  write_file(folder / "photos/val/b/0.png", png.substr(0, 44));
  const Finished scored =
      run("train --model mlp --data photos --batch 1 --no-shuffle --epochs 1 --eval-every 2 "
          "--checkpoint a");
  EXPECT_EQ(scored.status, 2);
  EXPECT_THAT(scored.err, testing::ContainsRegex("step 2 was not scored.*val/b/0.png"));
  EXPECT_EQ(step_of("a"), 4);

  write_file(folder / "photos/train/b/1.png", png.substr(0, 44));
  const Finished trained = run("train --resume a --checkpoint a --epochs 2 --eval-every 0");
  EXPECT_EQ(trained.status, 2);
  EXPECT_THAT(trained.err, HasSubstr("train/b/1.png"));
  EXPECT_EQ(step_of("a"), 7);
}

#ifdef MILLRACE_SIMGPU_PROGRAM

TEST_F(Resume, OnSimulatedGpusAndFromThereOnTheCpu) {
  program = MILLRACE_SIMGPU_PROGRAM;
  setup = "unset SIMGPU_DEVICES SIMGPU_PROFILE";
  const std::string first = job + "--stages 2 --replicas 2 --micro-batches 2 --shard-optimizer ";
  const Json losses = json_of(first + "--steps 3 --checkpoint whole").at("losses");
  notes_of(first + "--steps 1 --checkpoint a");
  notes_of("train --resume a --steps 3 --checkpoint b --devices cuda:2,cuda:3 --stages 1");
  EXPECT_TRUE(same_bits(tensors_of("b"), tensors_of("whole")));

  program = MILLRACE_PROGRAM;
  const Finished cpu = run("train --resume a --steps 2 --json");
  EXPECT_THAT(cpu.err, HasSubstr("the precision is fp32 on these devices, and was bf16"));
  EXPECT_NEAR(Json::parse(cpu.out).at("losses").at(0), losses.at(1), 0.05);
}

#endif

TEST_F(Resume, TheWholeRecipeGoesOnToTheSameBits) {
  const std::string first =
      job +
      "--optimizer adamw --lr-schedule cosine --lr-warmup 5 --label-smoothing 0.1 --no-decay "
      "'*.bias' --lr-scale fc2=10 --freeze conv1 --freeze-statistics bn1 --norm-rows 4 ";
  notes_of(first + "--steps 9 --checkpoint whole");
  notes_of(first + "--steps 3 --checkpoint three");  // Within the warm-up, so the cosine is unused.
  notes_of("train --resume three --steps 9 --checkpoint nine");
  EXPECT_TRUE(same_bits(tensors_of("nine"), tensors_of("whole")));
}

TEST_F(Resume, AnotherWarmUpStartsANewSchedule) {
  notes_of(job + "--steps 2 --lr-schedule cosine --log log --checkpoint a");
  EXPECT_THAT(notes_of("train --resume a --steps 6 --lr-warmup 2 --log log"),
              HasSubstr("a new schedule starts after step 2"));
  std::vector<double> rates;
  for (const Json& line : lines_of("log")) {
    if (line.contains("lr")) {
      rates.push_back(line.at("lr").get<double>() / 0.01);
    }
  }
  EXPECT_THAT(rates, testing::Pointwise(testing::DoubleNear(1e-9), {1.0, 0.5, 0.5, 1.0, 1.0, 0.5}));
}

TEST_F(Resume, RunsOfBatchNormStayOnOtherHardware) {
  for (const std::string runs : {"--norm-rows 4 ", "--replicas 2 "}) {
    const std::string first = job + "--optimizer sgd " + runs;
    const Json whole = json_of(first + "--steps 4");
    notes_of(first + "--steps 2 --checkpoint two");
    for (const std::string layout : {"--replicas 1", "--replicas 4", "--stages 2 --replicas 1"}) {
      EXPECT_NEAR(json_of("train --resume two --steps 4 " + layout).at("eval").at("loss"),
                  whole.at("eval").at("loss"), 1e-5)
          << runs << layout;
    }
    std::filesystem::remove(folder / "two");
  }
}

TEST_F(Resume, TheBestWeightsAreThoseOfTheBestScoreAlsoAcrossRuns) {
  const Json first = json_of(job + "--epochs 4 --save-best best --checkpoint a");
  ASSERT_EQ(first.at("evals").size(), 4);
  const Json best = *std::ranges::max_element(first.at("evals"), {}, [](const Json& scores) {
    return std::pair(scores.at("accuracy").get<double>(), -scores.at("loss").get<double>());
  });
  EXPECT_EQ(first.at("best").at("step"), best.at("step"));
  const std::string kept = read_file(folder / "best");
  EXPECT_EQ(json_of("eval --weights best --data idx --batch 8 --threads 1").at("loss"),
            best.at("loss"));
  const Json ruined = json_of("train --resume a --epochs 5 --lr 100 --save-best best");
  EXPECT_EQ(ruined.at("best"), first.at("best"));
  EXPECT_TRUE(read_file(folder / "best") == kept);
  expect_refusal("train --save-best other" + small_cnn, {"--save-best", "test split"});
}

}  // namespace
}  // namespace millrace::test
