#pragma once

// Training and scoring on a whole data set: all that `millrace train` and `millrace eval` do.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <millrace/data.hpp>
#include <millrace/ensemble.hpp>

namespace millrace {

/// How far a loop has come. Its hook gets one as each step or batch ends.
struct Progress {
  Purpose purpose = Purpose::train;
  std::int64_t step = 0;  ///< Counted from 1. Of an evaluation, the batch.
  std::int64_t steps = 0;
  std::int64_t resumed_steps = 0;  ///< Those that were done before this loop began.
  std::int64_t epoch = 0;          ///< Counted from 1; 0 where epochs are not counted.
  std::int64_t epochs = 0;
  bool ends_epoch = false;
  std::int64_t rows = 0;  ///< This and the next are since the loop began.
  double seconds = 0;
  /// The mean of the last 20 steps, or of all the rows that were scored. NaN without labels.
  double loss = 0;
};

using ProgressHandler = std::function<void(const Progress&)>;

/// Of one model, or of an ensemble's averaged prediction.
struct Scores : Evaluation {
  std::vector<Evaluation> members{};  ///< Each one's own, if it is an ensemble.
};

/// An object with `correct`, `total`, `accuracy`, `top5`, `loss` and an ensemble's `members`.
[[nodiscard]] std::string to_json(const Scores& scores);

struct ScoreOptions {
  LoaderOptions loader{};         ///< The batch, the purpose and the shard are set for you.
  bool keep_outputs = false;      ///< Of all rows, in order.
  ProgressHandler on_progress{};  ///< What it throws ends the scoring.
  /// All processes call `score` and share the rows, and rank 0 gets the result. That is always so
  /// if a replica spans processes. Otherwise it is for rank 0 alone.
  bool joint = false;
};

/// Scores every row once. Rows that the loader skips are left out, with a warning. Throws Error if
/// a loss is not finite. Waits.
[[nodiscard]] Scores score(Members members, const std::shared_ptr<const Dataset>& data,
                           const ScoreOptions& options = {});

/// A file that holds a run's work so far.
struct SavedWork {
  std::int64_t step = 0;
  std::string path{};
  bool is_checkpoint = true;  ///< Otherwise it is the final weights.
  /// An earlier checkpoint that is known not to have diverged, if this one is not known so yet.
  std::string sound_path{};
};

struct TrainingOptions {
  /// The run's length, counted from the start of training also when it is resumed. With both,
  /// whichever ends first; with neither, one epoch.
  std::optional<std::int64_t> steps{};
  std::optional<std::int64_t> epochs{};
  /// Replaces the trainer's rate schedule by a cosine that falls to 0 over that length.
  bool cosine_decay = false;
  LoaderOptions loader{};  ///< The batch, the purpose and the shard are set for you.

  /// The checkpoint to continue from, with the trainer's own settings. If this names `checkpoint`
  /// and that does not exist yet, training starts anew.
  std::string resume{};
  std::string checkpoint{};  ///< Written at the end, also an early one.
  std::int64_t checkpoint_every = 0;
  /// The weights, written at the end; for an ensemble, a file for each member. Without
  /// `checkpoint`, an early end writes a checkpoint beside it.
  std::string save{};
  std::map<std::string, std::string> metadata{};  ///< Of the weights and the checkpoints.
  std::map<std::string, std::string> checkpoint_metadata{};  ///< Of the checkpoints alone.
  std::int64_t eval_every = 0;  ///< The test split is scored at the end, and every so many steps.
  std::string log{};            ///< Gets a line of JSON for each step and each score.

  /// Asked between steps. An answer from 1 to 254, such as a signal's number, in any one process
  /// makes all of them save and stop at the same step.
  std::function<int()> should_stop{};
  /// The rest are called on rank 0, and must not throw.
  ProgressHandler on_progress{};
  std::function<void(std::int64_t step, const Scores&)> on_scores{};  ///< Before the end.
  std::function<void(const SavedWork&)> on_saved{};  ///< Also for the checkpoint that is resumed.
  WarningHandler on_note{};  ///< What a person would want to read. Warnings go to the trainer's.

  /// Makes the schedule begin with this many steps of warm-up. On resuming, a new schedule starts
  /// at the resumed step if this or `cosine_decay` differs from the checkpoint's, or if the rate
  /// does and the checkpoint's cosine has ended. Otherwise the earlier schedule goes on.
  std::int64_t lr_warmup = 0;
  /// Gets the weights whenever the test split's score is the best so far: the highest accuracy, and
  /// among equals the lowest loss. The file stores its score, which a resumed run must beat.
  /// Without `eval_every`, the end of each epoch is scored.
  std::string save_best{};
};

/// Of the weights in TrainingOptions::save_best.
struct BestScore {
  std::int64_t step = 0;
  double accuracy = 0;  ///< 0 for a model without labels.
  double loss = 0;
};

struct TrainingResult {
  std::int64_t steps = 0;  ///< From the start of training.
  std::int64_t resumed_steps = 0;
  int stopped_by = 0;  ///< What `should_stop` answered, if that ended the run.
  /// These three have an entry for each step after the resumed ones.
  std::vector<double> losses{};                      ///< Of an ensemble, the members' mean.
  std::vector<std::vector<double>> member_losses{};  ///< By member, then by step.
  std::vector<double> step_seconds{};  ///< From the end of the step before, by the host's clock.
  std::int64_t steps_per_epoch = 0;
  std::int64_t dropped_rows = 0;    ///< That each epoch leaves out.
  double data_wait_seconds = 0;     ///< For which the devices had no batch.
  std::optional<Scores> scores{};   ///< Of the test split at the end, on rank 0.
  std::optional<BestScore> best{};  ///< On rank 0.
};

/// Trains on `data.train`, saves, and scores `data.test` if there is one. Refuses before the first
/// step a file that cannot be written, is of another kind or is in use by another run. After a row
/// that cannot be read it saves what it has learned, and throws the DataError. Waits. Joint: rank 0
/// writes the files.
TrainingResult train(Members members, const Splits& data, const TrainingOptions& options = {});

}  // namespace millrace
