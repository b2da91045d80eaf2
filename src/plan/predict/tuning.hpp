#pragma once

// The parts of `tune` other than its list of candidates.

#include <functional>

#include <millrace/planner.hpp>

#include "plan/request.hpp"

namespace millrace::planning {

/// The name of the schedule that the planner searches for.
inline constexpr const char* kSearch = "search";

struct RankedCut {
  std::vector<std::string> split_before;
  double period = 0;  ///< In the quick model of period.hpp.
};

/// The best cuts that the quick model finds for this request's schedule, the best first. It plays
/// about `effort` actions in all.
std::vector<RankedCut> cuts_by_profile(const nn::Network& network, const Request& request,
                                       const Profile& profile, std::int64_t effort);

/// The micro-batches that the fullest device holds at once, with one on each of its chunks as one.
int in_flight(const Plan& plan);
bool fits(const Plan& plan, const TuneOptions& limits);
[[noreturn]] void refuse_in_flight(int needed, int limit);

/// `start` with the best schedule that is found within the limits, and with a lower bound. If none
/// fits, the smallest. Up to `latency` of a transfer's time does not keep its link.
Prediction with_searched_schedule(const Prediction& start, const TuneOptions& limits,
                                  double latency,
                                  const std::function<Prediction(const PlanOptions&)>& predict);

/// The plan of these options, whose cut is named, and any schedule that they leave to search for.
/// It is not verified, so it is only for comparing. Throws OutOfMemory if it does not fit.
Prediction best_within(const Model& model, const PlanOptions& options, const Profile& profile,
                       const TuneOptions& limits);

Candidate candidate_of(const Prediction& tried, const TuneOptions& limits);

std::vector<std::string> explain(const Tuning& tuning, const PlanOptions& asked,
                                 const TuneOptions& open);

}  // namespace millrace::planning
