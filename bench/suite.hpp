#pragma once

// The microbenchmarks as a whole. See docs/reference/performance.md.

#include <functional>
#include <memory>

#include <millrace/device.hpp>

namespace millrace::bench {

struct Harness {
  /// The program is linked to the simulated GPU.
  bool simulated = false;
  /// Optional: stands between the benchmarks and each device, so that a test can plant a fault.
  std::function<std::shared_ptr<core::Device>(std::shared_ptr<core::Device>)> wrap;
};

/// Returns the exit status: 1 if a result was wrong or a device failed, 2 for a wrong request.
[[nodiscard]] int run_suite(int argc, char** argv, const Harness& harness);

}  // namespace millrace::bench
