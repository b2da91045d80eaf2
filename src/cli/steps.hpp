#pragma once

// The loop that `train`, `bench` and `sweep` share.

#include <cstdint>
#include <deque>
#include <functional>
#include <vector>

#include <millrace/data.hpp>
#include <millrace/trainer.hpp>

#include "cli/interrupt.hpp"
#include "cli/job.hpp"

namespace millrace::cli {

/// One entry for each step.
struct StepLog {
  std::vector<double> losses;                ///< Of an ensemble, the members' mean.
  std::vector<std::vector<double>> members;  ///< The losses of each model.
  /// From the end of the step before. Steps overlap, so only their ends can be told apart.
  std::vector<double> seconds;
};

/// Of the last few steps: one batch's loss is too noisy to follow by eye.
double recent_mean(const std::vector<double>& losses);

/// Queued behind an ensemble's step before it is waited for. The ensemble takes no more, so that
/// wait keeps no member from being fed.
inline constexpr std::int64_t kStepsBehind = 2;

/// Waits for a step only after later ones are enqueued, so that the devices never run dry.
class Stepper {
 public:
  /// Is given a result for each model, and the step's time.
  using OnEnd = std::function<void(const std::vector<StepResult>&, double)>;

  Stepper(Trainer& trainer, Progress& progress);
  Stepper(Ensemble& ensemble, Progress& progress);

  void on_end(OnEnd callback) { on_end_ = std::move(callback); }
  /// These two throw NumericError.
  void step(const Batch& batch);
  void drain();
  /// Whether the devices have nothing left to do.
  [[nodiscard]] bool is_idle() const;
  /// Leaves the time since `drain` out of the next step's.
  void restart_clock() { since_last_end_ = {}; }

  [[nodiscard]] const StepLog& log() const { return log_; }

 private:
  void record_oldest();

  std::function<std::vector<StepResult>(const Batch&)> enqueue_;
  std::int64_t behind_;
  std::int64_t rows_;
  Progress& progress_;
  OnEnd on_end_;
  std::deque<std::vector<StepResult>> enqueued_;
  Stopwatch since_last_end_;
  StepLog log_;
};

/// Trains and waits for the end. Throws NumericError and Interrupted.
template <typename Models>
StepLog run_steps(Models& models, Loader& loader, std::int64_t steps, Progress& progress) {
  Stepper stepper(models, progress);
  for (std::int64_t i = 0; i < steps; ++i) {
    stop_if_interrupted();
    stepper.step(loader.next());
  }
  stepper.drain();
  models.synchronize();
  return stepper.log();
}

struct Timing {
  std::vector<double> seconds;   ///< Of each timed step, by device events.
  std::vector<Timeline> latest;  ///< The last of those steps.

  [[nodiscard]] double median() const;
};

/// Trains for `warmup` steps, then times `steps` more.
Timing time_steps(Job& job, std::int64_t warmup, std::int64_t steps, Console& console);

}  // namespace millrace::cli
