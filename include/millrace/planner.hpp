#pragma once

// Predicting a plan's step, and choosing the fastest plan. None of this needs a device.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <millrace/plan.hpp>
#include <millrace/profile.hpp>
#include <millrace/timeline.hpp>

namespace millrace {

/// Simulates the plan's own program, and returns one step from the middle of a run. Throws
/// InvalidArgument if the profile was measured on another model or in another precision.
[[nodiscard]] Timeline predict(const Plan& plan, const Profile& profile);

struct Prediction {
  Plan plan;
  Timeline timeline{};
  /// With a searched schedule: no order of these passes within the limits has a shorter step.
  std::optional<double> lower_bound{};
};

/// The times of one micro-batch's passes, in any one unit.
struct PassCosts {
  double forward = 0;
  double input_gradient = 0;
  double weight_gradient = 0;
  double transfer = 0;  ///< To the next stage, or back: a latency that occupies no stream.
};

struct TuneOptions {
  bool choose_micro_batches = false;
  /// Tries the built-in schedules that can run with `PlanOptions::chunks`, in place of
  /// `PlanOptions::schedule`. A custom schedule is always kept.
  bool choose_schedule = false;
  /// In bytes per device. With 0, what is chosen must fit the profile's GPUs and leave 3 GiB of
  /// each for the driver, cuDNN, cuBLAS, NCCL and graphs.
  std::int64_t memory_limit = 0;
  /// The most micro-batches that a device may hold at once, or 0 for any number. With neither limit
  /// given, the schedule "search" keeps to as many as a replica has devices, as "zb-h1" does.
  int in_flight = 0;
  /// Called before each plan that is tried. What it throws ends the search.
  std::function<void()> on_candidate{};
};

/// Simulates a schedule with these times in place of a model, and returns a step from the middle of
/// a run. There is one entry for all devices or one for each device, divided among its chunks, or
/// one for each stage. Of the options only those about devices, schedule and the number of
/// micro-batches count, and of `tune_options` all but what concerns memory and micro-batches.
[[nodiscard]] Prediction predict(const std::vector<PassCosts>& costs, const PlanOptions& options,
                                 const TuneOptions& tune_options = {});

struct Candidate {
  PlanOptions options{};
  double step_seconds = 0;
  std::int64_t device_bytes = 0;  ///< The memory of the device that needs most.
  bool fits = true;
};

struct Tuning {
  Prediction best;
  std::vector<Candidate> candidates{};  ///< All that were simulated, fastest first.
  /// The same batch without a pipeline: on one device, and with every device a replica.
  std::optional<Candidate> one_device{};
  std::optional<Candidate> plain_replicas{};
  std::vector<std::string> reasons{};  ///< What was chosen and why, a sentence each.
  /// If stages and replicas fill several hosts: the plan with the other `PlanOptions::neighbours`.
  std::optional<Candidate> other_neighbours{};
};

/// Chooses the cut, unless `options.split_before` fixes it, and what else `tune_options` leave
/// open. Under the schedule "search" it builds a custom one. Throws OutOfMemory if nothing fits.
[[nodiscard]] Tuning tune(const Model& model, const PlanOptions& options, const Profile& profile,
                          const TuneOptions& tune_options = {});

enum class RemedyKind : std::uint8_t { schedule, micro_batches, batch, link };

/// One change to a plan that is predicted to help.
struct Remedy {
  RemedyKind kind{};
  std::string change{};  ///< "--micro-batches 8".
  double gain = 0;       ///< The share of the time for each row that it saves.
};

/// Simulates changes that keep the cut and the limits, and returns the best of each kind that
/// gains.
[[nodiscard]] std::vector<Remedy> find_remedies(const Model& model, const Prediction& now,
                                                const Profile& profile,
                                                const TuneOptions& limits = {});
[[nodiscard]] std::vector<Remedy> find_remedies(const std::vector<PassCosts>& costs,
                                                const Prediction& now,
                                                const TuneOptions& limits = {});

/// The micro-batch sizes that a profile should hold for that call of `tune`.
[[nodiscard]] std::vector<std::int64_t> rows_to_profile(const Model& model,
                                                        const PlanOptions& options,
                                                        const TuneOptions& tune_options = {});

}  // namespace millrace
