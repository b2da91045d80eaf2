#include "cli/interrupt.hpp"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <ctime>

namespace millrace::cli {
namespace {

/// Faster than a hand. `timeout` signals its child and then its whole group within this time.
constexpr std::int64_t kEchoMilliseconds = 20;

std::atomic<int> noted_signal = 0;
std::atomic<pid_t> first_sender = 0;
std::atomic<std::int64_t> first_millisecond = 0;  ///< Set last: 0 until the other two are.

std::int64_t milliseconds_now() {
  timespec now{};
  ::clock_gettime(CLOCK_MONOTONIC, &now);
  return std::int64_t{now.tv_sec} * 1000 + now.tv_nsec / 1'000'000 + 1;
}

/// One request can arrive twice: a batch system or a terminal signals every process of the job, and
/// the launcher among them passes its own signal on.
bool is_echo(int signal, pid_t sender) {
  if (first_millisecond == 0) {
    return signal == noted_signal;  // Another thread is noting the first at this moment.
  }
  const bool passed_on = signal != SIGINT && sender == ::getppid() && sender != first_sender;
  return passed_on ||
         (signal == noted_signal && milliseconds_now() - first_millisecond < kEchoMilliseconds);
}

void note_signal(int signal, siginfo_t* info, void* /*context*/) {
  int none = 0;
  if (noted_signal.compare_exchange_strong(none, signal)) {
    first_sender = info->si_pid;
    first_millisecond = milliseconds_now();
  } else if ((signal == SIGINT || signal == SIGTERM) && !is_echo(signal, info->si_pid)) {
    std::_Exit(128 + signal);
  }
}

void catch_signal(int signal) {
  struct sigaction action {};
  action.sa_sigaction = note_signal;
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  ::sigfillset(&action.sa_mask);
  ::sigaction(signal, &action, nullptr);
}

}  // namespace

void catch_interrupts() {
  catch_signal(SIGINT);
  catch_signal(SIGTERM);
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file sizes then fails the write, with a message.
}

void catch_stop_requests() {
  for (const int signal : {SIGUSR1, SIGUSR2, SIGXCPU}) {
    catch_signal(signal);
  }
  struct sigaction hangup {};
  if (::sigaction(SIGHUP, nullptr, &hangup) == 0 && hangup.sa_handler != SIG_IGN) {  // Not nohup.
    catch_signal(SIGHUP);
  }
  std::signal(SIGPIPE, SIG_IGN);  // A reader of the progress or the log that leaves ends nothing.
}

int noted_interrupt() {
  return noted_signal;
}

void stop_if_interrupted() {
  if (const int signal = noted_signal; signal != 0) {
    throw Interrupted(signal);
  }
}

}  // namespace millrace::cli
