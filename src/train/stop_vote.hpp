#pragma once

#include <cstdint>
#include <future>
#include <string>
#include <vector>

#include <millrace/processes.hpp>

#include "support/stopwatch.hpp"

namespace millrace::training {

/// Makes all ranks stop at the same step, also when only some of them have a reason to. Both calls
/// are joint. They take this rank's reason, from 1 to 255 or 0 for none, and give that of the
/// lowest rank that has one.
class StopVote {
 public:
  explicit StopVote(Processes processes) : processes_(std::move(processes)) {}

  /// Before each step. Ballots travel on another thread and are counted some steps later, when they
  /// have long arrived, so no rank waits for another.
  int before_step(int reason);
  /// Waits for all ranks. Other joint calls of Processes may follow it, until `before_step`.
  int now(int reason);

 private:
  [[nodiscard]] std::string ballot(int reason);
  int count(const std::vector<std::string>& ballots);

  Processes processes_;
  std::future<std::vector<std::string>> travelling_;
  std::int64_t stride_ = 1;  ///< Steps between votes. Rank 0 proposes it from its clock.
  std::int64_t steps_since_vote_ = 0;
  support::Stopwatch since_vote_;
};

}  // namespace millrace::training
