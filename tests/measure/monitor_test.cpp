// On the simulated GPU, with its NVML on LD_LIBRARY_PATH, where CTest puts it.

#include <dlfcn.h>

#include <cstdlib>

#include <gmock/gmock.h>

#include <millrace/models.hpp>
#include <millrace/scaling.hpp>

#include "train/simulated.hpp"

namespace millrace::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Monitor : public Simulated {
 protected:
  void SetUp() override {
    Simulated::SetUp();
    void* const nvml = ::dlopen("libnvidia-ml.so.1", RTLD_NOW);
    users_ = reinterpret_cast<int (*)()>(nvml ? ::dlsym(nvml, "simgpu_nvml_users") : nullptr);
    ASSERT_NE(users_, nullptr) << "put tests/nvml of the build folder on LD_LIBRARY_PATH";
  }

  void TearDown() override {
    EXPECT_TRUE(users_ == nullptr || users_() == 0) << "NVML was not shut down";
    Simulated::TearDown();
  }

  static std::vector<GpuReadings> read(const char* states, const char* devices) {
    ::setenv("SIMGPU_NVML", states, 1);
    return GpuMonitor(open_devices(devices)).stop();
  }

  static std::string findings(const char* states, ScalingCause cause) {
    ::setenv("SIMGPU_NVML", states, 1);
    const auto rows = synthetic_dataset({.image_size = 2, .channels = 1, .classes = 3});
    const Model model = models::mlp({.image_size = 2,
                                     .channels = 1,
                                     .classes = 3,
                                     .input = rows->input_options(),
                                     .widths = {4}});
    std::string text;
    for (const ScalingFinding& finding :
         measure_scaling(model, open_devices("cuda:0,cuda:1,cuda:2"), rows,
                         {.plan = {.batch = 2}, .warmup = 0, .steps = 2})
             .findings) {
      text += finding.cause == cause ? finding.text : "";
    }
    return text;
  }

 private:
  int (*users_)() = nullptr;
};

TEST_F(Monitor, EachEntryReadsItsOwnCard) {
  const std::vector<GpuReadings> gpus = read("busy,busy,capped,hot", "cuda:3,cuda:1,cuda:2,cuda:3");
  EXPECT_EQ(gpus[0].problem, "");
  EXPECT_EQ(gpus[0].lowest_clock_mhz, 900);
  EXPECT_EQ(gpus[0].highest_celsius, 91);
  EXPECT_EQ(gpus[0].throttled_share, 1);
  EXPECT_THAT(gpus[0].throttle_reasons, ElementsAre("hardware slowdown", "heat (hardware)"));
  EXPECT_EQ(gpus[1].mean_clock_mhz, 1800);
  EXPECT_EQ(gpus[1].throttled_share, 0);
  EXPECT_EQ(gpus[1].pcie_received, 2000 * 1024);
  EXPECT_EQ(gpus[1].pcie_sent, 1000 * 1024);
  EXPECT_THAT(gpus[2].throttle_reasons, ElementsAre("power cap"));
  EXPECT_EQ(gpus[3].highest_celsius, 91);
  EXPECT_EQ(simgpu::counters(0).contexts, 0);
}

TEST_F(Monitor, IdlingAndSetClocksAreNotThrottling) {
  const std::vector<GpuReadings> gpus = read("idle,set-clocks", "cuda:0,cuda:1");
  EXPECT_EQ(gpus[0].throttled_share, 0);
  EXPECT_FALSE(gpus[0].lowest_clock_mhz);
  EXPECT_EQ(gpus[1].throttled_share, 0);
}

TEST_F(Monitor, WhatCannotBeReadIsAbsentAndNotZero) {
  const std::vector<GpuReadings> gpus = read("virtual,lost", "cuda:0,cuda:1");
  EXPECT_EQ(gpus[0].highest_celsius, 60);
  EXPECT_FALSE(gpus[0].pcie_received || gpus[0].pcie_sent);
  const GpuReadings no_driver = read("no-driver", "cuda:0")[0];
  EXPECT_THAT(no_driver.problem, HasSubstr("NVML did not start"));
  for (const GpuReadings& gpu : {gpus[1], no_driver}) {
    EXPECT_FALSE(gpu.mean_clock_mhz || gpu.lowest_clock_mhz || gpu.highest_celsius ||
                 gpu.throttled_share || gpu.pcie_received || gpu.pcie_sent);
  }
}

TEST_F(Monitor, TheDiagnosisNamesAThrottledGpuAndNoOther) {
  const std::string text = findings("idle,busy,hot", ScalingCause::throttling);
  EXPECT_THAT(text, testing::StartsWith("cuda:2 throttled"));
  EXPECT_THAT(text, HasSubstr("heat"));
  EXPECT_THAT(text, HasSubstr("900 MHz"));
  EXPECT_EQ(findings("idle,set-clocks,lost", ScalingCause::throttling), "");
}

TEST_F(Monitor, TheDiagnosisNamesTrafficThatTrainingDoesNotExplain) {
  EXPECT_THAT(findings("busy,flooded", ScalingCause::unexplained_traffic),
              testing::StartsWith("cuda:1 receives"));
  EXPECT_EQ(findings("busy,virtual", ScalingCause::unexplained_traffic), "");
}

}  // namespace
}  // namespace millrace::test
