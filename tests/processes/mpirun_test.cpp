// The command line under mpirun.

#include <csignal>
#include <thread>

#include "cli/fixture.hpp"
#include "data/image_files.hpp"

namespace millrace::test {
namespace {

std::int64_t occurrences(const std::string& text, const std::string& word) {
  std::int64_t count = 0;
  for (auto at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) {
    ++count;
  }
  return count;
}

class Mpirun : public Program {
 protected:
  [[nodiscard]] Launch mpirun(const std::string& arguments) const {
    Launch launch = launch_of(MILLRACE_MPIRUN " --mca odls_base_sigkill_timeout 0 " + arguments);
    launch.program = "/usr/bin/env";
    launch.setup += " && export TMPDIR=\"$PWD\"";
    return launch;
  }

  /// Rank 1 gets `second` after the common arguments.
  [[nodiscard]] Finished run_two(const std::string& arguments,
                                 const std::string& second = "") const {
    const std::string one = "-n 1 '" + program + "' " + arguments;
    return Process(mpirun(one + " : " + one + " " + second)).finish();
  }

  void expect_the_weights_of_one_process(const std::string& extra) const {
    const std::string job = "train" + small_cnn + "--batch 10 --steps 4 --stages 2 --threads 1 " +
                            "--clip-grad-norm 0.5 " + extra;
    const Json one = json_of(job + " --replicas 2 --save one");
    const Finished two = run_two(job + " --save two --json");
    ASSERT_EQ(two.status, 0) << two.err;
    const Json result = Json::parse(two.out);
    EXPECT_EQ(result["losses"], one["losses"]);
    EXPECT_EQ(result["settings"]["replicas"], 2);
    EXPECT_EQ(result["settings"]["processes"], 2);
    EXPECT_TRUE(read_file(folder / "one") == read_file(folder / "two"));
    EXPECT_EQ(occurrences(two.err, "saved the weights"), 1) << two.err;
  }

  /// Sends the signal to rank 1 in mid-training; with 0, never starts it. Shells stand between
  /// mpirun and the ranks, so that it is not mpirun that ends the others.
  void expect_the_others_to_end(int ranks, int signal, const std::string& reason,
                                const std::string& layout = "--replicas 1") const {
    write_file(folder / "rank.sh", R"(rank=$OMPI_COMM_WORLD_RANK
      if [ $rank != "$1" ]; then
        shift
        "$@" 2>err$rank & echo $! >pid$rank
        wait $!; echo $? >status$rank
      fi
      for tick in $(seq 600); do [ -e over ] || sleep 0.1; done)");
    Process job(mpirun("-n " + std::to_string(ranks) + " sh rank.sh " + (signal == 0 ? "1" : "-") +
                       " '" + program + "' train" + small_cnn +
                       "--batch 6 --steps 100000000 --timeout 3 --save weights " + layout));
    if (signal != 0) {
      EXPECT_THAT(await_file("err0", "step 1/"), HasSubstr("step 1/"));
      ::kill(std::stoi(await_file("pid1", "\n")), signal);
    }
    for (int rank = 0; rank < ranks; ++rank) {
      if (rank != 1) {
        EXPECT_EQ(await_file("status" + std::to_string(rank), "\n"), "1\n");
        EXPECT_THAT(read_file(folder / "err" + std::to_string(rank)), HasSubstr(reason));
      }
    }
    EXPECT_FALSE(std::filesystem::exists(folder / "weights"));
    if (signal == SIGSTOP) {
      ::kill(std::stoi(await_file("pid1", "\n")), SIGKILL);
    }
    write_file(folder / "over", "");
    job.finish();
  }

  /// The contents, once they hold `text` or after half a minute.
  [[nodiscard]] std::string await_file(const std::string& name, const std::string& text) const {
    for (int i = 0; i < 600 && read_file(folder / name).find(text) == std::string::npos; ++i) {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
    return read_file(folder / name);
  }
};

TEST_F(Mpirun, RanksAugmentAndSkipImagesAsOneProcessDoes) {
  for (int i = 0; i < 8; ++i) {
    write_file(folder / (i < 4 ? "photos/a/" : "photos/b/") + std::to_string(i) + ".png",
               i == 7 ? "" : png_contents(noise_picture(20 + i, 30, i)));
  }
  const std::string job =
      "train --model mlp --data photos --image-size 8 --batch 8 --steps 2 --threads 1 --augment "
      "--skip-unreadable --no-shuffle ";
  (void)json_of(job + "--replicas 2 --save one");
  const Finished two = run_two(job + "--save two");
  ASSERT_EQ(two.status, 0) << two.err;
  EXPECT_THAT(two.err, HasSubstr("rank 1: skipped row 7: the image 'photos/b/7.png'"));
  EXPECT_TRUE(read_file(folder / "one") == read_file(folder / "two"));
}

TEST_F(Mpirun, ABadRowOnOneRankKeepsWhatWasLearned) {
  for (int i = 10; i < 50; ++i) {
    write_file(folder / (i < 14 ? "photos/a/" : "photos/b/") + std::to_string(i) + ".png",
               i == 15 ? "" : png_contents(noise_picture(4, 4, i)));
  }
  const Finished two = run_two("train --model mlp --data photos --batch 2 --no-shuffle --save w");
  EXPECT_EQ(two.status, 2);
  EXPECT_THAT(two.err, HasSubstr("'photos/b/15.png' is empty"));
  const std::size_t start = two.err.find("--resume w.step-");
  ASSERT_NE(start, std::string::npos) << two.err;
  (void)json_of("train " + two.err.substr(start, two.err.find('\n', start) - start));
  EXPECT_TRUE(std::filesystem::exists(folder / "w"));
}

TEST_F(Mpirun, AFileWithAnotherLabelIsAnotherDataSet) {
  const std::string png = png_contents(noise_picture(4, 4, 0));
  for (int i = 1000; i < 1100; ++i) {  // At this size, the rows that are compared miss that file.
    write_file(folder / (i < 1050 ? "one/a/" : "one/b/") + std::to_string(i) + ".png", png);
  }
  std::filesystem::copy(folder / "one", folder / "two", std::filesystem::copy_options::recursive);
  std::filesystem::rename(folder / "two/a/1049.png", folder / "two/b/1049.png");
  const Finished finished = run_two(
      "train --model resnet18 --image-size 1024 --batch 2 --steps 0 --data one", "--data two");
  EXPECT_EQ(finished.status, 2);
  EXPECT_THAT(finished.err, HasSubstr("the data's values"));
}

TEST_F(Mpirun, TrainsToTheWeightsOfOneProcess) {
  expect_the_weights_of_one_process("");
}

TEST_F(Mpirun, FourRanksWithOneDeviceEachAreTwoStagesOfTwoReplicas) {
  const std::string job = "train" + small_cnn + "--batch 10 --steps 4 --stages 2 --threads 1 ";
  const Json one = json_of(job + "--replicas 2 --save one");
  const Finished four = Process(mpirun("-n 4 '" + program + "' " + job +
                                       "--devices cpu:0 --save four --trace trace --json"))
                            .finish();
  ASSERT_EQ(four.status, 0) << four.err;
  const Json result = Json::parse(four.out);
  EXPECT_EQ(result["losses"], one["losses"]);
  EXPECT_EQ(result["settings"]["replicas"], 2);
  EXPECT_EQ(result["settings"]["processes_per_replica"], 2);
  EXPECT_TRUE(read_file(folder / "one") == read_file(folder / "four"));
  EXPECT_THAT(read_file(folder / "trace"),
              testing::AllOf(HasSubstr("device 3 (rank 3, cpu:0"), HasSubstr("aligned to within")));

  const Finished uneven = run_two("train" + small_cnn + "--stages 3 --devices cpu:0");
  EXPECT_EQ(uneven.status, 2);
  EXPECT_EQ(occurrences(uneven.err, "start a multiple of 3"), 1) << uneven.err;
}

TEST_F(Mpirun, EvaluatesAndPredictsAsOneProcessDoes) {
  for (int i = 10; i < 23; ++i) {
    write_file(folder / (i < 14 ? "photos/a/" : "photos/b/") + std::to_string(i) + ".png",
               i == 15 ? "" : png_contents(noise_picture(8, 8, i)));
  }
  const std::string data = " --data photos --batch 4 --threads 1 --skip-unreadable ";
  (void)json_of("train --model cnn --widths 4,4,8 --save w" + data);
  for (const std::string command : {"eval", "predict"}) {
    const std::string job = command + " --weights w" + data;
    Json one = json_of(job + "--micro-batch-size 2");
    for (const char* layout : {"--stages 2 --devices cpu:0 --micro-batch-size 2", ""}) {
      const Finished two = run_two(job + layout + " --json");
      ASSERT_EQ(two.status, 0) << two.err;
      Json result = Json::parse(two.out);
      EXPECT_EQ(result["settings"]["processes"], 2);
      for (const char* key : {"loss", "correct", "total", "predictions", "failures"}) {
        EXPECT_EQ(result[key], one[key]) << job << layout;
      }
    }
  }
}

TEST_F(Mpirun, ABadRowOnTheFirstStageSavesNoStepThatItsLabelsWentInto) {
  for (int i = 10; i < 50; ++i) {
    write_file(folder / (i % 2 == 0 ? "photos/a/" : "photos/b/") + std::to_string(i) + ".png",
               i == 24 ? "" : png_contents(noise_picture(4, 4, i)));
  }
  const std::string job =
      "train --model mlp --data photos --batch 2 --no-shuffle --stages 2 --threads 1 --checkpoint ";
  EXPECT_EQ(run_two(job + "two --devices cpu:0").status, 2);
  EXPECT_EQ(Process(launch_of(job + "one")).finish().status, 2);
  const TensorMap apart = read_safetensors(folder / "two").tensors;
  for (const auto& [name, tensor] : read_safetensors(folder / "one").tensors) {
    EXPECT_TRUE(std::ranges::equal(tensor.bytes(), apart.at(name).bytes())) << name;
  }
  EXPECT_EQ(json_of("train --resume two --skip-unreadable")["resumed_steps"], 3);
}

TEST_F(Mpirun, BenchesWithRankZerosPlanAndTracesAllDevices) {
  const Finished finished = run_two("bench" + small_cnn +
                                    "--stages 2 --micro-batches auto --schedule auto --steps 2 "
                                    "--report report.html --trace trace.json --json");
  ASSERT_EQ(finished.status, 0) << finished.err;
  const Json result = Json::parse(finished.out);
  EXPECT_GT(result["step_seconds"], 0);
  EXPECT_EQ(result["breakdown"].size(), 4U);
  EXPECT_GT(result["clock_error"], 0);
  EXPECT_EQ(result["device_bytes"].size(), 4U);
}

TEST_F(Mpirun, WarnsOnceOfTooFewCores) {
  const Finished finished =
      Process(mpirun("-n 2 taskset -c " + std::to_string(sched_getcpu()) + " '" + program +
                     "' train" + small_cnn + "--stages 2 --steps 1"))
          .finish();
  EXPECT_EQ(finished.status, 0);
  EXPECT_EQ(occurrences(finished.err, "fewer cores (1) than it has devices (2)"), 1)
      << finished.err;
}

TEST_F(Mpirun, NamesADifferenceInTheDataOnce) {
  Safetensors rows = write_rows("first", 40);
  rows.tensors.at("images").values<float>()[700] += 1;
  write_safetensors(folder / "second", rows);
  const Finished finished = run_two("train --model mlp --data first", "--data second");
  EXPECT_EQ(finished.status, 2);
  EXPECT_EQ(occurrences(finished.err, "differ in the data's values"), 1) << finished.err;
}

TEST_F(Mpirun, ARankThatFailsAloneSaysWhyAndEndsTheJob) {
  const Finished finished = run_two("train" + small_cnn, "--data nowhere");
  EXPECT_EQ(finished.status, 2);
  EXPECT_THAT(finished.err, testing::ContainsRegex("millrace: rank 1: .*nowhere"));
}

TEST_F(Mpirun, ASignalToOneRankSavesAStepThatOneProcessResumes) {
  const std::string job = "train" + small_cnn + "--batch 8 --threads 1 --shard-optimizer ";
  write_file(folder / "rank.sh", "echo $$ >pid$OMPI_COMM_WORLD_RANK; exec \"$@\"");
  Process ranks(mpirun("-n 2 sh rank.sh '" + program + "' " + job +
                       "--steps 100000000 --checkpoint a --log log"));
  ASSERT_TRUE(ranks.await("step 1/"));
  ::kill(std::stoi(await_file("pid1", "\n")), SIGTERM);
  const Finished finished = ranks.finish();
  EXPECT_EQ(finished.status, 128 + SIGTERM) << finished.err;
  const std::int64_t done = occurrences(read_file(folder / "log"), "\n");
  EXPECT_EQ(occurrences(finished.err, "interrupted after step " + std::to_string(done) + "\n"), 1);

  const std::string rest = "--replicas 2 --steps " + std::to_string(done + 2);
  EXPECT_EQ(json_of("train --resume a --save resumed " + rest).at("losses").size(), 2);
  EXPECT_EQ(run(job + "--save whole " + rest).status, 0);
  EXPECT_TRUE(read_file(folder / "resumed") == read_file(folder / "whole"));
}

TEST_F(Mpirun, ResumesOneProcessesRunAndPausesTogether) {
  write_idx("idx/train", 28);
  write_idx("idx/t10k", 8);
  const std::string job = "train --model cnn --data idx --batch 8 --threads 1 --replicas 2 ";
  ASSERT_EQ(run(job + "--steps 7 --save whole").status, 0);
  ASSERT_EQ(run(job + "--steps 2 --checkpoint a").status, 0);
  const Finished two = run_two(
      "train --resume a --checkpoint a --checkpoint-every 2 --eval-every 3 --steps 7 --save "
      "resumed");
  ASSERT_EQ(two.status, 0) << two.err;
  EXPECT_EQ(occurrences(two.err, "saved step"), 3) << two.err;
  EXPECT_EQ(occurrences(two.err, "test accuracy"), 2) << two.err;
  EXPECT_TRUE(read_file(folder / "resumed") == read_file(folder / "whole"));
}

TEST_F(Mpirun, RankZeroAloneRunsACommandThatDoesNotSpanProcesses) {
  const Finished finished = run_two("devices --no-measure --json");
  EXPECT_EQ(finished.status, 0);
  EXPECT_EQ(Json::parse(finished.out).at("command"), "devices");
}

TEST_F(Mpirun, VariablesInheritedFromSlurmDoNotStopAPlainCommand) {
  setup = "export SLURM_STEP_NUM_TASKS=4 SLURM_NTASKS=4 SLURM_PROCID=1 SLURM_GPUS_PER_TASK=1";
  EXPECT_EQ(json_of("devices --no-measure").at("command"), "devices");
}

TEST_F(Mpirun, AKilledRankEndsTheOthers) {
  expect_the_others_to_end(2, SIGKILL, "rank 1 has shown no sign of life for 3 s");
}

TEST_F(Mpirun, AStoppedRankEndsTheOthers) {
  expect_the_others_to_end(3, SIGSTOP, "rank 1 has shown no sign of life for 3 s");
}

TEST_F(Mpirun, AStoppedStageIsNamed) {
  expect_the_others_to_end(3, SIGSTOP, "rank 1 (stage 1 of replica 0) has shown no sign of life",
                           "--stages 3 --devices cpu:0");
}

TEST_F(Mpirun, AMissingRankEndsTheOthers) {
  expect_the_others_to_end(2, 0, "not all ranks have started within 3 s");
}

#ifdef MILLRACE_SIMGPU_PROGRAM

TEST_F(Mpirun, TakesGpusByLocalRankAndTrainsThroughNccl) {
  program = MILLRACE_SIMGPU_PROGRAM;
  expect_the_weights_of_one_process("--shard-optimizer");
}

class MpirunOnGpus : public Mpirun {
 protected:
  MpirunOnGpus() { program = MILLRACE_SIMGPU_PROGRAM; }

  /// Each rank gets its own variables.
  [[nodiscard]] Finished train_with(const std::string& first, const std::string& second,
                                    const std::string& flags = "--steps 1 ") const {
    const std::string job = " '" + program + "' train" + small_cnn + "--batch 64 --json " + flags;
    return Process(mpirun("-n 1 env " + first + job + " : -n 1 env " + second + job)).finish();
  }

  static Json rank_zeros_devices(const Finished& finished) {
    EXPECT_EQ(finished.status, 0) << finished.err;
    return Json::parse(finished.out).at("settings").at("devices");
  }
};

TEST_F(MpirunOnGpus, RanksTakeDistinctGpusWhateverTheVariablesSay) {
  const std::string slurm = "SLURM_GPUS_PER_TASK=1 ";
  EXPECT_EQ(rank_zeros_devices(train_with(slurm, slurm)), Json({"cuda:0", "cuda:1"}));
  EXPECT_EQ(rank_zeros_devices(train_with("SIMGPU_CARDS=0,1 CUDA_VISIBLE_DEVICES=0,1",
                                          "SIMGPU_CARDS=0 CUDA_VISIBLE_DEVICES=0")),
            Json({"cuda:1"}));
  const Finished isolated = train_with("SIMGPU_CARDS=0", "SIMGPU_CARDS=1");
  EXPECT_EQ(rank_zeros_devices(isolated), Json({"cuda:0"}));
  EXPECT_EQ(occurrences(isolated.err, "--gpu-bind=none"), 1) << isolated.err;
}

TEST_F(MpirunOnGpus, RanksThatWouldShareAGpuOrCrossACorruptLinkAreRefused) {
  const auto expect_refused = [](const Finished& finished, const char* cause) {
    EXPECT_EQ(finished.status, 2);
    EXPECT_EQ(occurrences(finished.err, cause), 1) << finished.err;
  };
  expect_refused(train_with("SIMGPU_CARDS=1", "SIMGPU_CARDS=1"), "too few GPUs");
  expect_refused(train_with("SIMGPU_CARDS=1,0", "SIMGPU_CARDS=1", "--devices cuda:0"), "same GPU");
  expect_refused(train_with("SIMGPU_CARDS=0.0", "SIMGPU_CARDS=0.1"), "MIG slices of one card");
  const std::string corrupt = "SIMGPU_DEVICES=2 SIMGPU_CORRUPT_LINKS=1";
  expect_refused(train_with(corrupt, corrupt), "wrong sums");
  EXPECT_EQ(train_with(corrupt, corrupt, "--steps 1 --no-peer-access").status, 0);
}

TEST_F(MpirunOnGpus, AFaultOrALostNetworkEndsTheJobAndIsNamed) {
  const std::string two = "SIMGPU_DEVICES=2 ";
  const std::string endless = "--steps 100000000 --timeout 2";
  const Finished faulted = train_with(two, two + "SIMGPU_FAIL_KERNEL=500", endless);
  EXPECT_EQ(faulted.status, 1);
  EXPECT_THAT(faulted.err, testing::ContainsRegex("rank 1: step .* cuda:1: .*IllegalAddress"));
  const std::string lost = two + "SIMGPU_FAIL_COLLECTIVE=8";
  const Finished stalled = train_with(lost, lost, endless);
  EXPECT_EQ(stalled.status, 1);
  EXPECT_THAT(stalled.err, HasSubstr("has not ended 2 s after all 2 ranks entered it"));
}

TEST_F(MpirunOnGpus, ProcessesWithTooFewGpusShareAReplica) {
  const std::string two = "SIMGPU_DEVICES=2 ";
  const auto replicas_with = [&](const std::string& flags) {
    const Finished finished =
        train_with("SIMGPU_CARDS=0", "SIMGPU_CARDS=1", "--steps 2 --stages 2 " + flags);
    EXPECT_EQ(finished.status, 0) << finished.err;
    return Json::parse(finished.out).at("settings").at("replicas");
  };
  EXPECT_EQ(replicas_with(""), 1);
  EXPECT_EQ(replicas_with("--devices cuda:0,cuda:0"), 2);

  const std::string lost = two + "SIMGPU_FAIL_COLLECTIVE=9";
  const Finished stalled = train_with(lost, lost, "--stages 2 --steps 100000000 --timeout 2");
  EXPECT_EQ(stalled.status, 1);
  EXPECT_THAT(stalled.err, testing::ContainsRegex("nccl(Send|Recv) has not ended 2 s after"));
}

TEST_F(Mpirun, AKilledStageEndsOneThatWaitsForItsMessage) {
  program = MILLRACE_SIMGPU_PROGRAM;
  setup = "export SIMGPU_DEVICES=2";
  expect_the_others_to_end(2, SIGKILL, "rank 1 (stage 1 of replica 0) has shown no sign of life",
                           "--stages 2");
}

TEST_F(Mpirun, AKilledRankEndsOneThatWaitsBehindNccl) {
  program = MILLRACE_SIMGPU_PROGRAM;
  expect_the_others_to_end(2, SIGKILL, "rank 1 has shown no sign of life for 3 s");
}

#endif

}  // namespace
}  // namespace millrace::test
