#include <algorithm>

#include "plan/predict/tuning.hpp"
#include "plan/program.hpp"
#include "support/text.hpp"

namespace millrace::planning {
namespace {

std::string milliseconds(double seconds) {
  return fmt::format("{:.{}f} ms", 1e3 * seconds, seconds < 0.1 ? 2 : 0);
}

std::string cut_reason(const Prediction& best) {
  const auto [idlest, busiest] = std::minmax_element(
      best.timeline.devices.begin(), best.timeline.devices.end(),
      [](const Breakdown& a, const Breakdown& b) { return a.busy() < b.busy(); });
  return fmt::format(
      "Cut before {}: the busiest device then computes for {} and the idlest for {}.",
      support::join(best.plan.options().split_before, 8), milliseconds(busiest->busy()),
      milliseconds(idlest->busy()));
}

/// The fastest candidate that fits and matches.
template <typename Matches>
const Candidate* fastest(const Tuning& tuning, Matches matches) {
  const auto found =
      std::find_if(tuning.candidates.begin(), tuning.candidates.end(),
                   [&](const Candidate& other) { return other.fits && matches(other.options); });
  return found == tuning.candidates.end() ? nullptr : &*found;
}

std::string count_reason(const Tuning& tuning) {
  const PlanOptions& chosen = tuning.best.plan.options();
  std::string text = fmt::format("Micro-batches: {}, of up to {} rows, for a step of {}.",
                                 chosen.micro_batches, tuning.best.plan.micro_batch_rows()[0],
                                 milliseconds(tuning.best.timeline.step_seconds));
  const auto alternative = [&](bool fewer, const char* drawback) {
    const Candidate* other = fastest(tuning, [&](const PlanOptions& options) {
      return options.schedule == chosen.schedule &&
             (fewer ? options.micro_batches < chosen.micro_batches
                    : options.micro_batches > chosen.micro_batches);
    });
    if (other != nullptr) {
      text += fmt::format(" With {}, {}: {}.", other->options.micro_batches, drawback,
                          milliseconds(other->step_seconds));
    }
  };
  alternative(true, "the pipeline is idle for longer");
  alternative(false, "small passes cost more per row");
  return text;
}

std::string schedule_reason(const Tuning& tuning) {
  const std::string& chosen = tuning.best.plan.options().schedule;
  const Candidate* next =
      fastest(tuning, [&](const PlanOptions& options) { return options.schedule != chosen; });
  std::string text =
      fmt::format("Schedule: {}, which leaves the devices idle for {:.1f}% of the step.", chosen,
                  100 * tuning.best.timeline.bubble_fraction());
  if (next != nullptr) {
    text += fmt::format(" The best other one, {}, takes {} against {}.", next->options.schedule,
                        milliseconds(next->step_seconds),
                        milliseconds(tuning.best.timeline.step_seconds));
  }
  return text;
}

std::string network_reason(const Prediction& best, const Candidate& other) {
  const bool other_wins = other.step_seconds < best.timeline.step_seconds;
  const bool stages_cross = (other.options.neighbours == Neighbours::replicas) == other_wins;
  const auto [faster, slower] = std::minmax(other.step_seconds, best.timeline.step_seconds);
  return fmt::format(
      "{} should cross the network{}: a step takes {}, against {} if the {} do.",
      stages_cross ? "Stages" : "Replicas",
      !other_wins    ? ", as they do here"
      : stages_cross ? fmt::format(" (--neighbours replicas, with each replica in {} processes)",
                                   other.options.processes_per_replica)
                     : " (--neighbours stages)",
      milliseconds(faster), milliseconds(slower), stages_cross ? "replicas" : "stages");
}

void compare(const Tuning& tuning, const std::optional<Candidate>& other, const std::string& name,
             std::vector<std::string>& reasons) {
  const double own = tuning.best.timeline.step_seconds;
  if (other && other->step_seconds < own) {
    reasons.push_back(fmt::format(
        "{} would be faster: {} against {}{}.", name, milliseconds(other->step_seconds),
        milliseconds(own),
        other->fits
            ? ""
            : ", but it needs " + support::format_bytes(other->device_bytes) + " per device"));
  }
}

}  // namespace

Candidate candidate_of(const Prediction& tried, const TuneOptions& limits) {
  return {tried.plan.options(), tried.timeline.step_seconds, tried.plan.fullest_device_bytes(),
          fits(tried.plan, limits)};
}

std::vector<std::string> explain(const Tuning& tuning, const PlanOptions& asked,
                                 const TuneOptions& open) {
  const Plan& plan = tuning.best.plan;
  std::vector<std::string> reasons;
  if (asked.split_before.empty() && !plan.options().split_before.empty()) {
    reasons.push_back(cut_reason(tuning.best));
  }
  if (open.choose_micro_batches && !asked.custom_schedule) {
    reasons.push_back(count_reason(tuning));
  }
  if (open.choose_schedule && !asked.custom_schedule) {
    reasons.push_back(schedule_reason(tuning));
  }
  if (const Candidate& first = tuning.candidates.front();
      open.memory_limit > 0 && first.device_bytes > open.memory_limit) {
    reasons.push_back(fmt::format("A step of {} would need {} per device, past the limit of {}.",
                                  milliseconds(first.step_seconds),
                                  support::format_bytes(first.device_bytes),
                                  support::format_bytes(open.memory_limit)));
  }
  if (tuning.other_neighbours) {
    reasons.push_back(network_reason(tuning.best, *tuning.other_neighbours));
  }
  compare(tuning, tuning.one_device, "One device", reasons);
  compare(tuning, tuning.plain_replicas,
          fmt::format("Using all {} devices as plain replicas", plan.device_count()), reasons);
  if (plan.schedule().micro_batches > 1 && plan.options().norm_rows == 0 &&
      uses_batch_statistics(plan.program().network)) {
    reasons.push_back(fmt::format(
        "Batch norm takes its statistics from each micro-batch's {} rows, so another micro-batch "
        "size trains differently, unless --norm-rows fixes them.",
        plan.micro_batch_rows()[0]));
  }
  return reasons;
}

}  // namespace millrace::planning
