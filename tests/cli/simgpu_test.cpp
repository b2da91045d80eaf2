#include <filesystem>

#include "cli/fixture.hpp"
#include "data/image_files.hpp"

namespace millrace::test {
namespace {

class SimulatedProgram : public Program {
 protected:
  SimulatedProgram() {
    program = MILLRACE_SIMGPU_PROGRAM;
    setup = "unset SIMGPU_DEVICES SIMGPU_PROFILE";
  }

  const std::string train = "train" + small_cnn + "--batch 8 --steps 2 ";
};

TEST_F(SimulatedProgram, ListsItsGpusAsSimulated) {
  const Json result = json_of("devices --no-measure");
  EXPECT_EQ(result.at("hardware").at("simulated"), true);
  EXPECT_EQ(result.at("default_devices"), Json({"cuda:0", "cuda:1", "cuda:2", "cuda:3"}));
  EXPECT_THAT(run("devices --no-measure").err, HasSubstr("the GPUs are simulated"));
}

TEST_F(SimulatedProgram, TwoStagesOnFourGpusMakeTwoReplicasThatFollowTheCpu) {
  const std::string flags = train + "--stages 2 --batch 32 --micro-batches 1 --precision fp32 ";
  const Json gpus = json_of(flags);
  EXPECT_EQ(gpus.at("settings").at("replicas"), 2);
  EXPECT_EQ(gpus.at("hardware").at("shared"), false);
  const Json cpu = json_of(flags + "--devices cpu:0,cpu:1,cpu:2,cpu:3");
  for (int step = 0; step < 2; ++step) {
    EXPECT_NEAR(gpus.at("losses").at(step), cpu.at("losses").at(step), 1e-5);
  }
  EXPECT_EQ(json_of(flags + "--no-graphs --no-peer-access").at("losses"), gpus.at("losses"));
}

TEST_F(SimulatedProgram, ThePrecisionDefaultsToBf16WhereItExists) {
  EXPECT_EQ(json_of("plan --no-predict --model mlp").at("settings").at("precision"), "bf16");
  setup += " && export SIMGPU_PROFILE=t4";
  EXPECT_EQ(json_of("plan --no-predict --model mlp").at("settings").at("precision"), "fp32");
  expect_refusal(train + "--precision bf16", {"bf16", "fp32"});
}

TEST_F(SimulatedProgram, StagesShareASingleGpuAndAreFlagged) {
  setup += " && export SIMGPU_DEVICES=1";
  const Json result = json_of(train + "--stages 2 --micro-batches 1 --autotune --save w");
  EXPECT_EQ(result.at("settings").at("devices"), Json({"cuda:0", "cuda:0"}));
  EXPECT_EQ(result.at("hardware").at("shared"), true);
  EXPECT_TRUE(std::filesystem::exists(folder / "cache/millrace/autotune"));
  expect_refusal(train + "--replicas 2", {"cuda:0", "replica"});
}

TEST_F(SimulatedProgram, SaysWhenTheCutLeavesGpusUnused) {
  EXPECT_THAT(run("plan --no-predict --model cnn --stages 3").err,
              HasSubstr("only 3 of the 4 devices"));
}

TEST_F(SimulatedProgram, ReportsSayThatTheirTimesAreSimulated) {
  const std::string flags =
      small_cnn + "--batch 4 --stages 2 --replicas 2 --micro-batches 2 --report r ";
  for (const std::string command : {"bench --steps 1 --warmup 1", "plan"}) {
    EXPECT_EQ(json_of(command + flags).at("breakdown").size(), 4);
    EXPECT_THAT(read_file(folder / "r"), HasSubstr("The GPUs are simulated"));
  }
}

TEST_F(SimulatedProgram, LabelsItsLinksAsSimulated) {
  const std::string text = run("devices --devices cuda:1,cuda:2 --no-peer-access").out;
  EXPECT_THAT(text, HasSubstr("simulated, not measured"));
  EXPECT_THAT(text, HasSubstr("without peer access"));
}

TEST_F(SimulatedProgram, MembersTakeTheGpusInTurn) {
  const Json members = json_of(train + "--ensemble 3 --stages 2 --micro-batches 2").at("members");
  EXPECT_EQ(members.at(1).at("devices"), Json({"cuda:2", "cuda:3"}));
  EXPECT_EQ(members.at(2).at("devices"), Json({"cuda:0", "cuda:1"}));
}

TEST_F(SimulatedProgram, ScalingNamesAThrottledGpuIfThereIsNvml) {
  const std::string scaling = "scaling" + small_cnn + "--batch 2 --steps 2 --warmup 0 --replicas 2";
  const Json blind = json_of(scaling).at("runs").at(1).at("devices").at(1);
  EXPECT_EQ(blind.at("mean_clock_mhz"), nullptr);
  EXPECT_THAT(blind.at("unavailable").get<std::string>(), HasSubstr("NVML"));

  setup += " && export SIMGPU_NVML=idle,hot LD_LIBRARY_PATH='" MILLRACE_NVML_DIR
           "'${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}";
  const std::string text = run(scaling).out;
  EXPECT_THAT(text, HasSubstr("cuda:1 throttled"));
  EXPECT_THAT(text, Not(HasSubstr("cuda:0 throttled")));
}

TEST_F(SimulatedProgram, GivesEachStreamAHardwareQueueUnlessToldOtherwise) {
  setup += " && export SIMGPU_DEVICES=1 && unset CUDA_DEVICE_MAX_CONNECTIONS";
  EXPECT_THAT(run(train + "--stages 4").err, Not(HasSubstr("hardware queues")));
  setup += " && export CUDA_DEVICE_MAX_CONNECTIONS=8";
  EXPECT_THAT(run(train + "--stages 4").err, HasSubstr("its 8 hardware queues"));
}

TEST_F(SimulatedProgram, TheLoaderGetsAllCoresButOne) {
  const int cores =
      json_of("devices --no-measure").at("hardware").at("devices").back().at("threads");
  EXPECT_EQ(json_of(train).at("settings").at("workers"), std::max(cores - 1, 1));
}

TEST_F(SimulatedProgram, AFaultOrALostNetworkEndsTheRunAndIsNamed) {
  const std::string endless = "train" + small_cnn + "--batch 64 --steps 100000000 --timeout 1";
  setup += " && export SIMGPU_FAIL_KERNEL=500";
  const Finished faulted = run(endless);
  EXPECT_EQ(faulted.status, 1);
  EXPECT_THAT(faulted.err, testing::ContainsRegex("step .* failed: cuda:3: .*IllegalAddress"));
  setup += " && export SIMGPU_FAIL_KERNEL=0 SIMGPU_FAIL_COLLECTIVE=6";
  const Finished stalled = run(endless);
  EXPECT_EQ(stalled.status, 1);
  EXPECT_THAT(stalled.err, testing::ContainsRegex("step .* failed: .* has not ended 1 s after"));
}

TEST_F(SimulatedProgram, ResNet50LearnsFromAugmentedJpegsWithItsDefaults) {
  for (int row = 0; row < 32; ++row) {
    Picture picture = noise_picture(48, 40 + row, row);
    for (std::size_t at = row % 2; at < picture.pixels.size(); at += 3) {
      picture.pixels[at] /= 4;  // Each class lacks a colour.
    }
    write_file(folder / "photos/" + std::to_string(row % 2) + "/" + std::to_string(row) + ".jpg",
               jpeg_contents(picture));
  }
  setup += " && export SIMGPU_DEVICES=1";
  const Json result =
      json_of("train --model resnet50 --data photos --augment --image-size 32 --steps 20");
  EXPECT_EQ(result.at("settings").at("precision"), "bf16");
  const std::vector<double> losses = result.at("losses");
  EXPECT_LT(*std::max_element(losses.end() - 3, losses.end()), losses.front() / 2);
}

TEST_F(SimulatedProgram, RefusesWhatAGpuCannotHold) {
  const std::string one_gpu = "train --data synthetic --devices cuda:0 ";
  expect_refusal(one_gpu + "--model resnet152 --batch 4096", {"cuda:0", "GiB", "free"});
  expect_refusal(one_gpu + "--model cnn --widths 32768,1,1 --image-size 16 --batch 256",
                 {"conv1", "too large for cuDNN"});
}

TEST_F(SimulatedProgram, SpareGpusBecomeReplicasOnlyWhileBatchNormKeepsItsRows) {
  const auto replicas = [&](const std::string& job) {
    return json_of("train --steps 0 " + job).at("settings").at("replicas");
  };
  EXPECT_EQ(replicas(small_cnn + "--batch 47"), 2);
  EXPECT_EQ(replicas(small_cnn + "--batch 8"), 1);
  EXPECT_EQ(replicas(small_cnn + "--batch 64 --micro-batches 2"), 2);
  EXPECT_EQ(replicas("--model mlp --data synthetic --batch 8"), 4);
  EXPECT_THAT(run("train --steps 0" + small_cnn).err, HasSubstr("--batch 64 would use 4"));
  EXPECT_THAT(run("train --steps 0 --replicas 4" + small_cnn).err,
              HasSubstr("from 32 rows, so the replicas exchange them"));
}

}  // namespace
}  // namespace millrace::test
