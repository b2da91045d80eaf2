#pragma once

// Showing where a step's time goes: as text, as a Perfetto trace and as one HTML file. Names may
// hold any bytes; they stay text in every form.

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <millrace/plan.hpp>
#include <millrace/planner.hpp>
#include <millrace/scaling.hpp>
#include <millrace/selftest.hpp>
#include <millrace/timeline.hpp>

namespace millrace {

struct TextOptions {
  int columns = 100;   ///< The timeline fits this width, or 40 if it is less.
  bool color = false;  ///< Adds ANSI colours to the timeline, which reads the same without them.
};

/// A line for each device, an axis and a legend.
[[nodiscard]] std::string timeline_text(const Timeline& timeline, const TextOptions& options = {});
/// Each device's shares of the step.
[[nodiscard]] std::string breakdown_text(const Timeline& timeline);
/// What moves during the step, summed over the micro-batches.
[[nodiscard]] std::string ledger_text(const Timeline& timeline);

enum class RunKind : std::uint8_t {
  one_device,
  unpipelined,  ///< Cut into stages, but with the batch in one piece.
  pipelined,
};

/// One point of a sweep over micro-batch sizes.
struct SweepRun {
  RunKind kind = RunKind::pipelined;
  std::string schedule{};
  int stages = 1;
  std::int64_t micro_batch_size = 0;
  std::optional<double> measured_seconds{};
  std::optional<double> predicted_seconds{};
  std::string problem{};            ///< Why it was not measured.
  bool starves_batch_norm = false;  ///< As its plan says.
  std::optional<Plan> plan{};
  std::vector<double> step_times{};
  std::optional<double> bubble_fraction{};  ///< Of the median step.
  std::optional<std::pair<double, double>> predicted_interval{};
  bool tied = false;  ///< It cannot be told from the fastest pipelined run.

  /// The measured step, or in a sweep that times nothing, the predicted one.
  [[nodiscard]] std::optional<double> seconds() const {
    return measured_seconds || !problem.empty() ? measured_seconds : predicted_seconds;
  }
};

/// One pass of one layer over a micro-batch.
struct LayerTime {
  std::string layer{};
  int stage = 0;
  Activity pass = Activity::forward;  ///< Recomputation counts towards the input gradient.
  double seconds = 0;
  double arithmetic_share = 0;  ///< Its FLOP/s over those of a large matrix product.
  double bandwidth_share = 0;   ///< Its bytes a second over those of a copy. Caches can pass 1.
};

[[nodiscard]] std::string layers_text(const std::vector<LayerTime>& layers);

/// The fastest run with stages that leaves batch norm its rows, or null.
[[nodiscard]] const SweepRun* best_for_training(const std::vector<SweepRun>& runs);

/// A table with the speed-ups over the baselines among the runs.
[[nodiscard]] std::string sweep_text(const std::vector<SweepRun>& runs);

/// A line for each run, after a heading, with the keys of `to_json` but `step_times`.
[[nodiscard]] std::string sweep_csv(const std::vector<SweepRun>& runs);

/// One line on the stages, the replicas and the batch. `where` follows the replicas: " on cuda:0".
[[nodiscard]] std::string summary_text(const Plan& plan, const std::string& where = "");
/// Tables of the stages, the micro-batches and the memory.
[[nodiscard]] std::string plan_text(const Plan& plan);
/// Tables of the efficiency, of what is lost and of the devices' sensors, then the findings. `rows`
/// is each replica's batch.
[[nodiscard]] std::string scaling_text(const Scaling& scaling, std::int64_t rows,
                                       const TextOptions& options = {});
/// A line for each check and precision, with the device that did worst, then each failure.
[[nodiscard]] std::string selftest_text(const std::vector<SelftestRow>& rows);
[[nodiscard]] std::string devices_text(const std::vector<DeviceInfo>& devices);

// JSON, with the keys that the command line's manual lists. These three give an object.
[[nodiscard]] std::string to_json(const Plan& plan);
[[nodiscard]] std::string to_json(const Timeline& timeline);
[[nodiscard]] std::string to_json(const Scaling& scaling, std::int64_t rows);
// These give a list.
[[nodiscard]] std::string to_json(const std::vector<LayerTime>& layers);
[[nodiscard]] std::string to_json(const std::vector<SweepRun>& runs);
[[nodiscard]] std::string to_json(const std::vector<SelftestRow>& rows);
[[nodiscard]] std::string to_json(const std::vector<DeviceInfo>& devices);

/// All that is known about one plan. Whatever is missing is left out of what is shown.
struct Study {
  Plan plan;
  std::string title{};
  std::vector<std::pair<std::string, std::string>> settings{};  ///< Names and values to list.
  std::vector<std::string> device_names{};
  std::optional<Timeline> measured{};
  std::optional<Timeline> predicted{};
  /// `tune` for the plan's options with the cut left open, from the profile behind `predicted`.
  std::optional<Tuning> alternatives{};
  std::vector<std::string> reasons{};  ///< Why the planner chose this plan.
  std::vector<SweepRun> sweep{};
  bool has_model = true;           ///< False if `PassCosts` stand in for it.
  bool shared_hardware = false;    ///< The devices that were measured share a GPU or cores.
  bool simulated = false;          ///< The devices that were measured or profiled are not real.
  std::vector<Remedy> remedies{};  ///< From `find_remedies`. Findings suggest no other settings.
  std::vector<Prediction> compared{};  ///< Other schedules, to draw on the same scale.
  std::vector<LayerTime> layers{};
};

/// What slows the step and what to do about it, in plain words, the most important first.
[[nodiscard]] std::vector<std::string> findings(const Study& study);

/// Writes one HTML file that needs no other and no network, replacing `path` atomically.
void write_report(const std::string& path, const Study& study);

/// Writes Chrome's JSON trace format, which Perfetto opens: a process for each device, a track for
/// each stream, and arrows from producers to consumers. Replaces `path` atomically.
void write_trace(const std::string& path, const std::vector<Timeline>& steps,
                 const std::vector<std::string>& device_names = {});
/// Also has each device's activation memory over time. If the study has `layers`, each pass is
/// divided among them in proportion to those times.
void write_trace(const std::string& path, const std::vector<Timeline>& steps, const Study& study);

}  // namespace millrace
