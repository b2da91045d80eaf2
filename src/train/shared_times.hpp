#pragma once

#include <functional>
#include <vector>

#include <millrace/processes.hpp>

namespace millrace::training {

/// What each process has measured on a clock of its own, and how those clocks relate.
struct SharedTimes {
  std::vector<std::vector<double>> values;  ///< By rank, as are the offsets.
  std::vector<double> offsets;              ///< Added to a rank's time, it gives rank 0's.
  double aligned_at = 0;                    ///< On rank 0's clock.
  double error = 0;                         ///< The most by which an offset was wrong then.

  /// The same for an earlier time, since which the clocks may have drifted apart.
  [[nodiscard]] double error_at(double time) const;
};

/// Joint. Gathers the processes' values, and aligns their clocks, which `now` reads.
///
/// No process leaves an all-gather before the last has entered it, so there is an instant at which
/// all are inside. Reading the clock before and after bounds each offset from both sides, whatever
/// the network's delays are. The tightest bounds of several rounds are kept.
SharedTimes share_times(const Processes& processes, const std::vector<double>& own,
                        const std::function<double()>& now);

}  // namespace millrace::training
