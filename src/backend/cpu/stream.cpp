#include "backend/cpu/stream.hpp"

#include <cstring>
#include <system_error>

#include "backend/cpu/host.hpp"
#include "support/text.hpp"

namespace millrace::cpu {

void Marker::reach(std::exception_ptr failure) {
  {
    const std::lock_guard lock(mutex_);
    reached_ = true;
    time_ = Clock::now();
    failure_ = std::move(failure);
  }
  changed_.notify_all();
}

bool Marker::reached() {
  const std::lock_guard lock(mutex_);
  if (failure_) {
    std::rethrow_exception(failure_);
  }
  return reached_;
}

Marker::Clock::time_point Marker::await() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return reached_; });
  if (failure_) {
    std::rethrow_exception(failure_);
  }
  return time_;
}

bool Marker::passed() {
  const std::lock_guard lock(mutex_);
  return reached_ && !failure_;
}

double Event::seconds_since(core::Event& earlier) {
  const auto start = dynamic_cast<Event&>(earlier).latest()->await();
  return std::chrono::duration<double>(latest()->await() - start).count();
}

const std::shared_ptr<Marker>& Event::latest() const {
  if (!latest_) {
    support::fail<DeviceError>("an event was used before it was recorded; record it first");
  }
  return latest_;
}

Stream::Stream(std::string device_name, const std::vector<int>& cores)
    : device_name_(std::move(device_name)) {
  try {
    thread_ = std::thread([this, cores] {
      prepare_thread(cores);
      serve();
    });
  } catch (const std::system_error& error) {
    support::fail<DeviceError>("{} cannot start a thread ({}); use fewer devices or threads",
                               device_name_, error.what());
  }
}

Stream::~Stream() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  filled_.notify_one();
  thread_.join();
}

void Stream::enqueue(std::function<void()> task) {
  push({.task = std::move(task)});
}

std::shared_ptr<Marker> Stream::mark() {
  auto marker = std::make_shared<Marker>();
  push({.marker = marker});
  return marker;
}

void Stream::wait_for(const std::shared_ptr<Marker>& marker) {
  if (!marker->passed()) {
    enqueue([marker] { marker->await(); });
  }
}

void Stream::record(core::Event& event) {
  dynamic_cast<Event&>(event).stand_for(mark());
}

void Stream::wait(core::Event& event) {
  wait_for(dynamic_cast<Event&>(event).latest());
}

void Stream::upload(void* destination, const void* host, std::int64_t bytes) {
  move_bytes(destination, host, bytes);
}

void Stream::download(void* host, const void* source, std::int64_t bytes) {
  move_bytes(host, source, bytes);
}

void Stream::copy(core::Device& /*to*/, void* destination, core::Device& /*from*/,
                  const void* source, std::int64_t bytes) {
  move_bytes(destination, source, bytes);
}

void Stream::fill_zero(void* destination, std::int64_t bytes) {
  if (bytes > 0) {
    enqueue([=] { std::memset(destination, 0, bytes); });
  }
}

std::unique_ptr<core::Graph> Stream::capture(const std::function<void()>& /*enqueue*/) {
  support::fail<DeviceError>("{} cannot capture graphs; enqueue the work directly", device_name_);
}

void Stream::launch(core::Graph& /*graph*/) {
  support::fail<DeviceError>("{} cannot launch graphs; enqueue the work directly", device_name_);
}

void Stream::push(Item item) {
  {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(item));
  }
  filled_.notify_one();
}

void Stream::serve() {
  std::vector<Item> taken;
  while (true) {
    {
      std::unique_lock lock(mutex_);
      filled_.wait(lock, [this] { return closing_ || !queue_.empty(); });
      if (queue_.empty()) {
        return;
      }
      taken.swap(queue_);
    }
    for (const Item& item : taken) {
      run(item);
    }
    taken.clear();
  }
}

void Stream::run(const Item& item) {
  if (item.marker) {
    item.marker->reach(failure_);
    return;
  }
  if (failure_) {
    return;
  }
  try {
    item.task();
  } catch (const DeviceError&) {
    failure_ = std::current_exception();
  } catch (const std::exception& error) {
    failure_ = std::make_exception_ptr(
        DeviceError(fmt::format("work on {} failed: {}", device_name_, error.what())));
  }
}

void Stream::move_bytes(void* destination, const void* source, std::int64_t bytes) {
  if (bytes > 0) {
    enqueue([=] { std::memcpy(destination, source, bytes); });
  }
}

}  // namespace millrace::cpu
