#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <millrace/error.hpp>
#include <millrace/tensor.hpp>

// What cudaStream_t and cudaEvent_t point to, so that this header needs none of CUDA's.
struct CUstream_st;
struct CUevent_st;

namespace millrace {

namespace core {
class Device;
}

struct DeviceInfo {
  std::string name{};         ///< "cuda:0" or "cpu:0".
  std::string description{};  ///< The card's or the processor's name.
  std::int64_t total_bytes = 0;
  int threads = 0;  ///< Of a CPU device; 0 for a GPU.
  std::vector<Precision> precisions{};
  std::vector<std::string> peers{};  ///< The devices whose memory it can reach directly.
  std::string problem{};             ///< Why it cannot be used, and the remedy. Empty if it can.
  int gpu = -1;                      ///< The CUDA ordinal; -1 for the CPU.
  /// Of a GPU or a MIG slice. Unlike the name, it is the same in every process.
  std::string uuid{};
};

/// The GPUs, usable or not, then the CPU. Creates no CUDA context.
[[nodiscard]] std::vector<DeviceInfo> list_devices();

struct DeviceOptions {
  int threads = 0;           ///< Per CPU device. 0 divides the allowed cores among the devices.
  bool pin_threads = false;  ///< Binds each CPU device's threads to cores of its own.
  bool peer_access = true;   ///< If false, copies between GPUs go through the host.
  WarningHandler on_warning{};
  /// A collective on GPUs fails if it has not ended this long after its last rank entered it. Time
  /// that it spends waiting for a slow rank does not count.
  double timeout_seconds = 60;
  /// Hears once, on any thread, why GPUs that work together cannot go on. Their collectives are
  /// then aborted, and waits throw DeviceError. A broken driver can hang in that abort, so a
  /// program that must end in any case sets itself a deadline here. It must not call the library or
  /// throw.
  std::function<void(const std::string&)> on_failure{};
};

/// An ordered list of open devices. Copies share them, and the last one closes them.
class Devices {
 public:
  explicit Devices(std::vector<std::shared_ptr<core::Device>> entries, int spare_cores = 1)
      : entries_(std::move(entries)), spare_cores_(spare_cores) {}

  [[nodiscard]] int size() const { return static_cast<int>(entries_.size()); }
  [[nodiscard]] const DeviceInfo& info(int index) const;
  /// `count` entries from `first`.
  [[nodiscard]] Devices slice(int first, int count) const;
  /// The cores that are left for preparing batches: at least 1. With GPUs these are all that the
  /// process may use, less those that issue their work. CPU devices leave a quarter.
  [[nodiscard]] int spare_cores() const { return spare_cores_; }
  /// Host memory that these devices read without a further copy: see Residence::pinned. It keeps
  /// them open. Call it, and release the result, on any thread. Throws OutOfMemory.
  [[nodiscard]] std::shared_ptr<std::byte> allocate_pinned(std::int64_t bytes) const;
  /// For the library's own use.
  [[nodiscard]] const std::vector<std::shared_ptr<core::Device>>& entries() const {
    return entries_;
  }

 private:
  std::vector<std::shared_ptr<core::Device>> entries_;
  int spare_cores_;
};

/// Opens a list such as "cuda:0,cuda:1" or "cpu:0,cpu:1", a replica's stages adjacent. A name may
/// repeat: those entries share the device. All entries are of one kind.
[[nodiscard]] Devices open_devices(const std::string& list, const DeviceOptions& options = {});

/// The list to use when the user names none: the usable GPUs, else the CPU. With `count` above 0
/// it has that many entries, and neighbours share a GPU when there are too few. A GPU that is
/// present but unusable is reported to `on_warning`.
[[nodiscard]] std::string default_devices(int count = 0, const WarningHandler& on_warning = {});

}  // namespace millrace
