#pragma once

// The parts of `tune` other than the search.

#include <millrace/planner.hpp>

#include "plan/request.hpp"

namespace millrace::planning {

/// The cut that minimises the slowest stage, given the device that each stage is on. A stage is
/// never faster than the link that carries its results away.
std::vector<std::string> cut_by_profile(const nn::Network& network, const Request& request,
                                        const Profile& profile);

Candidate candidate_of(const Plan& plan, const Timeline& timeline, std::int64_t memory_limit);

std::vector<std::string> explain(const Tuning& tuning, const PlanOptions& asked,
                                 const TuneOptions& open);

}  // namespace millrace::planning
