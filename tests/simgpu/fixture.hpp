#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "simgpu/simgpu.hpp"

namespace millrace::test {

/// Starts each test on a new simulated machine, and fails it on any misuse or leak.
class Simulated : public testing::Test {
 protected:
  void SetUp() override { simgpu::reset(); }

  void TearDown() override {
    EXPECT_EQ(simgpu::violations(), std::vector<std::string>());
    EXPECT_EQ(simgpu::counters().live_handles, 0);
    simgpu::reset();
  }
};

}  // namespace millrace::test
