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
  /// Member `i` has the seed `options.seed + i`. The devices form groups of
  /// `plan.device_count()`, which the members take in turn, so several may share a group.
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

}  // namespace millrace
