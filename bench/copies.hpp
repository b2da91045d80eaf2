#pragma once

#include "bench/target.hpp"

namespace millrace::bench {

/// Null stands for pinned host memory. One end is the target's device.
struct Route {
  core::Device* from = nullptr;
  core::Device* to = nullptr;
};

/// Checks a copy of a multiple of 8 bytes, then times it. It has no ceiling yet.
[[nodiscard]] Measurement measure_copy(Target& target, const Route& route, std::int64_t bytes);

/// A buffer on a device, with a stream and a pinned twin through which to write and read it.
class Staged {
 public:
  Staged(core::Device& device, std::int64_t bytes, core::StreamRole role);

  [[nodiscard]] core::Device& device() const { return *device_; }
  [[nodiscard]] core::Stream& stream() const { return *stream_; }
  [[nodiscard]] std::byte* data() const { return memory_.get(); }
  template <typename T = std::byte>
  [[nodiscard]] T* host() const {
    return reinterpret_cast<T*>(pinned_.get());
  }

  /// Copy between the twins, and wait.
  void upload() const;
  void download() const;

 private:
  core::Device* device_;
  std::int64_t bytes_;
  core::Memory memory_;
  core::Memory pinned_;  ///< Starts as zeros.
  std::unique_ptr<core::Stream> stream_;
};

}  // namespace millrace::bench
