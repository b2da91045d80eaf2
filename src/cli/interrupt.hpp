#pragma once

#include <stdexcept>
#include <string>

namespace millrace::cli {

class Interrupted : public std::runtime_error {
 public:
  explicit Interrupted(int signal, const std::string& message = "interrupted")
      : std::runtime_error(message), signal_(signal) {}

  [[nodiscard]] int exit_status() const { return 128 + signal_; }

 private:
  int signal_;
};

/// From now on SIGINT and SIGTERM are only noted, so that work ends between steps and a save is
/// never cut short. A second one ends the process at once.
void catch_interrupts();
/// The same for a closed terminal, a limit on CPU time, SIGUSR1 and SIGUSR2, but none of those ends
/// the process at once. mpirun passes the last two on and waits, while it follows SIGINT and
/// SIGTERM with SIGKILL within a second, which is too soon for a large checkpoint.
void catch_stop_requests();

/// The first signal that was noted, or 0.
[[nodiscard]] int noted_interrupt();
/// Throws Interrupted if one was noted.
void stop_if_interrupted();

}  // namespace millrace::cli
