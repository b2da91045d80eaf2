#pragma once

#include <millrace/optimizer.hpp>

#include "nn/network.hpp"

namespace millrace::nn {

/// How some parameters' updates differ from the optimizer's own.
struct GroupSettings {
  double lr_scale = 1;
  std::optional<double> weight_decay{};

  friend bool operator==(const GroupSettings&, const GroupSettings&) = default;
};

/// Sets each node's `groups` to entries of the result, which holds each combination of settings
/// once. Throws InvalidArgument if a group's settings are impossible, or one of its names matches
/// no parameter.
std::vector<GroupSettings> assign_groups(Network& network,
                                         const std::vector<ParameterGroup>& groups);

/// Derives entries 1 and up of `scalars.groups` from entry 0, the optimizer's own.
void apply_groups(const std::vector<GroupSettings>& groups, double rate,
                  core::UpdateScalars& scalars);

}  // namespace millrace::nn
