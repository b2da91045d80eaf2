#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "check/selftest/cases.hpp"
#include "check/selftest/runner.hpp"
#include "core/device.hpp"

namespace millrace::test {

using DeviceList = std::vector<std::shared_ptr<core::Device>>;

/// The backend under test.
struct Subject {
  std::vector<int> ordinals;  ///< Of the usable devices.
  std::string absence;        ///< Why there is none.
  std::vector<int> thread_counts;
  DeviceList (*open)(const std::vector<int>&, const DeviceOptions&) = nullptr;
};

/// Defined by each program that links the suite.
Subject subject();

/// Skips its tests, saying why, where the backend has no device.
class OnDevice : public testing::Test {
 protected:
  void SetUp() override;
};

/// Opens the first `count` devices, or as many as there are.
DeviceList open_first(std::size_t count, const DeviceOptions& options = {});

struct Setting {
  checks::Runner& runner;
  Precision precision;
  core::Traits traits;
};

/// Calls `body` for each thread count and each precision of the first device.
void for_each_setting(const std::function<void(const Setting&)>& body);

/// The cases of the method of core::Ops with this name.
std::vector<checks::Case> cases_of(const std::string& primitive);

}  // namespace millrace::test
