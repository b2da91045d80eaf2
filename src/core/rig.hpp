#pragma once

// Runs kernels outside any program, on operands from the host, and notices stray writes.

#include <optional>
#include <vector>

#include "core/device.hpp"

namespace millrace::core {

struct RigOptions {
  /// Captures the work before its data arrives, then replays it.
  bool graph = false;
  /// Guards hold NaN, so that a stray read spoils the result. Otherwise they hold numbers near 0.5.
  bool nan_guards = true;
  /// The guard after an operand takes the overrun of a block of threads, or of the whole operand
  /// again, but is no longer than this.
  std::int64_t longest_guard = kAlignment;
  /// Moves every operand by this multiple of kAlignment.
  std::int64_t shift = 0;
};

struct StrayWrite {
  std::size_t operand = 0;
  bool before = false;  ///< Before the operand's start, rather than past its end.
};

/// A compute stream, and device memory in which each operand lies between guard bytes.
class Rig {
 public:
  explicit Rig(Device& device)
      : device_(device), stream_(device.create_stream(StreamRole::compute)) {}

  /// Copies the operands to the device, calls `enqueue`, waits, and copies them back. Returns the
  /// first write to a guard, if there was one.
  [[nodiscard]] std::optional<StrayWrite> run(const std::vector<std::span<std::byte>>& operands,
                                              const RigOptions& options,
                                              const std::function<void()>& enqueue);

  /// Where an operand of the latest run lies on the device.
  [[nodiscard]] std::byte* address(std::size_t operand) const {
    return arena_.get() + places_[operand].begin;
  }
  [[nodiscard]] Device& device() const { return device_; }
  [[nodiscard]] Stream& stream() const { return *stream_; }

 private:
  /// Byte offsets: a guard from `first`, the operand from `begin` to `end`, a guard up to `last`.
  struct Place {
    std::int64_t first = 0;
    std::int64_t begin = 0;
    std::int64_t end = 0;
    std::int64_t last = 0;
  };

  /// Fills `before_` with the operands and their guards, and returns how many bytes they take.
  std::int64_t lay_out(const std::vector<std::span<std::byte>>& operands,
                       const RigOptions& options);

  Device& device_;
  std::vector<Place> places_;
  std::int64_t capacity_ = 0;
  Memory arena_;
  Memory before_;  ///< Pinned copies of the arena, before and after the run.
  Memory after_;
  std::unique_ptr<Stream> stream_;  ///< Last, so that it drains before the memory goes.
};

}  // namespace millrace::core
