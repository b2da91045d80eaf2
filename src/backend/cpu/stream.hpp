#pragma once

#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "core/device.hpp"

namespace millrace::cpu {

/// A point in a stream. It is reached even if the stream has failed, so that no waiter hangs.
class Marker {
 public:
  using Clock = std::chrono::steady_clock;

  void reach(std::exception_ptr failure);
  /// Both throw the stream's failure.
  [[nodiscard]] bool reached();
  Clock::time_point await();
  /// Whether the stream has reached this point without a failure.
  [[nodiscard]] bool passed();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool reached_ = false;
  Clock::time_point time_;
  std::exception_ptr failure_;
};

class Event final : public core::Event {
 public:
  bool finished() override { return latest()->reached(); }
  void synchronize() override { latest()->await(); }
  double seconds_since(core::Event& earlier) override;

  void stand_for(std::shared_ptr<Marker> marker) { latest_ = std::move(marker); }
  /// Throws if the event was never recorded.
  [[nodiscard]] const std::shared_ptr<Marker>& latest() const;

 private:
  std::shared_ptr<Marker> latest_;
};

/// A thread and its queue. Once a task has thrown, later ones are dropped, and the failure spreads
/// to every stream that waits for this one.
class Stream final : public core::Stream {
 public:
  /// The thread is bound to `cores` unless that is empty.
  Stream(std::string device_name, const std::vector<int>& cores);
  ~Stream() override;

  void enqueue(std::function<void()> task);
  /// The point after all that has been enqueued.
  [[nodiscard]] std::shared_ptr<Marker> mark();
  void wait_for(const std::shared_ptr<Marker>& marker);

  void record(core::Event& event) override;
  void wait(core::Event& event) override;
  void synchronize() override { mark()->await(); }

  void upload(void* destination, const void* host, std::int64_t bytes) override;
  void download(void* host, const void* source, std::int64_t bytes) override;
  void copy(core::Device& to, void* destination, core::Device& from, const void* source,
            std::int64_t bytes) override;
  void fill_zero(void* destination, std::int64_t bytes) override;
  void run_foreign(std::function<void()> pass) override { enqueue(std::move(pass)); }

  std::unique_ptr<core::Graph> capture(const std::function<void()>& enqueue) override;
  void launch(core::Graph& graph) override;
  void begin_range(const char* /*name*/) override {}
  void end_range() override {}
  void* native_handle() override { return nullptr; }

 private:
  /// Work, or a marker to reach.
  struct Item {
    std::function<void()> task;
    std::shared_ptr<Marker> marker;
  };

  void push(Item item);
  void serve();
  void run(const Item& item);
  void move_bytes(void* destination, const void* source, std::int64_t bytes);

  std::string device_name_;
  std::mutex mutex_;
  std::condition_variable filled_;
  std::vector<Item> queue_;
  bool closing_ = false;
  std::exception_ptr failure_;  ///< Only the stream's thread touches it.
  std::thread thread_;
};

}  // namespace millrace::cpu
