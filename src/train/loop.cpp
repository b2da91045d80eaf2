// The training loop, with what happens along the way: checkpoints, scores, the log and a stop.

#include <limits>
#include <map>

#include "support/printable.hpp"
#include "support/text.hpp"
#include "train/agreement.hpp"
#include "train/best_weights.hpp"
#include "train/checkpointer.hpp"
#include "train/data_wait.hpp"
#include "train/labels.hpp"
#include "train/run_log.hpp"
#include "train/run_schedule.hpp"
#include "train/stop_vote.hpp"
#include "train/trainer_impl.hpp"

namespace millrace {
namespace training {
namespace {

/// The reason to stop that a rank gives when it cannot read a row.
constexpr int kBadData = 255;
constexpr std::size_t kMostClassesListed = 20;

/// Leaves an evaluation unfinished.
struct ScoringStopped : std::exception {};

bool is_due(std::int64_t step, std::int64_t every) {
  return every > 0 && step % every == 0;
}

void announce_data(const Splits& data, const Loader& loader, const WarningHandler& on_note) {
  std::map<std::int64_t, std::int64_t> rows;
  for (std::int64_t row = 0; row < data.train->rows(); ++row) {
    const std::optional<std::int64_t> label = data.train->label(row);
    if (!label) {
      break;
    }
    ++rows[*label];
  }
  const std::vector<std::string> names = data.train->class_names();
  std::vector<std::string> classes;
  classes.reserve(rows.size());
  for (const auto& [label, count] : rows) {
    classes.push_back(fmt::format(
        "{} ({})", names.empty() ? std::to_string(label) : support::printable(names.at(label)),
        count));
  }
  if (!classes.empty()) {
    support::tell(on_note, "{} to train on and {} to score; classes: {}",
                  support::counted(data.train->rows(), "row"), data.test ? data.test->rows() : 0,
                  support::join(classes, kMostClassesListed));
  }
  if (loader.dropped_rows() > 0) {
    support::tell(on_note, "each epoch drops {} of {}, too few for another batch",
                  support::counted(loader.dropped_rows(), "row"), data.train->rows());
  }
}

/// All ranks make the same calls.
class Loop {
 public:
  Loop(Members members, const Splits& data, const TrainingOptions& options)
      : members_(members),
        data_(data),
        options_(options),
        trainer_(members[0].impl().options),
        loading_(fitted_loader(options.loader, members, Purpose::train, trainer_.processes)),
        loader_(data.train, loading_),
        checkpointer_(members, *data.train, options),
        best_(members, data, options),
        log_(trainer_.processes.rank() == 0 ? options.log : "", trainer_.on_warning),
        vote_(trainer_.processes),
        data_wait_(loading_, trainer_.processes.cores()),
        stepper_(members, [this](const std::vector<StepResult>& results) { end_step(results); }) {
    // A trainer that has been trained in this process goes on where its steps lead.
    const std::int64_t per_epoch = loader_.batches_per_epoch();
    loader_.seek(checkpointer_.start().value_or(
        LoaderPosition{step() / per_epoch, step() % per_epoch * loading_.batch}));
    position_ = loader_.position();
    set_length();
    announce_data(data, loader_, options.on_note);
  }

  TrainingResult run() {
    int reason = 0;
    // No ballot may be on its way while the processes count a step's labels together. And if a
    // replica spans them, no stage may go on to rows that another could not read.
    const planning::Program& program = members_[0].plan().program();
    const bool in_lockstep = ignores_labels(program.network) || program.splits_replicas() ||
                             trainer_.processes.size() == 1;
    stepper_.restart_clock();
    while (reason == 0 && step() < steps_) {
      read_batch();
      reason = in_lockstep ? vote_.now(own_reason()) : vote_.before_step(own_reason());
      if (reason != 0) {
        break;
      }
      stepper_.step(latest_batch_);
      position_ = loader_.position();
      if (step() < steps_ && (is_due(step(), options_.checkpoint_every) || is_score_due())) {
        reason = pause();
      }
    }
    stepper_.drain();
    if (reason == 0) {
      reason = finish();
    } else if (step() > resumed_steps_ || !options_.checkpoint.empty()) {
      checkpointer_.rescue(position_);
    }
    if (reason == kBadData) {
      fail_together(trainer_.processes, step(), [&] {
        if (bad_data_) {
          std::rethrow_exception(bad_data_);
        }
      });
    }
    TrainingResult result = stepper_.history();
    if (reason == 0) {
      result.scores = score_test();
    }
    if (result.scores) {
      best_.offer(*result.scores);
    }
    if (trainer_.processes.rank() > 0) {
      result.scores.reset();
    }
    result.best = best_.best();
    result.steps = step();
    result.resumed_steps = resumed_steps_;
    result.stopped_by = reason == 0 ? scoring_stopped_by_ : reason;
    result.steps_per_epoch = loader_.batches_per_epoch();
    result.dropped_rows = loader_.dropped_rows();
    result.data_wait_seconds = data_wait_.seconds();
    return result;
  }

 private:
  /// The steps that are enqueued or done.
  [[nodiscard]] std::int64_t step() const { return members_[0].steps(); }

  [[nodiscard]] bool is_score_due() const {
    return options_.eval_every == 0 && !options_.save_best.empty()
               ? is_due(step() + epoch_shift_, loader_.batches_per_epoch())
               : is_due(step(), options_.eval_every);
  }

  /// A reason stays, so that later votes repeat it.
  int own_reason() {
    if (own_reason_ == 0 && options_.should_stop) {
      own_reason_ = std::min(std::abs(options_.should_stop()), kBadData - 1);
    }
    return bad_data_ ? kBadData : own_reason_;
  }

  void set_length() {
    const std::int64_t per_epoch = loader_.batches_per_epoch();
    // From the position, because the earlier steps may have had another batch.
    const std::int64_t left = (data_.train->rows() - position_.row) / loading_.batch;
    epoch_shift_ = (position_.epoch + 1) * per_epoch - left - resumed_steps_;
    steps_ = options_.steps.value_or(std::numeric_limits<std::int64_t>::max());
    if (options_.epochs || !options_.steps) {
      steps_ = std::min(steps_, options_.epochs.value_or(1) * per_epoch - epoch_shift_);
    }
    if (steps_ < resumed_steps_) {
      support::fail(
          "training is at step {}, past the end of this run; --steps and --epochs count from the "
          "start of training, so give more",
          resumed_steps_);
    }
    trainer_.processes.require_same({{"the steps", std::to_string(steps_)},
                                     {"the cosine decay", options_.cosine_decay ? "on" : "off"},
                                     {"the warm-up", std::to_string(options_.lr_warmup)}});
    if (checkpointer_.start()) {
      support::tell(options_.on_note, "resuming {} after step {} of {}", options_.resume,
                    resumed_steps_, steps_);
    }
    set_run_schedule(members_, options_, steps_, checkpointer_.earlier_rates());
  }

  /// After a row that cannot be read, the latest batch stays. Unless the ranks are in lockstep the
  /// others are inside their next step by then, so this one trains on it again until they have
  /// heard.
  void read_batch() {
    try {
      latest_batch_ = data_wait_.next(loader_, stepper_);
    } catch (const DataError&) {
      if (step() == resumed_steps_) {
        throw;
      }
      bad_data_ = bad_data_ ? bad_data_ : std::current_exception();
    }
  }

  void end_step(const std::vector<StepResult>& results) {
    Progress progress = stepper_.progress(steps_, resumed_steps_);
    const std::int64_t per_epoch = loader_.batches_per_epoch();
    progress.epoch = (progress.step + epoch_shift_ - 1) / per_epoch + 1;
    progress.epochs = (steps_ + epoch_shift_ - 1) / per_epoch + 1;
    progress.ends_epoch = (progress.step + epoch_shift_) % per_epoch == 0;
    const TrainingResult& history = stepper_.history();
    checkpointer_.observe(history.losses.back(), progress.loss);
    log_.add_step(results, members_.ensemble() != nullptr, progress.epoch,
                  history.step_seconds.back());
    if (options_.on_progress && trainer_.processes.rank() == 0) {
      options_.on_progress(progress);
    }
  }

  /// Saves and scores, whichever is due. Returns the ranks' reason to stop.
  int pause() {
    stepper_.drain();
    if (const int reason = vote_.now(own_reason()); reason != 0) {
      return reason;
    }
    if (is_due(step(), options_.checkpoint_every)) {
      checkpointer_.try_to_save(position_);
    }
    std::optional<Scores> scores;
    try {
      scores = is_score_due() ? score_test() : std::nullopt;
      if (scores && options_.on_scores && trainer_.processes.rank() == 0) {
        options_.on_scores(step(), *scores);
      }
      if (scores) {
        best_.offer(*scores);
      }
    } catch (const DeviceError&) {
      throw;
    } catch (const Error& error) {  // A bad test row or a full disk is not worth the run.
      support::tell(trainer_.on_warning, "step {} was not {}, and training goes on: {}", step(),
                    scores ? "saved as the best" : "scored", error.what());
    }
    const int reason = vote_.now(own_reason());
    stepper_.restart_clock();
    return reason;
  }

  /// Saves before the last evaluation, so that a stop or a bad test row cannot lose the weights.
  int finish() {
    vote_.now(own_reason());  // The training is done, so it is saved whatever they say.
    try {
      checkpointer_.save(position_);
    } catch (const NumericError&) {
      throw;
    } catch (const Error&) {
      // The weights are smaller, or lie on another disk. No rank may end the job before they are
      // out.
      checkpointer_.save_weights();
      vote_.now(own_reason());
      throw;
    }
    checkpointer_.save_weights();
    return vote_.now(own_reason());
  }

  /// None without a test split, and if there is a reason to stop meanwhile. Only rank 0's are
  /// filled.
  std::optional<Scores> score_test() {
    if (!data_.test) {
      return std::nullopt;
    }
    const auto on_progress = [this](const Progress& progress) {
      if ((scoring_stopped_by_ = vote_.now(own_reason())) != 0) {
        throw ScoringStopped();
      }
      if (options_.on_progress && trainer_.processes.rank() == 0) {
        options_.on_progress(progress);
      }
    };
    try {
      Scores scores = score(members_, data_.test,
                            {.loader = options_.loader, .on_progress = on_progress, .joint = true});
      log_.add_scores(step(), scores);
      return scores;
    } catch (const ScoringStopped&) {
      support::tell(options_.on_note, "the evaluation is left unfinished");
      return std::nullopt;
    }
  }

  Members members_;
  const Splits& data_;
  const TrainingOptions& options_;
  const TrainerOptions& trainer_;
  LoaderOptions loading_;
  Loader loader_;
  Checkpointer checkpointer_;
  BestWeights best_;
  RunLog log_;
  StopVote vote_;
  DataWait data_wait_;
  Stepper stepper_;

  std::int64_t resumed_steps_ = step();
  std::int64_t steps_ = 0;
  std::int64_t epoch_shift_ =
      0;                     ///< A step plus this is its place among today's epochs of batches.
  LoaderPosition position_;  ///< After the steps that are enqueued.
  Batch latest_batch_;
  int own_reason_ = 0;
  std::exception_ptr bad_data_;
  int scoring_stopped_by_ = 0;
};

}  // namespace
}  // namespace training

TrainingResult train(Members members, const Splits& data, const TrainingOptions& options) {
  if (!data.train) {
    support::fail("there is no data to train on; set Splits::train");
  }
  if (options.checkpoint_every > 0 && options.checkpoint.empty()) {
    support::fail("--checkpoint-every has no file to write; add --checkpoint");
  }
  if (options.eval_every > 0 && !data.test) {
    support::fail(
        "--eval-every scores the test split, and the data has none; give --eval-every 0, or leave "
        "it out");
  }
  if (!options.save_best.empty() && !data.test) {
    support::fail(
        "--save-best goes by the score on the test split, and the data has none; add one, such as "
        "a folder 'val' beside 'train', or use --save");
  }
  members[0].impl().require_training("train");
  training::require_same_loading(members, *data.train, options.loader);
  members[0].impl().options.processes.require_same(
      {{"the test split", data.test ? "given" : "none"},
       {"--checkpoint", options.checkpoint.empty() ? "none" : "given"},
       {"--checkpoint-every", std::to_string(options.checkpoint_every)},
       {"--save-best", options.save_best.empty() ? "none" : "given"},
       {"--eval-every", std::to_string(options.eval_every)}});
  return training::Loop(members, data, options).run();
}

}  // namespace millrace
