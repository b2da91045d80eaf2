#pragma once

#include <millrace/data.hpp>

#include "cli/steps.hpp"

namespace millrace::cli {

/// Takes batches from a loader, and measures how long the devices stand idle for want of one.
class DataWait {
 public:
  DataWait(const Job& job, Console& console);

  /// Warns once if the waits come to more than 5% of the steps' time.
  const Batch& next(Loader& loader, const Stepper& stepper);
  [[nodiscard]] double seconds() const { return waited_; }

 private:
  void judge(const StepLog& log);

  int workers_;
  int cores_;
  WarningHandler warn_;  ///< Empty once it has been used.
  double waited_ = 0;
  double trained_ = 0;  ///< The time of the first `counted_` steps.
  std::size_t counted_ = 0;
};

}  // namespace millrace::cli
