#pragma once

// Why more replicas do not give proportionally more rows per second.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <millrace/data.hpp>
#include <millrace/monitor.hpp>
#include <millrace/trainer.hpp>

namespace millrace {

struct ScalingOptions {
  PlanOptions plan{};  ///< Of one replica: `batch` is each replica's, and `replicas` is ignored.
  Optimizer optimizer{};
  TrainerOptions trainer{};
  LoaderOptions loader{};  ///< `batch`, `purpose` and `shard` are ignored.
  /// The numbers of replicas to measure beside 1. Empty takes all that the devices hold.
  std::vector<int> replica_counts{};
  std::int64_t warmup = 3;
  /// Each number of replicas is timed for at least this many steps and this many seconds.
  std::int64_t steps = 20;
  double seconds = 0;
  /// Called before each step. What it throws ends the measurement.
  std::function<void(int replicas)> on_step{};
};

/// A measured value and its standard error.
struct Estimate {
  double value = 0;
  double noise = 0;
};

/// Shares of a step that it would not take with one replica. They add up to 1 - efficiency, and a
/// negative one is a gain.
struct ScalingLoss {
  double all_reduce = 0;   ///< Where no computation hid it.
  double data = 0;         ///< Waiting for the loader.
  double host = 0;         ///< Waiting for the host thread to launch work.
  double transfer = 0;     ///< Waiting for uploads, and for copies between stages.
  double slow_device = 0;  ///< The replica that the others waited for took longer than they did.
  double contention = 0;   ///< Every replica computed more slowly than one does alone.
};

/// Bytes per second.
struct Traffic {
  double received = 0;
  double sent = 0;
};

struct ScalingDevice {
  std::string name{};
  double busy_seconds = 0;  ///< In a mean step.
  /// What the program's own copies and all-reduces explain, over all entries that share the device.
  /// Between GPUs it may take NVLink in place of PCIe.
  Traffic with_host{};
  Traffic with_peers{};
  GpuReadings readings{};
};

struct ScalingRun {
  int replicas = 1;
  std::vector<double> step_times{};
  Estimate step_seconds{};  ///< The mean, so that a rare long stall counts.
  Estimate efficiency{};    ///< One replica's step over this one.
  /// A mean step of the replica that waited least for others in each, as a mean over its devices.
  Breakdown breakdown{};
  ScalingLoss loss{};
  std::vector<ScalingDevice> devices{};
  /// How much longer the last third of the steps took than the first, as a share. Needs 12 steps.
  std::optional<Estimate> drift{};
  std::vector<std::int64_t> epoch_starts{};  ///< Entries of `step_times` that began a later epoch.
  /// The seconds by which those exceeded the other steps. Needs steps of both kinds.
  std::optional<Estimate> epoch_cost{};
};

enum class ScalingCause : std::uint8_t {
  all_reduce,
  data,
  host,
  transfer,
  slow_device,
  contention,
  throttling,
  unexplained_traffic,
  epoch_boundaries,
  drift,
  noise,
};

struct ScalingFinding {
  ScalingCause cause = ScalingCause::noise;
  std::string text{};  ///< What was seen, then what to try.
};

struct Scaling {
  std::vector<ScalingRun> runs{};  ///< By ascending replicas, from 1.
  /// About the last run: the parts of its loss, largest first, then all else that stood out.
  std::vector<ScalingFinding> findings{};
};

/// Trains new weights with the same work per replica on each number of replicas in turn, on the
/// first devices of the list, and traces every step. Waits.
[[nodiscard]] Scaling measure_scaling(const Model& model, const Devices& devices,
                                      const std::shared_ptr<const Dataset>& data,
                                      const ScalingOptions& options = {});

}  // namespace millrace
