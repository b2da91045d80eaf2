#pragma once

// What the loops that train, score and time share.

#include <deque>

#include <millrace/training.hpp>

#include "support/stopwatch.hpp"

namespace millrace::training {

/// The caller's options, with what follows from the trainers filled in. `processes` share the rows.
LoaderOptions fitted_loader(LoaderOptions options, Members members, Purpose purpose,
                            const Processes& processes);

/// Prepares to score or classify, and returns the processes that do so: the job's if the caller
/// says that all take part or if a replica spans them, else this one alone. Joint among those.
Processes start_evaluating(Members members, bool joint);

/// The next batch. Joint: if one process cannot read its part, all throw.
const Batch& next_together(Loader& loader, const Processes& processes);

/// Joint. Throws unless all processes would read the same rows in the same order.
void require_same_loading(Members members, const Dataset& data, const LoaderOptions& options);

/// Waits for a step only after later ones are enqueued, so that the devices never run dry.
class Stepper {
 public:
  /// Is given a result for each member, once the step is in `history()`.
  using OnEnd = std::function<void(const std::vector<StepResult>&)>;

  Stepper(Members members, OnEnd on_end);

  /// These two throw NumericError.
  void step(const Batch& batch);
  void drain();
  /// Whether the devices have nothing left to do.
  [[nodiscard]] bool is_idle() const;
  /// Leaves the time since `drain` out of the next step's.
  void restart_clock() { since_last_end_ = {}; }

  /// The losses and times of the steps that have ended.
  [[nodiscard]] const TrainingResult& history() const { return history_; }
  /// After those steps, in a run of `steps` of which `resumed_steps` came before them.
  [[nodiscard]] Progress progress(std::int64_t steps, std::int64_t resumed_steps = 0) const;

 private:
  void record_oldest();

  Members members_;
  OnEnd on_end_;
  std::deque<std::vector<StepResult>> enqueued_;
  support::Stopwatch since_start_;
  support::Stopwatch since_last_end_;
  TrainingResult history_;
};

}  // namespace millrace::training
