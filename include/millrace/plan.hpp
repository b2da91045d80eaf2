#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <millrace/model.hpp>
#include <millrace/optimizer.hpp>
#include <millrace/schedule.hpp>

namespace millrace {

namespace planning {
struct Program;
}

/// Batch norm learns worse if it takes its statistics from fewer rows than this (Wu and He, arXiv
/// 1803.08494).
inline constexpr std::int64_t kBatchNormRows = 16;

/// What processes with consecutive ranks hold, where a replica spans processes. Launchers put
/// consecutive ranks on one host, so it is the other of the two that crosses the network.
enum class Neighbours : std::uint8_t {
  stages,    ///< The stages of one replica.
  replicas,  ///< The same stages of different replicas.
};

struct PlanOptions {
  /// Devices per replica. 0 takes the number from `split_before`. Without `split_before` the cut
  /// balances arithmetic cost.
  int stages = 0;
  /// Cuts by name: a layer ("layer2.1.conv2"), or the first layer under a prefix ("layer3").
  std::vector<std::string> split_before{};
  int replicas = 1;
  std::int64_t batch = 32;  ///< Rows in a step, over all replicas.
  /// Per replica. With neither this nor a size: 1 on one device, else up to 4 for each device, as
  /// far as each keeps `micro_batch_floor` rows.
  int micro_batches = 0;
  std::int64_t micro_batch_size = 0;
  std::string schedule = "1f1b";  ///< One of schedule_names().
  /// Stages on each device. 0 takes the schedule's own: 2 for "interleaved" and "zb-v", else 1.
  int chunks = 0;
  /// Replaces `schedule`, and fixes the devices, the stages and the number of micro-batches.
  std::optional<Schedule> custom_schedule{};
  /// Keeps only each stage's inputs, and runs its forward passes again before the backward ones.
  bool recompute = false;
  Precision precision = Precision::fp32;
  int optimizer_states = 2;  ///< See state_count.
  /// Each replica keeps the optimizer's state for its own share of the parameters: the gradients
  /// are reduce-scattered, and the updated weights all-gathered.
  bool shard_optimizer = false;
  /// Scratch memory of each compute stream. 0 derives it from the model and the micro-batch size.
  std::int64_t workspace_bytes = 0;
  std::int64_t bucket_bytes =
      25 << 20;                 ///< Gradients are all-reduced in pieces of about this size.
  bool inference_only = false;  ///< Plans `evaluate` and `predict` alone.
  std::vector<ParameterGroup> parameter_groups{};  ///< Up to 15 different settings.
  /// Batch norm takes its statistics from each run of this many consecutive rows of the batch, so
  /// what is learned no longer depends on the micro-batches or replicas. With 0 each micro-batch is
  /// a run, but replicas with one micro-batch of under kBatchNormRows rows make one run together.
  std::int64_t norm_rows = 0;
  /// Batch norms that use and keep their running statistics, like those in PyTorch's `eval()` mode.
  /// They are named as in ParameterGroup::names.
  std::vector<std::string> frozen_statistics{};
  /// The processes that divide a replica's devices evenly. With 1, each holds whole replicas.
  int processes_per_replica = 1;
  Neighbours neighbours = Neighbours::stages;
};

struct StageInfo {
  std::string first_layer{};
  std::string last_layer{};
  int device = 0;  ///< Within a replica.
  int slots = 0;   ///< Micro-batches in flight.
  std::int64_t parameters = 0;
  double flops_per_row = 0;  ///< Forward and backward.
  /// Traffic to and from device memory in those passes, with the weights' share of a micro-batch.
  double bytes_per_row = 0;
  /// What is left of it if batch norm's second passes hit an H100's L2 cache. It is a model.
  double bytes_per_row_with_l2 = 0;
};

/// The parts of one device's arena, in bytes.
struct DeviceMemory {
  std::int64_t weights = 0;  ///< With the running statistics and any bf16 copy.
  std::int64_t gradients = 0;
  std::int64_t optimizer = 0;
  std::int64_t activations = 0;
  std::int64_t workspace = 0;

  [[nodiscard]] std::int64_t total() const {
    return weights + gradients + optimizer + activations + workspace;
  }
};

/// A training step compiled for a number of devices, and verified. Immutable and cheap to copy.
class Plan {
 public:
  /// The options as resolved: `stages`, `chunks`, `split_before`, `workspace_bytes` and, unless
  /// their size was given, `micro_batches` are filled in. Planning with them gives this plan again.
  [[nodiscard]] const PlanOptions& options() const;
  [[nodiscard]] int device_count() const;
  [[nodiscard]] std::vector<StageInfo> stages() const;
  /// The kernels that GPUs run in a step, on all devices. A call of cuDNN or cuBLAS counts as one.
  [[nodiscard]] std::int64_t kernels_per_step() const;
  [[nodiscard]] const Schedule& schedule(int replica = 0) const;
  /// The rows of each micro-batch of a replica.
  [[nodiscard]] std::vector<std::int64_t> micro_batch_rows(int replica = 0) const;
  /// Whether the division of the batch leaves batch norm fewer rows than `micro_batch_floor`.
  [[nodiscard]] bool starves_batch_norm() const;
  /// A sentence for the user if it does, if the replicas exchange statistics, or if that floor
  /// keeps the pipeline from filling. Else empty.
  [[nodiscard]] std::string batch_norm_note() const;
  /// One entry per device, a replica's stages adjacent.
  [[nodiscard]] std::vector<DeviceMemory> memory() const;

  /// The total of the device that needs the most.
  [[nodiscard]] std::int64_t fullest_device_bytes() const;

  /// For the library's own use.
  explicit Plan(std::shared_ptr<const planning::Program> program) : program_(std::move(program)) {}
  [[nodiscard]] const planning::Program& program() const { return *program_; }

 private:
  std::shared_ptr<const planning::Program> program_;
};

/// Cuts, schedules, lowers and verifies. Needs no device. Throws InvalidArgument.
[[nodiscard]] Plan plan(const Model& model, const PlanOptions& options = {});

/// The fewest rows that Millrace leaves a micro-batch where it chooses by itself. To train a batch
/// norm whose statistics are not frozen, that is `norm_rows` if given, else kBatchNormRows, or the
/// batch if that is smaller. Otherwise it is 1.
[[nodiscard]] std::int64_t micro_batch_floor(const Model& model, const PlanOptions& options);

/// The names before which a model can be cut, in the order in which the layers run.
[[nodiscard]] std::vector<std::string> cut_points(const Model& model);

}  // namespace millrace
