#pragma once

// What the runtime and the backends need from the other processes of a job. Once the job has
// failed, calls that wait throw DeviceError.

#include <mutex>
#include <set>
#include <string_view>
#include <vector>

#include "core/device.hpp"

namespace millrace::core {

/// One of the `count` processes that have something in common.
struct Place {
  int index = 0;
  int count = 1;
};

/// What a process shares with the others on its host.
struct Locality {
  std::string host_name;  ///< Tells hosts apart even where they have one name.
  Place host;
  Place cores;                    ///< Among those with its affinity mask.
  std::vector<std::string> gpus;  ///< The UUIDs of the GPUs that it takes by default.
  /// Whether a cgroup or a container hides the GPUs of another process on the host from it.
  bool gpus_isolated = false;
};

/// Which collectives and messages the processes have entered. That tells one that has stalled from
/// one that waits for a slow process. The job issues them in one order, and every process counts
/// them all, so they number them alike. Any thread may call it.
class Arrivals {
 public:
  /// The number of the next collective.
  [[nodiscard]] std::int64_t expect();
  /// Counts some in which this process has no part.
  void skip(std::int64_t count);
  /// This process has entered it, or never will. It may be repeated.
  void arrive(std::int64_t collective);
  /// The first that this process has not entered.
  [[nodiscard]] std::int64_t first_missing() const;
  /// The least `first_missing` of all processes, as lately as it is known.
  void set_first_missing_anywhere(std::int64_t collective);
  [[nodiscard]] bool all_arrived(std::int64_t collective) const;

 private:
  mutable std::mutex mutex_;
  std::int64_t next_ = 0;
  std::set<std::int64_t> missing_;
  std::int64_t first_missing_anywhere_ = 0;
};

/// A line between all processes, on which exchanges have an order of their own.
class Channel : public Interface {
 public:
  /// Notes that this process relies on the others for one more piece of joint work. If one of them
  /// destroys its channel after fewer, the job fails instead of waiting for ever.
  virtual void announce() = 0;
  /// Sends `to[r]` to rank r and fills `from[r]` from it, leaving out empty ones. Waits. Any one
  /// thread at a time may call it.
  virtual void all_to_all(std::span<const std::span<const std::byte>> to,
                          std::span<const std::span<std::byte>> from) = 0;
};

class Peers : public Interface {
 public:
  [[nodiscard]] virtual Place place() const = 0;
  /// See ProcessExchange.
  virtual void all_gather(std::span<const std::byte> own, std::span<std::byte> all) = 0;
  /// All processes open channels in the same order. Null if only `all_gather` is to be had.
  [[nodiscard]] virtual std::unique_ptr<Channel> open_channel() { return nullptr; }
  /// The channel of the thread that calls `all_gather`. Null if only that is to be had.
  [[nodiscard]] virtual Channel* host_channel() { return nullptr; }
  /// What each rank does, such as "stage 1 of replica 0", for the message if it is lost.
  virtual void set_roles(const std::vector<std::string>& /*roles*/) {}
  virtual void abandon(const std::string& /*reason*/, int /*status*/) {}
  /// Throws DeviceError if the job is known to have failed. Any thread may call it.
  virtual void require_alive() {}

  /// `all_gather` for bytes of any length.
  [[nodiscard]] std::vector<std::string> gather(std::string_view own);

  /// Like `gather`, but only rank 0 gets the bytes.
  [[nodiscard]] std::vector<std::string> collect(std::string_view own);

  Locality locality;
  std::shared_ptr<Arrivals> arrivals = std::make_shared<Arrivals>();
};

/// Some of a job's processes, with these ranks, as a group of their own. The job is divided into
/// such groups, and all of them make the same joint calls at the same time.
[[nodiscard]] std::unique_ptr<Peers> make_subgroup(Peers& job, std::vector<int> ranks);

}  // namespace millrace::core
