#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <millrace/device.hpp>
#include <millrace/optimizer.hpp>
#include <millrace/plan.hpp>
#include <millrace/processes.hpp>
#include <millrace/timeline.hpp>

namespace millrace {

namespace training {
struct Outcome;
}

struct TrainerOptions {
  std::uint64_t seed = 0;  ///< Of the initial weights and of dropout.
  RateSchedule rate_schedule{};
  double clip_grad_norm = 0;  ///< `step` clips to this global norm. 0 turns clipping off.
  bool graphs = true;         ///< Replays runs of kernels as CUDA graphs.
  /// Times cuDNN's engines. Results then agree between runs only to rounding, unless cached.
  bool autotune = false;
  /// The file that keeps those choices, and those among Millrace's own kernels, which are always
  /// timed and change no bit. Empty keeps none.
  std::string autotune_cache{};
  WarningHandler on_warning{};
  /// Times every command with device events, and keeps this many of the latest steps.
  int traced_steps = 0;
  /// They divide the plan's devices. Each gives its own, and its own part of each batch: see
  /// `shard_of`. All make the same calls in the same order, but any one may read results and
  /// `weights`. If each holds whole replicas, any one may also read `timelines`, and rank 0 alone
  /// evaluates and saves weights.
  Processes processes{};
  /// Whether `on_warning` hears that a plan is in fp32 although its GPUs have a faster precision.
  bool suggest_precision = true;
  /// Lets a CPU device with several micro-batches keep its weights packed during a step, which
  /// saves a few percent. It takes twice the weights' memory beyond the plan, if the host has
  /// plenty free and the plan does not recompute.
  bool pack_weights = true;
};

/// What a step will have computed. Reading a value waits for that step alone. It stays valid after
/// later steps and after the Trainer is gone. Use it on the Trainer's thread.
class StepResult {
 public:
  /// Counted from 1.
  [[nodiscard]] std::int64_t index() const;
  [[nodiscard]] double learning_rate() const;
  /// Whether the values can be read without waiting.
  [[nodiscard]] bool ready() const;
  /// The mean over the batch. Throws NumericError if it or a gradient is not finite.
  [[nodiscard]] double loss() const;
  /// The share of labels that were predicted; none if the model has no labels.
  [[nodiscard]] std::optional<double> accuracy() const;
  /// The norm before clipping; none if the step did not clip.
  [[nodiscard]] std::optional<double> gradient_norm() const;

  /// Waits until the step has read the parts of its batch that lie in pinned or GPU memory.
  void wait_for_batch() const;
  /// Holds later work on that CUDA stream until then instead, and returns at once.
  void wait_for_batch(CUstream_st* stream) const;

  /// For the library's own use.
  explicit StepResult(std::shared_ptr<training::Outcome> outcome) : outcome_(std::move(outcome)) {}

 private:
  std::shared_ptr<training::Outcome> outcome_;
};

/// One of a model's losses, times its weight.
struct LossTerm {
  double loss = 0;
  std::int64_t targets = 0;  ///< The labels or values that it is the mean over.
};

struct Evaluation {
  std::int64_t rows = 0;
  std::int64_t correct = 0;       ///< Labels that were predicted.
  std::int64_t total = 0;         ///< Labels: one per row or per pixel, without the ignored ones.
  double loss = 0;                ///< The sum of `terms`.
  TensorMap outputs{};            ///< float32, one row for each row of the batch.
  std::vector<LossTerm> terms{};  ///< In the order in which the model's losses were added.
  /// Labels that are among the five largest outputs. Of equal outputs the first counts as larger,
  /// and outputs with a NaN predict nothing. None unless each loss on labels reads a Model::output.
  std::optional<std::int64_t> correct_in_top5{};

  [[nodiscard]] double accuracy() const {
    return static_cast<double>(correct) / static_cast<double>(total);
  }
  /// The top-5 accuracy. With five classes or fewer it is 1.
  [[nodiscard]] std::optional<double> top5() const {
    if (!correct_in_top5) {
      return std::nullopt;
    }
    return static_cast<double>(*correct_in_top5) / static_cast<double>(total);
  }
};

/// One replica's copy of a parameter, where it lies on its device. Valid while the Trainer lives.
struct ParameterView {
  std::string name{};
  int replica = 0;
  int device = 0;   ///< Its entry in the Trainer's devices.
  int gpu = -1;     ///< The CUDA ordinal; -1 for host memory.
  Shape shape{};    ///< PyTorch's.
  Shape strides{};  ///< In elements.
  /// The elements from `values` on that are this parameter's. Those that the strides skip are zero,
  /// as are their gradients, and must stay so.
  std::int64_t extent = 0;
  float* values = nullptr;
  /// Sums over the rows, laid out alike: see Trainer::gradient_scale. Null if the parameter is
  /// frozen, or the plan is for inference or shards its optimizer.
  float* gradients = nullptr;
};

struct LoadOptions {
  /// Tensors that are not loaded, named as in a ParameterGroup: {"fc"} replaces a classifier. The
  /// model's get their initial values, and the given ones may be absent, extra or of any shape.
  std::vector<std::string> skip{};
};

/// Whether more `forward_backward` calls will add to the gradients before the next update.
enum class Accumulate : std::uint8_t { last, more };

/// Owns the weights, the optimizer and the memory of a plan on its devices. Calls enqueue work and
/// return unless they say otherwise; a batch's host memory is the caller's again on return. A
/// failure of earlier work throws at a later call and names its step. One thread at a time may use
/// it.
class Trainer {
 public:
  Trainer(const Plan& plan, const Devices& devices, const Optimizer& optimizer = Adam{},
          const TrainerOptions& options = {});
  Trainer(Trainer&& other) noexcept;
  Trainer& operator=(Trainer&& other) noexcept;
  /// Waits for the enqueued work.
  ~Trainer();

  /// forward_backward, then clip_grad_norm if the options ask for it, then update.
  StepResult step(const Batch& batch);

  /// Adds the gradients of a batch with the planned number of rows. Unless more will follow, it
  /// also sums them over the replicas.
  StepResult forward_backward(const Batch& batch, Accumulate accumulate = Accumulate::last);
  /// Makes the next update scale the gradients so that their global norm is at most `max_norm`.
  void clip_grad_norm(double max_norm);
  /// Averages the gradients over the accumulated rows, applies them and clears them.
  void update();
  /// Replaces the optimizer's `lr` from the next update on. The rate schedule scales it as before.
  void set_learning_rate(double lr);

  /// The parameters of this process's stages, in the model's order. Touch their memory only after
  /// `synchronize`, or between `run_before` and `run_after`.
  [[nodiscard]] std::vector<ParameterView> parameters();
  /// What turns the views' gradients into those that `update` would apply: 1 / the accumulated
  /// rows, times any clipping factor. It has them summed over the replicas, and waits after a clip.
  [[nodiscard]] double gradient_scale();
  /// Accepts values that were written through the views, alike on all replicas. It refreshes their
  /// bf16 copies and clears the gradients. After `forward_backward` it takes the place of `update`.
  void commit_parameters();

  /// Holds later work on that CUDA stream until all that was enqueued here has ended.
  void run_before(CUstream_st* stream);
  /// Holds all that is enqueued here from now on until that CUDA event's latest record has ended.
  void run_after(CUevent_st* event);

  /// Scores any number of rows with the running statistics of replica 0. The replicas share the
  /// rows. If a replica spans processes, all give the same rows and get the same result. Waits.
  [[nodiscard]] Evaluation evaluate(const Batch& batch);
  /// The outputs for any number of rows. Needs the inputs alone. Waits.
  [[nodiscard]] TensorMap predict(const Batch& batch);

  /// The parameters and running statistics of this process's stages, in PyTorch's names and
  /// layouts. Waits.
  [[nodiscard]] TensorMap weights();
  /// The mean gradients that the next update would apply, named and laid out alike. Frozen
  /// parameters have none. Waits.
  [[nodiscard]] TensorMap gradients();
  /// Replaces all weights. They may be of any floating type, and their names may share a prefix.
  /// Tensors that have nothing to do with the model's layers are left out, and `on_warning` hears
  /// of them. A DataError names each tensor that is missing, misshapen or otherwise extra. Waits.
  void set_weights(const TensorMap& weights, const LoadOptions& options = {});
  /// set_weights from whatever read_weights reads.
  void load_weights(const std::string& path, const LoadOptions& options = {});
  /// Writes the weights of all stages as safetensors, replacing the file atomically. Ranks above 0
  /// only hand theirs to rank 0, if it lacks them.
  void save_weights(const std::string& path,
                    const std::map<std::string, std::string>& metadata = {});

  /// The latest steps as the devices ran them, oldest first. Needs `traced_steps`. Waits.
  [[nodiscard]] std::vector<Timeline> timelines();

  /// Waits for all enqueued work, and throws what it failed with.
  void synchronize();
  /// The number of updates enqueued so far.
  [[nodiscard]] std::int64_t steps() const;
  [[nodiscard]] const Plan& plan() const;

  /// For the library's own use.
  struct Impl;
  [[nodiscard]] Impl& impl() { return *impl_; }

 private:
  std::unique_ptr<Impl> impl_;
};

}  // namespace millrace
