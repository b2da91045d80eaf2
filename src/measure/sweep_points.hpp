#pragma once

// The points of a sweep, and their plans.

#include <millrace/measure.hpp>

namespace millrace::measuring {

struct SweepPoint {
  PlanOptions options;
  SweepRun run;
  int stages = 0;                    ///< With the chunks.
  std::vector<std::int64_t> rows{};  ///< That a profile should hold for it.
  std::optional<ChosenPlan> chosen{};
  Timing timing{};                    ///< Of its last round.
  std::vector<double> rounds{};       ///< The median step of each.
  std::vector<double> predictions{};  ///< From the profile before each round, if there is one.

  /// Does nothing once the run has a problem. A refusal or a divergence becomes its problem.
  void attempt(const std::function<void()>& work);
  void note_prediction(const Timeline& step);
};

/// Those that cannot be planned have their problem.
std::vector<SweepPoint> sweep_points(const Model& model, const SweepOptions& options);
void plan_points(const Model& model, const std::optional<Profile>& profile,
                 const SweepOptions& options, std::vector<SweepPoint>& points);
/// Throws InvalidArgument if no pipelined point is left.
void require_pipelined(const std::vector<SweepPoint>& points);

}  // namespace millrace::measuring
