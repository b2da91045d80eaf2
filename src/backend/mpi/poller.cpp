#include "backend/mpi/poller.hpp"

#include <algorithm>
#include <utility>

#include "support/text.hpp"

namespace millrace::mpi {
namespace {

using std::chrono::microseconds;

// While operations are open the sleeps grow from the first to the second, so that a quick answer is
// seen at once and a long wait for a slower rank costs little.
constexpr microseconds kShortestSleep(20);
constexpr microseconds kLongestSleep(1000);
/// A test that takes longer than this has moved data, and more is likely to be ready.
constexpr microseconds kBusyTest(15);

Clock::duration thread_time() {
  timespec now{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

}  // namespace

std::chrono::duration<double> Poller::timeout() const {
  return std::chrono::duration<double>(options_.timeout_seconds);
}

void Poller::enter(Phase phase) {
  const std::lock_guard lock(mutex_);
  phase_ = phase;
  changed_.notify_all();
}

void Poller::fail(const ProcessFailure& failure, bool tell_handler) {
  std::unique_lock lock(mutex_);
  if (std::exchange(failing_, true)) {
    return;
  }
  lock.unlock();
  std::exception_ptr error = std::make_exception_ptr(DeviceError(failure.message));
  try {
    if (tell_handler && options_.on_failure) {
      options_.on_failure(failure);
    }
  } catch (...) {
    error = std::current_exception();
  }
  lock.lock();
  failure_ = error;
}

void Poller::serve(std::optional<int> communicator) {
  try {
    session_ = open_session(communicator);
    watch_.emplace(session_, options_.timeout_seconds, *arrivals_);
    enter(Phase::working);
    if (const std::optional<ProcessFailure> failure = work()) {
      fail(*failure, true);
    }
  } catch (const std::exception& error) {
    if (watch_) {
      const ProcessFailure failure{fmt::format("rank {}: {}", session_.place.index, error.what())};
      watch_->raise_alarm(failure);
      fail(failure, true);
    } else {
      const std::lock_guard lock(mutex_);
      failure_ = std::current_exception();
    }
  }
  const std::lock_guard lock(mutex_);
  running_.splice(running_.end(), waiting_);
  for (Operation& operation : running_) {
    operation.done.set_exception(failure_);
  }
  phase_ = Phase::ended;
  changed_.notify_all();
}

bool Poller::advance() {
  bool ended = false;
  for (auto operation = running_.begin(); operation != running_.end();) {
    if (operation->start) {
      operation->requests = std::exchange(operation->start, {})(session_);
    }
    if (test_all(operation->requests)) {
      operation->done.set_value();
      operation = running_.erase(operation);
      ended = true;
    } else {
      ++operation;
    }
  }
  return ended;
}

std::optional<ProcessFailure> Poller::work() {
  Watch& watch = watch_.value();
  Clock::duration sleep{};
  Clock::time_point next_patrol = Clock::now();
  for (bool leaving = false;;) {
    std::unique_lock lock(mutex_);
    const bool asked = changed_.wait_for(lock, sleep, [&] {
      return !waiting_.empty() || abandoned_ || failure_ || leaving_ != leaving;
    });
    if (failure_) {
      return std::nullopt;  // The others came after this process had given up on them.
    }
    running_.splice(running_.end(), waiting_);
    leaving = leaving_;
    const bool patrols = leaving || Clock::now() >= next_patrol;
    const Announced announced = patrols ? announced_ : Announced{};
    const std::optional<ProcessFailure> abandoned = abandoned_;
    for (const int channel : std::exchange(closed_, {})) {
      watch.close_channel(channel, announced_[channel]);
    }
    if (!new_roles_.empty()) {
      watch.set_roles(std::exchange(new_roles_, {}));
    }
    lock.unlock();

    if (abandoned) {
      watch.raise_alarm(*abandoned);
      fail(*abandoned, false);
      return std::nullopt;
    }
    if (patrols) {
      if (std::optional<ProcessFailure> failure = watch.patrol(announced)) {
        return failure;
      }
      next_patrol = Clock::now() + watch.interval();
    }
    if (leaving && watch.leave()) {
      enter(Phase::closing);
      close_session(session_);
      return std::nullopt;
    }
    const Clock::duration before = thread_time();
    const bool moved = advance() || asked || thread_time() - before > kBusyTest;
    if (running_.empty()) {
      sleep = leaving ? watch.interval() / 20 : next_patrol - Clock::now();
    } else {
      sleep = moved ? microseconds(0)
                    : std::clamp<Clock::duration>(sleep * 3 / 2, kShortestSleep, kLongestSleep);
    }
  }
}

core::Place Poller::await_start() {
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, timeout(), [&] { return phase_ != Phase::opening; })) {
    lock.unlock();
    fail({fmt::format("not all ranks have started within {} s: one is missing or cannot be "
                      "reached; look at the launcher's output, or raise the timeout",
                      options_.timeout_seconds)},
         true);
    lock.lock();
  }
  if (failure_) {
    std::rethrow_exception(failure_);
  }
  return session_.place;
}

bool Poller::stop() {
  std::unique_lock lock(mutex_);
  if (phase_ == Phase::opening) {
    return false;
  }
  leaving_ = true;
  changed_.notify_all();
  changed_.wait(lock, [&] { return phase_ >= Phase::closing; });
  if (changed_.wait_for(lock, timeout(), [&] { return phase_ == Phase::ended; })) {
    return true;
  }
  lock.unlock();
  fail({fmt::format("MPI has not shut down within {} s: a rank died or was stopped after its work "
                    "was done",
                    options_.timeout_seconds)},
       true);
  return false;
}

void Poller::run(Start start) {
  std::unique_lock lock(mutex_);
  if (failure_) {
    std::rethrow_exception(failure_);
  }
  std::future<void> done = waiting_.emplace_back(Operation{std::move(start)}).done.get_future();
  lock.unlock();
  changed_.notify_all();
  done.get();
}

void Poller::require_alive() {
  const std::lock_guard lock(mutex_);
  if (failure_) {
    std::rethrow_exception(failure_);
  }
}

void Poller::announce(int channel) {
  require_alive();
  const std::lock_guard lock(mutex_);
  ++announced_[channel];
}

void Poller::close_channel(int channel) {
  const std::lock_guard lock(mutex_);
  closed_.push_back(channel);
}

void Poller::set_roles(std::vector<std::string> roles) {
  const std::lock_guard lock(mutex_);
  new_roles_ = std::move(roles);
}

void Poller::abandon(ProcessFailure failure) {
  std::unique_lock lock(mutex_);
  if (failing_) {
    return;  // Also when the handler calls this.
  }
  abandoned_ = std::move(failure);
  changed_.notify_all();
  changed_.wait(lock, [&] { return phase_ == Phase::ended; });
}

}  // namespace millrace::mpi
