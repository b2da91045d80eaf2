#pragma once

#include <optional>

#include <millrace/trainer.hpp>

#include "nn/parameter_groups.hpp"
#include "runtime/executor.hpp"
#include "train/batch.hpp"
#include "train/tracer.hpp"

namespace millrace::training {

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

}  // namespace millrace::training

namespace millrace {

/// A Trainer's data, kept out of the public header, and the pieces that its methods share.
struct [[gnu::visibility("hidden")]] Trainer::Impl {
  /// What the gradient buffers hold since the last update.
  struct Accumulation {
    std::int64_t rows = 0;
    bool reduced = false;
    double max_norm = 0;
    std::shared_ptr<training::Outcome> outcome;  ///< Of the latest batch.
  };

  /// The counts of the latest checkpoint that was loaded.
  struct Restored {
    std::int64_t steps = 0;
    std::map<std::string, std::int64_t> parameter_steps;  ///< As TrainingState's.
    std::vector<std::int64_t> missed_steps{0};            ///< By each of the optimizer's cohorts.
  };

  Impl(Plan given_plan, Devices given_devices, const Optimizer& given_optimizer,
       TrainerOptions given_options);

  void require_training(const char* call) const;
  void require_gradients(const char* call) const;
  /// Throws unless a step can be taken on this batch.
  void require_batch(const Batch& batch) const;
  /// The forward and backward passes of a batch that has been checked.
  StepResult enqueue_batch(const Batch& batch, Accumulate accumulate);
  Evaluation evaluate(const Batch& batch, bool with_targets);
  /// Whether this process has the stage of a node.
  [[nodiscard]] bool holds(int node) const;
  /// Adds each num_batches_tracked to weights.
  void add_counters(TensorMap & state, bool of_all_stages);
  /// For weights with exactly the model's names.
  void set_weights(const TensorMap& weights);
  /// Times the commands of all later steps, and keeps that many of the latest steps.
  void trace(int kept_steps);
  /// Of the devices of `processes`, which are the job's or this one alone. Joint among those.
  std::vector<Timeline> timelines(const Processes& processes);
  /// Sums the gradients over the replicas, unless that has been done.
  void reduce();
  void undo_reduction();
  /// Runs a segment as part of the latest batch's step.
  void run(planning::SegmentKind segment, runtime::HostIo io);

  Plan plan;
  const planning::Program& program;
  Devices devices;
  Optimizer optimizer;
  TrainerOptions options;
  runtime::Resources resources;
  std::unique_ptr<training::Tracer> tracer;  ///< Outlives the executor, which waits for its events.
  runtime::Executor executor;

  std::vector<nn::GroupSettings> groups;  ///< What the nodes' `groups` refer to.
  Accumulation accumulated;
  Restored restored;
  std::int64_t steps = 0;
  std::uint64_t rows_drawn = 0;
  std::map<std::string, std::int64_t> counters;  ///< num_batches_tracked, as last set; else 0.
  std::int64_t runs_since_set = 0;
};

}  // namespace millrace
