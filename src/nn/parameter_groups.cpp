#include "nn/parameter_groups.hpp"

#include <cmath>

#include "nn/state.hpp"
#include "support/text.hpp"

namespace millrace::nn {
namespace {

void require_group_settings(const ParameterGroup& group, std::size_t index) {
  if (group.names.empty()) {
    support::fail("parameter group {} names nothing; give it names, or leave it out", index);
  }
  const double decay = group.weight_decay.value_or(0);
  const bool valid = group.lr_scale >= 0 && decay >= 0 && std::isfinite(group.lr_scale + decay);
  if (!valid) {
    support::fail(
        "the parameter group of '{}' has an lr_scale of {} and a weight decay of {}; use finite "
        "values of 0 or more",
        group.names[0], group.lr_scale, decay);
  }
}

[[noreturn]] void refuse_group_name(const Network& network, const std::string& name) {
  std::vector<std::string> prefixes;
  for (const Node& node : network.nodes) {
    std::string prefix = node.name.substr(0, node.name.find('.'));
    if (!node.groups.empty() && (prefixes.empty() || prefixes.back() != prefix)) {
      prefixes.push_back(std::move(prefix));
    }
  }
  support::fail("no parameter is called '{}' or lies under it; use one of {}, or a name within one",
                name, support::join(prefixes, 24));
}

/// Says whether any parameter matched.
bool assign_matching(Network& network, const std::string& name, int group) {
  bool matched = false;
  for (Node& node : network.nodes) {
    for (std::size_t i = 0; i < node.groups.size(); ++i) {
      if (name_matches(name, state_name(node, node.signature().parameters[i]))) {
        matched = true;
        node.groups[i] = node.groups[i] == 0 ? group : node.groups[i];
      }
    }
  }
  return matched;
}

}  // namespace

void assign_groups(Network& network, const std::vector<ParameterGroup>& groups) {
  if (groups.size() >= core::kMaxParameterGroups) {
    support::fail("there are {} parameter groups; merge some, to leave at most {}", groups.size(),
                  core::kMaxParameterGroups - 1);
  }
  for (Node& node : network.nodes) {
    node.groups.assign(node.layer ? node.signature().parameters.size() : 0, 0);
  }
  for (std::size_t index = 0; index < groups.size(); ++index) {
    require_group_settings(groups[index], index);
    const int group = groups[index].frozen ? kFrozen : static_cast<int>(index) + 1;
    for (const std::string& name : groups[index].names) {
      if (!assign_matching(network, name, group)) {
        refuse_group_name(network, name);
      }
    }
  }
}

void apply_groups(const std::vector<ParameterGroup>& groups, double rate,
                  core::UpdateScalars& scalars) {
  for (std::size_t index = 0; index < groups.size(); ++index) {
    scalars.groups[index + 1] = {
        static_cast<float>(rate * groups[index].lr_scale),
        static_cast<float>(groups[index].weight_decay.value_or(scalars.groups[0].weight_decay))};
  }
}

}  // namespace millrace::nn
