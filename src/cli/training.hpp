#pragma once

// The loop of `train`, with what happens along the way: checkpoints, scores, the log and signals.

#include <functional>

#include "cli/checkpointer.hpp"
#include "cli/data_wait.hpp"
#include "cli/run_log.hpp"
#include "cli/steps.hpp"
#include "cli/stop_vote.hpp"

namespace millrace::cli {

/// All ranks make the same calls.
class Training {
 public:
  /// For a Trainer or an Ensemble, which it sets to the checkpoint that the job resumes, if any.
  /// `steps` is the total.
  template <typename Models>
  Training(const Job& job, Models& models, Loader& loader, std::int64_t steps, Console& console)
      : job_(job),
        loader_(loader),
        steps_(steps),
        console_(console),
        resumed_steps_(
            job.request.resumed
                ? load_checkpoint(models, job.request.resume, {.keep_settings = true}).steps
                : 0),
        progress_(console, "step", steps, loader.batches_per_epoch()),
        stepper_(models, progress_),
        checkpointer_(
            job,
            [&models](const std::string& path, const CheckpointOptions& options) {
              save_checkpoint(models, path, options);
            },
            console),
        log_(job.request.log, console),
        vote_(job.request.processes),
        data_wait_(job, console) {
    prepare();
  }

  /// Trains to the end. `score` gives the scores of the test split, on rank 0. After a signal or a
  /// bad row it saves, and throws Interrupted or DataError.
  void run(const std::function<Json()>& score);
  /// Saves the last checkpoint, and calls `save_weights` even if that cannot be written.
  void finish(const std::function<void()>& save_weights);
  /// Of the latest step.
  void log_scores(const Json& scores);

  [[nodiscard]] std::int64_t resumed_steps() const { return resumed_steps_; }
  [[nodiscard]] const StepLog& log() const { return stepper_.log(); }
  [[nodiscard]] double data_wait_seconds() const { return data_wait_.seconds(); }
  /// Under `--eval-every`, all that were logged, each with its `step`.
  [[nodiscard]] const Json& scores() const { return scores_; }

 private:
  void prepare();
  void take_step();
  void log_step(const std::vector<StepResult>& results, double seconds);
  void pause(const std::function<Json()>& score);
  void stop_on(int signal);
  [[noreturn]] void throw_for(int signal, const char* remark) const;

  const Job& job_;
  Loader& loader_;
  std::int64_t steps_;
  Console& console_;
  std::int64_t resumed_steps_;
  Progress progress_;
  Stepper stepper_;
  Checkpointer checkpointer_;
  RunLog log_;
  StopVote vote_;
  DataWait data_wait_;

  std::int64_t step_ = resumed_steps_;  ///< The steps that are enqueued or done.
  LoaderPosition position_;             ///< After them.
  std::deque<std::int64_t> epochs_;     ///< Of those that have not ended.
  Json scores_ = Json::array();
  Batch latest_batch_;
  std::string bad_data_;  ///< Why this rank has asked the others to stop.
};

}  // namespace millrace::cli
