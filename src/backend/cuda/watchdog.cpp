#include "backend/cuda/watchdog.hpp"

#include <algorithm>
#include <chrono>

namespace millrace::cuda {

void Watchdog::watch(Subject& subject, const Context& context) {
  const std::lock_guard guard(mutex_);
  if (!context_) {
    thread_ = std::jthread([this](const std::stop_token& stop) { patrol(stop); });
    context_ = context;
  }
  subjects_.insert(&subject);
}

void Watchdog::forget(Subject& subject) {
  const std::lock_guard guard(mutex_);
  subjects_.erase(&subject);
}

void Watchdog::fail(const std::string& cause) {
  const std::lock_guard guard(mutex_);
  if (failed_) {
    return;
  }
  cause_ = cause;
  failed_ = true;
  if (options_.on_failure) {
    options_.on_failure(cause);
  }
  // As one group, because an abort waits for its GPU, where another communicator may be stuck.
  const Context::Scope scope(context_.value(), std::nothrow);
  const bool grouped = ncclGroupStart() == ncclSuccess;
  for (Subject* subject : subjects_) {
    subject->abort();
  }
  if (grouped) {
    tolerate(ncclGroupEnd());
  }
}

void Watchdog::require_healthy() const {
  if (failed_) {
    throw DeviceError(cause_);
  }
}

void Watchdog::patrol(const std::stop_token& stop) {
  // Otherwise a query from this thread would spoil a capture of the embedding program's.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  tolerate(cudaThreadExchangeStreamCaptureMode(&mode));

  // Time is counted in intervals, so that the hours of a suspended job are not taken for a stall.
  const std::chrono::duration<double> interval(std::min(options_.timeout_seconds / 20, 0.1));
  std::condition_variable_any never;
  try {
    std::unique_lock guard(mutex_);
    while (
        !never.wait_for(guard, stop, interval, [&] { return failed_ || stop.stop_requested(); })) {
      for (Subject* subject : subjects_) {
        subject->inspect(interval.count());
      }
    }
  } catch (const std::exception& error) {
    fail(error.what());
  }
}

}  // namespace millrace::cuda
