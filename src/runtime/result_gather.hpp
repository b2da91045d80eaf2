#pragma once

#include <functional>
#include <map>

#include "runtime/resources.hpp"

namespace millrace::runtime {

/// Brings the downloads of one run to every process. They are copied aside on their devices and
/// all-gathered behind the run's other communication, so no host waits for another, and each
/// process reads the same bytes in the same order as one process would.
class ResultGather {
 public:
  /// Whether a process needs the other processes' downloads to know the segment's results.
  static bool is_needed(const Resources& resources, planning::SegmentKind segment);
  static bool is_download(const planning::Command& command);

  ResultGather(const Resources& resources, planning::SegmentKind segment);

  /// Enqueues this in place of the download at that position of the segment.
  void deposit(std::size_t position) const;
  /// Enqueues the all-gather. Call it after the run's last deposit.
  void exchange() const;
  [[nodiscard]] bool arrived() const;
  /// Waits, then reads the downloads of all processes.
  void collect(const std::function<void(const planning::Command&, const std::byte*)>& read) const;

 private:
  /// On one of this process's devices: a share for each device of its route.
  struct Buffer {
    int device = 0;
    core::Memory memory;
    std::unique_ptr<core::Event> filled;
  };

  /// The devices that exchange their shares: those that have the same position in their replicas
  /// or, if a replica spans processes, all.
  struct Route {
    std::int64_t share_bytes = 0;
    std::vector<Buffer> buffers;
    core::Memory host;
    std::unique_ptr<core::Event> arrived;
  };

  /// Where a download lies in the buffers of its route.
  [[nodiscard]] std::int64_t offset_of(std::size_t position) const;

  const Resources& resources_;
  const std::vector<planning::Command>& commands_;
  int width_;                                    ///< A device is on route `device % width_`.
  int shares_;                                   ///< The devices on a route.
  std::map<int, Route> routes_;                  ///< Those that have downloads.
  std::map<std::size_t, std::int64_t> offsets_;  ///< By download: within its device's share.
};

}  // namespace millrace::runtime
