#pragma once

#include <deque>
#include <optional>
#include <string>

#include <millrace/checkpoint.hpp>
#include <millrace/training.hpp>

#include "support/file.hpp"
#include "train/run_schedule.hpp"

namespace millrace::training {

/// Reads and writes the files of one run of `train`.
///
/// A checkpoint that is there already and is not being resumed may be days of work and a forgotten
/// `resume`, so it is kept under another name. A run may diverge and still be finite, so each
/// checkpoint gets a second name, `good_path`, once a later step's loss has shown it to be sound.
class Checkpointer {
 public:
  /// Joint. Claims the files and the room for them, and loads the checkpoint that is resumed.
  Checkpointer(Members members, const Dataset& data, const TrainingOptions& options);
  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;
  ~Checkpointer();

  /// Where a resumed run's loader goes on: on other data than before, at the start of the epoch.
  [[nodiscard]] const std::optional<LoaderPosition>& start() const { return start_; }
  /// Those of the resumed run, or else the trainers' own.
  [[nodiscard]] const EarlierRates& earlier_rates() const { return earlier_rates_; }

  /// The loss of the latest step, and the mean of the last few.
  void observe(double loss, double recent_mean);

  /// These three are joint, and save the trainers' latest step. `save` does nothing without a
  /// path, or if that step is saved, and throws Error.
  void save(const LoaderPosition& position);
  /// Only warns of a file that cannot be written, because a later save may succeed.
  void try_to_save(const LoaderPosition& position);
  /// For a run that ends early: without a checkpoint's path, it saves beside the weights'.
  void rescue(const LoaderPosition& position);
  /// Throws NumericError, also without a path, if any member's weights are not finite.
  void save_weights();

 private:
  void claim_files();
  void resume();
  void set_aside_earlier_run();
  void write(const std::string& path, const LoaderPosition& position);
  void point_to(const std::string& checkpoint, std::int64_t step) const;
  [[nodiscard]] bool is_sound(double loss) const;
  [[nodiscard]] std::string weights_path(int member) const;

  Members members_;
  const TrainingOptions& options_;
  const TrainerOptions& trainer_;
  const std::string& path_;
  bool writes_;          ///< This rank does.
  std::string weights_;  ///< Rank 0's `save`.
  std::int64_t data_rows_;
  std::string fingerprint_;
  std::vector<std::unique_ptr<support::HeldFile>> claims_;
  std::optional<support::Replacement> room_;  ///< Held for the weights.
  std::optional<LoaderPosition> start_;
  EarlierRates earlier_rates_;
  std::string spare_name_;  ///< Of the earlier run's checkpoint, until the first save.
  std::optional<std::int64_t> saved_step_;
  std::optional<std::int64_t> unproven_step_;  ///< Of `path_`, while it is not known to be sound.
  std::optional<double> lowest_loss_;
  double recent_loss_ = 0;
};

}  // namespace millrace::training
