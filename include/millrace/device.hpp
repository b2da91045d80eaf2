#pragma once

#include <cstdint>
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
};

/// The GPUs, usable or not, then the CPU. Creates no CUDA context.
[[nodiscard]] std::vector<DeviceInfo> list_devices();

struct DeviceOptions {
  int threads = 0;           ///< Per CPU device. 0 divides the allowed cores among the devices.
  bool pin_threads = false;  ///< Binds each CPU device's threads to cores of its own.
  bool peer_access = true;   ///< If false, copies between GPUs go through the host.
  WarningHandler on_warning{};
};

/// An ordered list of open devices. Copies share them, and the last one closes them.
class Devices {
 public:
  explicit Devices(std::vector<std::shared_ptr<core::Device>> entries)
      : entries_(std::move(entries)) {}

  [[nodiscard]] int size() const { return static_cast<int>(entries_.size()); }
  [[nodiscard]] const DeviceInfo& info(int index) const;
  /// `count` entries from `first`.
  [[nodiscard]] Devices slice(int first, int count) const;
  /// Host memory that these devices read without a further copy: see Residence::pinned. It keeps
  /// them open. Call it, and release the result, on any thread. Throws OutOfMemory.
  [[nodiscard]] std::shared_ptr<std::byte> allocate_pinned(std::int64_t bytes) const;
  /// For the library's own use.
  [[nodiscard]] const std::vector<std::shared_ptr<core::Device>>& entries() const {
    return entries_;
  }

 private:
  std::vector<std::shared_ptr<core::Device>> entries_;
};

/// Opens a list such as "cuda:0,cuda:1" or "cpu:0,cpu:1", a replica's stages adjacent. A name may
/// repeat: those entries share the device. All entries are of one kind.
[[nodiscard]] Devices open_devices(const std::string& list, const DeviceOptions& options = {});

/// The list to use when the user names none: the usable GPUs, else the CPU. With `count` above 0
/// it has that many entries, and neighbours share a GPU when there are too few. A GPU that is
/// present but unusable is reported to `on_warning`.
[[nodiscard]] std::string default_devices(int count = 0, const WarningHandler& on_warning = {});

}  // namespace millrace
