#pragma once

#include <exception>
#include <memory>
#include <vector>

#include <millrace/trainer.hpp>

namespace millrace {

namespace training {
class BatchRing;
}

struct EnsembleEvaluation {
  std::vector<Evaluation> members{};
  /// Of the members' averaged prediction. An output that a cross-entropy loss reads holds the mean
  /// of their probabilities; any other holds the mean of their values.
  Evaluation average{};
};

/// Several models of one plan, trained at once on the same batches. A batch is copied once, to
/// pinned memory from which all members upload it. Each member gets the bits that a Trainer with
/// its seed would, and its failures name it. One thread at a time may use it and its members.
class Ensemble {
 public:
  /// Member `i` has the seed `options.seed + i`. The devices form sets of
  /// `plan.device_count()`, which the members take in turn, so several may share a set.
  Ensemble(const Plan& plan, const Devices& devices, int members,
           const Optimizer& optimizer = Adam{}, const TrainerOptions& options = {});
  Ensemble(Ensemble&& other) noexcept;
  Ensemble& operator=(Ensemble&& other) noexcept;
  /// Waits for the enqueued work.
  ~Ensemble();

  /// Trainer::step for every member, with a result for each. Once a member has failed, every call
  /// throws that failure; the others can still be evaluated and saved through `member`.
  std::vector<StepResult> step(const Batch& batch);

  /// Scores any number of rows. Each loss must read one of the model's outputs. Waits.
  [[nodiscard]] EnsembleEvaluation evaluate(const Batch& batch);
  /// The averaged prediction, as in EnsembleEvaluation. Needs the inputs alone. Waits.
  [[nodiscard]] TensorMap predict(const Batch& batch);

  /// Waits for all members, and throws what the first of them failed with.
  void synchronize();

  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }
  /// For its weights and timelines. It stays the ensemble's: do not move from or assign to it.
  [[nodiscard]] Trainer& member(int index);

 private:
  std::vector<Evaluation> evaluate_members(const Batch& batch, bool with_targets);

  std::unique_ptr<training::BatchRing> ring_;  ///< Outlives the members, whose uploads read it.
  std::vector<Trainer> members_;
  std::exception_ptr failure_;
};

/// A Trainer or an Ensemble, for functions that take either. A Trainer counts as one member. It
/// refers to what it was made from, which must outlive it.
class Members {
 public:
  Members(Trainer& trainer) : trainer_(&trainer) {}      // NOLINT(google-explicit-constructor)
  Members(Ensemble& ensemble) : ensemble_(&ensemble) {}  // NOLINT(google-explicit-constructor)

  /// Null for a Trainer.
  [[nodiscard]] Ensemble* ensemble() const { return ensemble_; }
  [[nodiscard]] int size() const { return ensemble_ != nullptr ? ensemble_->size() : 1; }
  [[nodiscard]] Trainer& operator[](int index) const {
    return ensemble_ != nullptr ? ensemble_->member(index) : *trainer_;
  }
  /// A result for each member.
  [[nodiscard]] std::vector<StepResult> step(const Batch& batch) const {
    return ensemble_ != nullptr ? ensemble_->step(batch) : std::vector{trainer_->step(batch)};
  }

 private:
  Trainer* trainer_ = nullptr;
  Ensemble* ensemble_ = nullptr;
};

}  // namespace millrace
