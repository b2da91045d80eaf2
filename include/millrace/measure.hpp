#pragma once

// Timing real steps, and choosing a plan from measurements: what `millrace bench` and `sweep` do.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <millrace/planner.hpp>
#include <millrace/report.hpp>
#include <millrace/training.hpp>

namespace millrace {

struct TimingOptions {
  std::int64_t warmup = 3;  ///< Steps before the timed ones.
  std::int64_t steps = 10;
  int kept_steps = 100;           ///< The most timelines that are held at once.
  LoaderOptions loader{};         ///< The batch, the purpose and the shard are set for you.
  ProgressHandler on_progress{};  ///< What it throws ends the timing.
};

struct Timing {
  std::vector<double> seconds{};   ///< Of each timed step; of an ensemble, its slowest member's.
  std::vector<Timeline> latest{};  ///< As `job_timelines` gives them.

  [[nodiscard]] double median() const;
};

/// Trains, and times each step with events on the devices. The trainers stay traced afterwards, as
/// if their `traced_steps` were set. Waits. Joint.
[[nodiscard]] Timing time_steps(Members members, const std::shared_ptr<const Dataset>& data,
                                const TimingOptions& options = {});

/// The traced steps of the member that took longest over them, which sets an ensemble's pace.
[[nodiscard]] std::vector<Timeline> slowest_timelines(Members members);
/// Joint. The same with the devices of all processes, on one clock.
[[nodiscard]] std::vector<Timeline> job_timelines(Members members);
/// The step whose time is the median, or the shorter of the middle two. There is at least one.
[[nodiscard]] const Timeline& median_step(const std::vector<Timeline>& steps);

/// Profile::measure at those of `options.rows` at which the whole model fits one device. The others
/// are extrapolated, with a warning. `on_start` is told the sizes before each attempt. Throws
/// OutOfMemory if none fits.
[[nodiscard]] Profile profile_what_fits(
    const Model& model, const Devices& devices, ProfileOptions options,
    const WarningHandler& on_warning = {},
    const std::function<void(const std::vector<std::int64_t>&)>& on_start = {});

/// Each pass of each layer of a plan, over its largest micro-batch, in the order in which they run.
/// Unless the profile is an estimate, it times a matrix product on the first device. Waits.
[[nodiscard]] std::vector<LayerTime> layer_times(const Plan& plan, const Profile& profile,
                                                 const Devices& devices);

struct ChosenPlan {
  Plan plan;
  std::optional<Tuning> tuning{};  ///< With a profile: how it led to the plan.
};

/// `tune` if there is a profile, and else `plan`, within the memory limit. Joint: measurements
/// differ between processes, so rank 0's profile decides, and the others need none.
[[nodiscard]] ChosenPlan choose_plan(const Model& model, const PlanOptions& options,
                                     const std::optional<Profile>& profile,
                                     const TuneOptions& tune_options = {},
                                     const Processes& processes = {});

struct SweepOptions {
  PlanOptions plan{};  ///< What the points share. It sets no micro-batches.
  /// Every combination of these three is a point. By default the sizes halve a replica's rows up
  /// to five times, and the others are the plan's.
  std::vector<std::int64_t> micro_batch_sizes{};
  std::vector<std::string> schedules{};  ///< Names, or the paths of CSV files.
  std::vector<std::int64_t> stage_counts{};
  Optimizer optimizer{};
  TrainerOptions trainer{};
  TuneOptions tune{};
  /// The points take turns, so these steps are divided among up to three rounds, each with a
  /// warm-up.
  TimingOptions timing{.warmup = 1, .steps = 5};
  /// Optional: gives a profile that holds these micro-batch sizes, to cut and predict each point.
  std::function<std::optional<Profile>(const std::vector<std::int64_t>& rows)> profile{};
  /// Called before each turn of a point, for instance to load weights.
  std::function<void(Trainer&, std::size_t index, std::size_t count)> on_start{};
  /// Called after each turn, with all the runs so far.
  std::function<void(const std::vector<SweepRun>&, std::size_t count)> on_end{};
  /// More rounds follow while a point ties with the fastest, and they fit within this time in all.
  double seconds = 0;
  bool hold_cut =
      false;  ///< Points with as many stages share the cut of the fastest predicted one.
  /// Optional: measures a profile just before each turn, so that the machine's drift affects the
  /// prediction as it does the steps.
  std::function<std::optional<Profile>(const std::vector<std::int64_t>& rows)> fresh_profile{};
};

struct Sweep {
  /// One device first. Then, for each number of stages, the whole batch at once and the points.
  std::vector<SweepRun> runs;
  std::size_t best = 0;  ///< The fastest pipelined run, which the next two describe.
  ChosenPlan chosen;
  Timing timing;
};

/// Times each point on the first devices of the list. One that is refused, does not fit or diverges
/// is recorded with the reason. Throws InvalidArgument if no pipelined point can run. Waits.
[[nodiscard]] Sweep sweep(const Model& model, const Devices& devices,
                          const std::shared_ptr<const Dataset>& data, const SweepOptions& options);
/// Predicts the points and times none, so it needs no device.
[[nodiscard]] Sweep sweep(const Model& model, const Profile& profile, const SweepOptions& options);

}  // namespace millrace
