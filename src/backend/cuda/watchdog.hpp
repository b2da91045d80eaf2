#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>

#include "backend/cuda/context.hpp"
#include "core/device.hpp"

namespace millrace::cuda {

/// Keeps one GPU's failure from hanging the others. NCCL's kernels wait for their peers for ever,
/// and the host may be blocked behind them in any call, even a launch. So a thread of its own looks
/// for failures and aborts the communicators. Work that was queued behind an aborted collective
/// then runs on wrong values, so from that moment every wait throws. GPUs that are opened together
/// share one watchdog.
class Watchdog {
 public:
  /// Its methods are called with the lock held.
  class Subject {
   public:
    /// Throws DeviceError if it has failed. `seconds` have passed since the last call.
    virtual void inspect(double seconds) = 0;
    /// Ends the work that waits for other ranks.
    virtual void abort() noexcept {}

   protected:
    ~Subject() = default;
  };

  explicit Watchdog(DeviceOptions options) : options_(std::move(options)) {}

  /// The thread starts with the first subject, which is on this GPU.
  void watch(Subject& subject, const Context& context);
  void forget(Subject& subject);

  /// To be held around NCCL's calls, since an abort is safe only while no thread is inside NCCL.
  [[nodiscard]] std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }
  /// Aborts all subjects, unless an earlier failure has. Call it without the lock.
  void fail(const std::string& cause);
  /// Throws the first failure as a DeviceError.
  void require_healthy() const;

 private:
  void patrol(const std::stop_token& stop);

  const DeviceOptions options_;
  std::mutex mutex_;
  std::set<Subject*> subjects_;
  std::optional<Context> context_;
  std::string cause_;  ///< Set once, before the flag.
  std::atomic<bool> failed_ = false;
  std::jthread thread_;  ///< Last, so that it stops first.
};

}  // namespace millrace::cuda
