#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "check/selftest/job.hpp"
#include "core/device.hpp"

namespace millrace::checks {

struct RunOptions {
  /// Captures the call before its data arrives, then replays it.
  bool graph = false;
  /// Moves every buffer by this multiple of core::kAlignment.
  std::int64_t shift = 0;
};

/// Runs jobs of one precision on one device, with guard bytes around each buffer.
class Rig {
 public:
  /// The least arena, which holds any of the cases in `primitives`.
  static constexpr std::int64_t kArenaBytes = 6 << 20;

  /// Both sizes are raised to what the cases in `primitives` need.
  Rig(core::Device& device, Precision precision, std::int64_t arena_bytes = kArenaBytes,
      std::int64_t workspace_bytes = 0);

  /// An arena that is large enough for this job.
  [[nodiscard]] static std::int64_t arena_for(const Job& job);

  /// Returns the buffers that the job writes. Waits. Throws DeviceError if the call changed an
  /// input or a guard.
  [[nodiscard]] Buffers run(const Job& job, const RunOptions& options = {});

  /// Enqueues the latest job once more, on whatever its buffers now hold.
  void repeat(const Job& job) { job.launch(*ops_, latest_); }
  [[nodiscard]] core::Ops& ops() { return *ops_; }
  [[nodiscard]] core::Stream& stream() { return *stream_; }

 private:
  struct Placement {
    Addresses addresses;
    std::int64_t bytes = 0;
  };

  Placement stage(const Job& job, std::int64_t shift);
  [[nodiscard]] Buffers collect(const Job& job, const Placement& placement) const;

  std::int64_t arena_bytes_;
  std::int64_t workspace_bytes_;
  Addresses latest_;
  core::Memory workspace_;
  core::Memory arena_;
  core::Memory before_;  ///< Pinned images of the arena.
  core::Memory after_;
  std::unique_ptr<core::Stream> stream_;
  std::unique_ptr<core::Ops> ops_;
};

/// How far one output is from the CPU's.
struct Deviation {
  std::string buffer;
  double error = 0;
  double tolerance = 0;
};

/// Runs a job on `rig`, and in fp32 on `cpu`.
[[nodiscard]] std::vector<Deviation> compare_with_cpu(Rig& rig, Rig& cpu, const Job& job);

}  // namespace millrace::checks
