#pragma once

#include <optional>
#include <string>
#include <vector>

#include <millrace/training.hpp>

#include "support/outputs.hpp"

namespace millrace::training {

/// Keeps TrainingOptions::save_best up to date, on rank 0.
///
/// The score to beat lies in that file, and not in the checkpoint. The two are written at different
/// steps, so a run that is killed may resume from a checkpoint that is older than its best weights.
class BestWeights {
 public:
  /// If the trainers have taken steps, it reads the score of any file that is there. Throws
  /// DataError if that cannot be compared with scores on `data.test`.
  BestWeights(Members members, const Splits& data, const TrainingOptions& options);

  /// Saves the trainers' weights if these scores of theirs are the best so far. Throws Error.
  void offer(const Scores& scores);
  [[nodiscard]] const std::optional<BestScore>& best() const { return best_; }

 private:
  void read_score();

  Members members_;
  const TrainingOptions& options_;
  std::vector<support::NamedFile> files_;  ///< One for each member; none if nothing is kept.
  std::string fingerprint_;                ///< Of the test split.
  std::optional<BestScore> best_;
};

}  // namespace millrace::training
