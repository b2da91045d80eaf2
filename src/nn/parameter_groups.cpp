#include "nn/parameter_groups.hpp"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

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

/// A parameter, and what the groups so far have made of it.
struct Grouped {
  std::string name;
  int* entry = nullptr;  ///< In its node's `groups`.
  GroupSettings settings{};
  bool frozen = false;
  bool taken = false;  ///< By a group that does not combine.
};

void add_group(const Network& network, const ParameterGroup& group,
               std::vector<Grouped>& parameters) {
  std::set<Grouped*> named;
  for (const std::string& name : group.names) {
    bool matched = false;
    for (Grouped& parameter : parameters) {
      if (name_matches(name, parameter.name)) {
        matched = true;
        named.insert(&parameter);
      }
    }
    if (!matched) {
      refuse_group_name(network, name);
    }
  }
  for (Grouped* parameter : named) {
    if (group.combines || !std::exchange(parameter->taken, true)) {
      GroupSettings& settings = parameter->settings;
      settings.lr_scale *= group.lr_scale;
      if (group.weight_decay && (group.combines || !settings.weight_decay)) {
        settings.weight_decay = group.weight_decay;
      }
      parameter->frozen = parameter->frozen || group.frozen;
    }
  }
}

}  // namespace

std::vector<GroupSettings> assign_groups(Network& network,
                                         const std::vector<ParameterGroup>& groups) {
  std::vector<Grouped> parameters;
  for (Node& node : network.nodes) {
    node.groups.assign(node.layer ? node.signature().parameters.size() : 0, 0);
    for (std::size_t i = 0; i < node.groups.size(); ++i) {
      parameters.push_back({state_name(node, node.signature().parameters[i]), &node.groups[i]});
    }
  }
  for (std::size_t index = 0; index < groups.size(); ++index) {
    require_group_settings(groups[index], index);
    add_group(network, groups[index], parameters);
  }
  std::vector<GroupSettings> table(1);
  for (const Grouped& parameter : parameters) {
    const auto found = std::find(table.begin(), table.end(), parameter.settings);
    *parameter.entry = parameter.frozen ? kFrozen : static_cast<int>(found - table.begin());
    if (!parameter.frozen && found == table.end()) {
      table.push_back(parameter.settings);
    }
  }
  if (table.size() > core::kMaxParameterGroups) {
    support::fail(
        "the parameter groups make {} different pairs of a rate and a weight decay; merge some, to "
        "leave at most {}",
        table.size() - 1, core::kMaxParameterGroups - 1);
  }
  return table;
}

void apply_groups(const std::vector<GroupSettings>& groups, double rate,
                  core::UpdateScalars& scalars) {
  for (std::size_t index = 1; index < groups.size(); ++index) {
    scalars.groups[index] = {
        static_cast<float>(rate * groups[index].lr_scale),
        static_cast<float>(groups[index].weight_decay.value_or(scalars.groups[0].weight_decay))};
  }
}

}  // namespace millrace::nn
