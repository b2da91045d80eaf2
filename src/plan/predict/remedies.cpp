// Changes to a plan, each simulated before anyone is told to make it.

#include <algorithm>

#include <millrace/planner.hpp>

#include "plan/predict/tuning.hpp"
#include "plan/program.hpp"
#include "support/text.hpp"

namespace millrace {
namespace {

using Predictor = std::function<Prediction(const PlanOptions&)>;

class Remedies {
 public:
  Remedies(const Prediction& now, Predictor predict) : now_(now), predict_(std::move(predict)) {}

  /// Keeps the best of each kind.
  void offer(RemedyKind kind, const std::string& change, const Prediction& then) {
    const auto each_row = [](const Prediction& one) {
      return one.timeline.step_seconds / static_cast<double>(one.plan.options().batch);
    };
    const double gain = 1 - each_row(then) / each_row(now_);
    const auto same = std::ranges::find(found_, kind, &Remedy::kind);
    if (gain > 0 && same == found_.end()) {
      found_.push_back({kind, change, gain});
    } else if (gain > 0 && gain > same->gain + kClearlyMore) {
      *same = {kind, change, gain};
    }
  }

  void attempt(RemedyKind kind, const std::string& change, const PlanOptions& options) {
    const std::int64_t count =
        options.micro_batches > 0 ? options.micro_batches : now_.plan.schedule().micro_batches;
    const std::int64_t cost = count * now_.plan.schedule().stages * options.replicas *
                              (options.schedule == planning::kSearch ? kPlansInASearch : 1);
    if (cost > std::min(visits_left_, kMostVisitsEach)) {
      return;
    }
    visits_left_ -= cost;
    try {
      offer(kind, change, predict_(options));
    } catch (const InvalidArgument&) {  // NOLINT(*-empty-catch): what cannot run is no remedy.
    }
  }

  /// Those that keep the cut.
  void try_schedules() {
    PlanOptions options = now_.plan.options();
    options.custom_schedule.reset();
    for (const char* name : {"zb-h1", "zb-v", "interleaved", "1f1b", planning::kSearch}) {
      options.schedule = name;
      if (options.stages > 1 && name != now_.plan.options().schedule &&
          (std::string_view(name) != "interleaved" || options.chunks > 1)) {
        const std::string chunks =
            options.chunks > 1 ? fmt::format(" --chunks {}", options.chunks) : "";
        attempt(RemedyKind::schedule, fmt::format("--schedule {}{}", name, chunks), options);
      }
    }
  }

  [[nodiscard]] const std::vector<Remedy>& found() const { return found_; }

 private:
  /// A later change is more intricate, so it must gain this much more.
  static constexpr double kClearlyMore = 0.01;

  static constexpr std::int64_t kPlansInASearch = 8;
  static constexpr std::int64_t kMostVisitsEach = 16'384;

  /// The micro-batches, times stages and replicas, that may still be simulated: a few seconds'
  /// worth.
  std::int64_t visits_left_ = 40'000;
  const Prediction& now_;
  Predictor predict_;
  std::vector<Remedy> found_;
};

}  // namespace

std::vector<Remedy> find_remedies(const Model& model, const Prediction& now, const Profile& profile,
                                  const TuneOptions& limits) {
  const TuneOptions fixed{.memory_limit = limits.memory_limit,
                          .in_flight = limits.in_flight,
                          .on_candidate = limits.on_candidate};
  Remedies remedies(now, [&](const PlanOptions& options) {
    return planning::best_within(model, options, profile, fixed);
  });
  remedies.try_schedules();
  const PlanOptions& asked = now.plan.options();
  const int count = now.plan.schedule().micro_batches;
  const auto resized = [&](std::int64_t batch, int micro_batches) {
    PlanOptions options = asked;
    options.batch = batch;
    options.micro_batches = micro_batches;
    options.micro_batch_size = 0;
    if (asked.schedule == planning::kSearch) {
      options.custom_schedule.reset();
    }
    return options;
  };
  const std::int64_t most = planning::most_micro_batches(now.plan.program().network, asked);
  for (const int other : {2 * count, count / 2, 4 * count, count / 4}) {
    if (other >= 1 && (other < count || other <= most)) {
      remedies.attempt(RemedyKind::micro_batches, fmt::format("--micro-batches {}", other),
                       resized(asked.batch, other));
    }
  }
  for (const int other : {2 * count, count}) {
    remedies.attempt(RemedyKind::batch,
                     fmt::format("--batch {} --micro-batches {}", 2 * asked.batch, other),
                     resized(2 * asked.batch, other));
  }
  if (now.plan.device_count() > 1) {
    remedies.offer(RemedyKind::link, "a link between the devices that is twice as fast",
                   {now.plan, predict(now.plan, profile.with_link_scaled(2))});
  }
  return remedies.found();
}

std::vector<Remedy> find_remedies(const std::vector<PassCosts>& costs, const Prediction& now,
                                  const TuneOptions& limits) {
  Remedies remedies(now, [&](const PlanOptions& options) {
    return predict(costs, options,
                   {.in_flight = limits.in_flight, .on_candidate = limits.on_candidate});
  });
  remedies.try_schedules();
  PlanOptions longer = now.plan.options();
  longer.micro_batches *= 2;
  remedies.attempt(RemedyKind::batch, fmt::format("--micro-batches {}", longer.micro_batches),
                   longer);
  return remedies.found();
}

}  // namespace millrace
