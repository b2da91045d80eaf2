#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <millrace/device.hpp>

namespace millrace::data {

/// Buffers of one size, pinned if there are devices. It never waits for one: whoever holds a
/// buffer may release it only after the next has been taken.
class BufferPool {
 public:
  /// Allocates `count` at once, since pinning memory later can stall behind the devices' work.
  BufferPool(std::optional<Devices> devices, std::int64_t bytes, int count);

  /// A free buffer, else a new one. It returns when its last copy dies, on any thread, and it may
  /// outlive the pool. One thread at a time may call this.
  [[nodiscard]] std::shared_ptr<std::byte> take();
  [[nodiscard]] Residence residence() const {
    return devices_ ? Residence::pinned : Residence::host;
  }

 private:
  struct Entry {
    std::shared_ptr<std::byte> memory;
    std::atomic<bool> taken = false;
  };

  const std::shared_ptr<Entry>& grow();

  std::optional<Devices> devices_;
  std::int64_t bytes_;
  std::vector<std::shared_ptr<Entry>> entries_;
};

}  // namespace millrace::data
