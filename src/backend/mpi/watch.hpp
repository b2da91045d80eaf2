#pragma once

#include <array>
#include <chrono>
#include <list>
#include <map>

#include <millrace/processes.hpp>

#include "backend/mpi/session.hpp"

namespace millrace::mpi {

using Clock = std::chrono::steady_clock;

/// How much joint work this process has announced, by channel.
using Announced = std::map<int, std::int64_t>;

/// Notices that a job cannot go on. The ranks form a ring: each sends heartbeats to the next and
/// watches the one before, so the cost does not grow with their number. Whoever notices a failure
/// tells all. It belongs to the polling thread.
class Watch {
 public:
  Watch(const Session& session, double timeout_seconds, core::Arrivals& arrivals);

  /// The longest that may pass between two calls of `patrol`.
  [[nodiscard]] Clock::duration interval() const;
  /// Sends and reads what is due. It has told the others of a failure that it found itself.
  [[nodiscard]] std::optional<ProcessFailure> patrol(const Announced& announced);
  /// Tells the next rank that this one will announce no more on the channel.
  void close_channel(int channel, std::int64_t announced);
  /// See core::Peers.
  void set_roles(const std::vector<std::string>& roles);
  /// Waits briefly for the messages to leave, since the process may end next.
  void raise_alarm(const ProcessFailure& failure);
  /// Starts, or goes on with, leaving the ring. True once all ranks have come this far.
  [[nodiscard]] bool leave();

 private:
  enum class Kind : std::uint8_t { heartbeat, closed, alarm, farewell };

  struct Note {
    Kind kind = Kind::heartbeat;
    int number = 0;  ///< The channel, or the alarm's status.
    std::int64_t announced = 0;
    std::array<char, 496> text{};
  };

  struct Outgoing {
    Note note;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  void send(int rank, const Note& note);
  bool all_sent();
  void take_census();
  std::optional<ProcessFailure> read_notes();
  [[nodiscard]] std::string diagnose(const Announced& announced, double elapsed);

  MPI_Comm control_;
  core::Place place_;
  int next_;
  int previous_;
  std::string previous_name_;  ///< "rank 1", with its role if it has one.
  double timeout_;
  std::list<Outgoing> outgoing_;
  Announced closed_before_;  ///< The channels that the rank before has closed.

  Clock::time_point patrolled_ = Clock::now();
  Clock::time_point next_heartbeat_ = Clock::now();
  double silent_seconds_ = 0;
  double deserted_seconds_ = 0;

  /// Each field of the answer is the least of all ranks'.
  struct Census {
    std::int64_t first_missing = 0;  ///< See core::Arrivals.
    std::int64_t leaving = 0;
  };

  core::Arrivals& arrivals_;
  MPI_Request census_ = MPI_REQUEST_NULL;
  Census own_;
  Census answer_;
  bool leaving_ = false;
  bool all_leaving_ = false;
  bool said_farewell_ = false;
  bool heard_farewell_ = false;
};

}  // namespace millrace::mpi
