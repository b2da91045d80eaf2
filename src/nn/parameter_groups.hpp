#pragma once

#include <millrace/optimizer.hpp>

#include "nn/network.hpp"

namespace millrace::nn {

/// Sets each node's `groups`. Throws InvalidArgument if a group's settings are impossible, or one
/// of its names matches no parameter.
void assign_groups(Network& network, const std::vector<ParameterGroup>& groups);

/// Derives entries 1 and up of `scalars.groups` from entry 0, the optimizer's own.
void apply_groups(const std::vector<ParameterGroup>& groups, double rate,
                  core::UpdateScalars& scalars);

}  // namespace millrace::nn
