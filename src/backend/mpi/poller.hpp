#pragma once

#include <condition_variable>
#include <functional>
#include <future>
#include <mutex>
#include <vector>

#include "backend/mpi/watch.hpp"

namespace millrace::mpi {

/// The one thread that calls MPI, and what other threads ask of it. Blocking MPI calls spin, so it
/// starts non-blocking ones and tests them between sleeps.
class Poller {
 public:
  /// Starts non-blocking calls on the polling thread.
  using Start = std::function<std::vector<MPI_Request>(const Session&)>;

  Poller(ProcessOptions options, std::shared_ptr<core::Arrivals> arrivals)
      : options_(std::move(options)), arrivals_(std::move(arrivals)) {}

  /// The thread's body.
  void serve(std::optional<int> communicator);

  /// Waits for the session to open. Throws if it failed to, or did not within the timeout.
  core::Place await_start();
  /// Waits for the other processes to do the same. False if the thread is stuck inside MPI.
  [[nodiscard]] bool stop();

  /// Waits for the requests.
  void run(Start start);
  /// Throws the job's failure, if it has one.
  void require_alive();
  void announce(int channel);
  void close_channel(int channel);
  void set_roles(std::vector<std::string> roles);
  /// Fails the job, and waits until the other processes have been told.
  void abandon(ProcessFailure failure);

 private:
  enum class Phase : std::uint8_t { opening, working, closing, ended };

  struct Operation {
    Start start;
    std::vector<MPI_Request> requests;
    std::promise<void> done;
  };

  /// Until all have left, or the job has failed. Returns a failure that the handler must hear of.
  std::optional<ProcessFailure> work();
  /// Returns whether an operation ended.
  bool advance();
  void enter(Phase phase);
  /// Calls the handler, once, and from then on operations throw.
  void fail(const ProcessFailure& failure, bool tell_handler);
  [[nodiscard]] std::chrono::duration<double> timeout() const;

  const ProcessOptions options_;
  const std::shared_ptr<core::Arrivals> arrivals_;

  // Only the polling thread uses these. The watch outlives a failure, as MPI may hold its notes.
  Session session_;
  std::optional<Watch> watch_;
  std::list<Operation> running_;

  std::mutex mutex_;  ///< Guards the rest.
  std::condition_variable changed_;
  Phase phase_ = Phase::opening;
  std::list<Operation> waiting_;
  Announced announced_;
  std::vector<int> closed_;
  std::vector<std::string> new_roles_;
  bool leaving_ = false;
  std::optional<ProcessFailure> abandoned_;
  bool failing_ = false;
  std::exception_ptr failure_;
};

}  // namespace millrace::mpi
