#include "backend/suite.hpp"

#include <algorithm>

namespace millrace::test {

void OnDevice::SetUp() {
  if (const Subject backend = subject(); backend.ordinals.empty()) {
    GTEST_SKIP() << backend.absence;
  }
}

DeviceList open_first(std::size_t count, const DeviceOptions& options) {
  Subject backend = subject();
  backend.ordinals.resize(std::min(count, backend.ordinals.size()));
  return backend.open(backend.ordinals, options);
}

void for_each_setting(const std::function<void(const Setting&)>& body) {
  for (const int threads : subject().thread_counts) {
    const DeviceList devices = open_first(1, {.threads = threads});
    core::Device& device = *devices.front();
    ASSERT_FALSE(device.info().precisions.empty());
    for (const Precision precision : device.info().precisions) {
      SCOPED_TRACE(to_string(precision) + ", threads " + std::to_string(threads));
      checks::Runner runner(device, precision);
      body({runner, precision, device.traits()});
    }
  }
}

std::vector<checks::Case> cases_of(const std::string& primitive) {
  for (const checks::PrimitiveCases& entry : checks::primitives()) {
    if (entry.name == primitive) {
      return entry.cases;
    }
  }
  throw InvalidArgument("no primitive is named " + primitive);
}

}  // namespace millrace::test
