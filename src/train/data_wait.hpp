#pragma once

#include "train/stepper.hpp"

namespace millrace::training {

/// Takes batches from a loader, and measures how long the devices stand idle for want of one.
class DataWait {
 public:
  /// `options` are the loader's, as `fitted_loader` gives them. The process has `cores` cores.
  DataWait(const LoaderOptions& options, int cores);

  /// Warns once if the waits come to more than 5% of the steps' time.
  const Batch& next(Loader& loader, const Stepper& stepper);
  [[nodiscard]] double seconds() const { return waited_; }

 private:
  void judge(const std::vector<double>& step_seconds);

  int workers_;
  int cores_;
  WarningHandler warn_;  ///< Empty once it has been used.
  double waited_ = 0;
  double trained_ = 0;  ///< The time of the first `counted_` steps.
  std::size_t counted_ = 0;
};

}  // namespace millrace::training
