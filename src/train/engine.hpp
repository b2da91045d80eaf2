#pragma once

#include <optional>

#include <millrace/trainer.hpp>

#include "runtime/executor.hpp"
#include "train/batch.hpp"
#include "train/tracer.hpp"

namespace millrace::training {

struct TrainingState;

/// What a StepResult reads. The executor's runs fill it in.
struct Outcome {
  std::int64_t index = 0;
  double learning_rate = 0;
  std::int64_t rows = 0;
  Score score;
  std::optional<double> gradient_norm;
  std::exception_ptr failure;

  /// While runs are pending their executor lives, because it completes them before it goes.
  int pending = 0;
  runtime::Executor* executor = nullptr;
  runtime::Executor::Ticket ticket = 0;        ///< Of its latest run.
  runtime::Executor::Ticket batch_ticket = 0;  ///< Of the one that reads its batch.
};

/// Whether a batch has passed `require_batch`.
enum class Checked : std::uint8_t { no, yes };

/// The state behind a Trainer, whose methods of the same names describe these.
class Engine {
 public:
  Engine(Plan plan, const Devices& devices, const Optimizer& optimizer, TrainerOptions options);

  /// Throws unless a step can be taken on this batch.
  void require_batch(const Batch& batch) const;
  StepResult forward_backward(const Batch& batch, Accumulate accumulate,
                              Checked checked = Checked::no);
  void clip_grad_norm(double max_norm);
  void update();
  void set_learning_rate(double lr);
  double gradient_scale();
  void commit_parameters();
  Evaluation evaluate(const Batch& batch, bool with_targets);

  TensorMap weights();
  TensorMap gradients();
  void set_weights(const TensorMap& weights);
  std::vector<Timeline> timelines();

  // For checkpoints, in training_state.cpp.
  [[nodiscard]] const Optimizer& optimizer() const { return optimizer_; }
  /// Joint. Only rank 0 gets the tensors.
  TrainingState training_state();
  /// Throws unless `restore` can take this state.
  void require_restorable(const TrainingState& state) const;
  /// Joint.
  void restore(const TrainingState& state, bool keep_settings);

  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] const TrainerOptions& options() const { return options_; }
  [[nodiscard]] std::int64_t steps() const { return steps_; }
  [[nodiscard]] const runtime::Resources& resources() const { return resources_; }
  [[nodiscard]] runtime::Executor& executor() { return executor_; }

 private:
  /// What the gradient buffers hold since the last update.
  struct Accumulation {
    std::int64_t rows = 0;
    bool reduced = false;
    double max_norm = 0;
    std::shared_ptr<Outcome> outcome;  ///< Of the latest batch.
  };

  /// The counts of the latest checkpoint that was loaded.
  struct Restored {
    std::int64_t steps = 0;
    std::map<std::string, std::int64_t> parameter_steps;  ///< As TrainingState's.
    std::vector<std::int64_t> missed_steps{0};            ///< By each of the optimizer's cohorts.
  };

  void require_training(const char* call) const;
  void require_gradients(const char* call) const;
  void reduce();
  void undo_reduction();
  /// Runs a segment as part of the latest batch's step.
  void run(planning::SegmentKind segment, runtime::HostIo io);

  Plan plan_;
  const planning::Program& program_;
  Optimizer optimizer_;
  TrainerOptions options_;
  runtime::Resources resources_;
  std::unique_ptr<Tracer> tracer_;  ///< Outlives the executor, which waits for its events.
  runtime::Executor executor_;

  Accumulation accumulated_;
  Restored restored_;
  std::int64_t steps_ = 0;
  std::uint64_t rows_drawn_ = 0;
  std::map<std::string, std::int64_t> counters_;  ///< num_batches_tracked, as last set.
  std::int64_t micro_batches_since_set_ = 0;
};

}  // namespace millrace::training
