#pragma once

#include <cstdint>
#include <future>
#include <string>
#include <vector>

#include <millrace/processes.hpp>

#include "cli/console.hpp"

namespace millrace::cli {

/// Makes all ranks see an interrupt at the same step, also one that reached only some of them. Both
/// calls are joint, and give the signal of the lowest rank that has one, or 0.
class StopVote {
 public:
  explicit StopVote(Processes processes) : processes_(std::move(processes)) {}

  /// In place of a signal.
  static constexpr int kBadData = 255;
  void report_bad_data() { bad_data_ = true; }

  /// Before each step. Ballots travel on another thread and are counted some steps later, when they
  /// have long arrived, so no rank waits for another.
  int before_step();
  /// Waits for all ranks. Other joint calls of Processes may follow it, until `before_step`.
  int now();

 private:
  [[nodiscard]] std::string ballot();
  int count(const std::vector<std::string>& ballots);

  Processes processes_;
  std::future<std::vector<std::string>> travelling_;
  std::int64_t stride_ = 1;  ///< Steps between votes. Rank 0 proposes it from its clock.
  std::int64_t steps_since_vote_ = 0;
  Stopwatch since_vote_;
  bool bad_data_ = false;
};

}  // namespace millrace::cli
