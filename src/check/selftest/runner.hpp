#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "check/selftest/call.hpp"
#include "core/rig.hpp"

namespace millrace::checks {

/// Runs calls of one precision on one device.
class Runner {
 public:
  /// The workspace is at least as large as the cases in `primitives` need.
  Runner(core::Device& device, Precision precision, std::int64_t workspace_bytes = 0);

  /// Returns the buffers that the call writes. Waits. Throws DeviceError if the call changed an
  /// input or a guard.
  [[nodiscard]] Buffers run(const Call& call, const core::RigOptions& options = {});

  /// Enqueues the latest call once more, on whatever its buffers now hold.
  void repeat(const Call& call) { call.launch(*ops_, latest_); }
  [[nodiscard]] core::Ops& ops() { return *ops_; }
  [[nodiscard]] core::Stream& stream() { return rig_.stream(); }

 private:
  std::int64_t workspace_bytes_;
  Addresses latest_;
  core::Memory workspace_;  ///< Followed by a guard, which is too far away for the rig to watch.
  core::Memory host_;       ///< Pinned: what the workspace and its guard are filled from.
  core::Rig rig_;
  std::unique_ptr<core::Ops> ops_;
};

/// How far one output is from the CPU's.
struct Deviation {
  std::string buffer;
  double error = 0;
  double tolerance = 0;
};

/// Runs a call on `runner`, and in fp32 on `cpu`.
[[nodiscard]] std::vector<Deviation> compare_with_cpu(Runner& runner, Runner& cpu,
                                                      const Call& call);

}  // namespace millrace::checks
