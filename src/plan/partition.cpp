#include "plan/partition.hpp"

#include <algorithm>
#include <limits>

#include "support/text.hpp"

namespace millrace::planning {
namespace {

constexpr double kUnreachable = std::numeric_limits<double>::infinity();

int group_named(const nn::Network& network, const std::vector<int>& groups,
                const std::string& name) {
  const auto first_where = [&](auto matches) {
    const auto found = std::find_if(groups.begin(), groups.end(),
                                    [&](int node) { return matches(network.nodes[node]); });
    return found == groups.end() ? -1 : static_cast<int>(found - groups.begin());
  };
  int group = first_where([&](const nn::Node& node) { return node.name == name; });
  if (group < 0) {
    group = first_where([&](const nn::Node& node) { return node.name.starts_with(name + "."); });
  }
  if (group >= 0) {
    return group;
  }
  group = first_where([&](const nn::Node& node) {
    return std::find(node.absorbed.begin(), node.absorbed.end(), name) != node.absorbed.end();
  });
  if (group >= 0) {
    const std::string& head = network.nodes[groups[group]].name;
    support::fail(
        "cannot cut before '{}', which is fused with '{}'; cut before '{}' or a later layer", name,
        head, head);
  }
  std::vector<std::string> prefixes;
  for (const int node : groups) {
    const std::string& full = network.nodes[node].name;
    std::string prefix = full.substr(0, full.find('.'));
    if (prefixes.empty() || prefixes.back() != prefix) {
      prefixes.push_back(std::move(prefix));
    }
  }
  support::fail("there is no layer '{}' to cut before; use one of {}, or a layer within one", name,
                support::join(prefixes, 24));
}

/// Minimises `combine` over the stages' costs, among cuts in which no stage costs more than `cap`.
template <typename Combine>
double best_cuts(int groups, int stages, const StageCost& cost, double cap, Combine combine,
                 std::vector<int>& cuts) {
  std::vector<double> best(groups + 1, kUnreachable);
  best[0] = 0;
  std::vector<std::vector<int>> begin_of(stages, std::vector<int>(groups + 1, 0));
  for (int stage = 0; stage < stages; ++stage) {
    std::vector<double> next(groups + 1, kUnreachable);
    for (int end = stage + 1; end <= groups - (stages - 1 - stage); ++end) {
      for (int begin = stage == 0 ? 0 : end - 1; begin >= stage; --begin) {
        const double own = cost(stage, begin, end);
        if (own > 2 * cap) {
          break;
        }
        const double total = own <= cap ? combine(best[begin], own) : kUnreachable;
        if (total < next[end]) {
          next[end] = total;
          begin_of[stage][end] = begin;
        }
      }
    }
    best = std::move(next);
  }
  cuts.assign(stages - 1, 0);
  for (int stage = stages - 1, end = groups; stage > 0; --stage) {
    end = cuts[stage - 1] = begin_of[stage][end];
  }
  return best[groups];
}

}  // namespace

StageGraph make_stage_graph(const nn::Network& network, const std::vector<int>& cuts) {
  StageGraph graph{.groups = network.indices(nn::NodeKind::layer), .edges = {0}};
  for (const int cut : cuts) {
    graph.edges.push_back(cut);
  }
  graph.edges.push_back(static_cast<int>(graph.groups.size()));
  graph.stage_of.assign(network.nodes.size(), -1);
  for (int stage = 0; stage < graph.stages(); ++stage) {
    for (int group = graph.edges[stage]; group < graph.edges[stage + 1]; ++group) {
      graph.stage_of[graph.groups[group]] = stage;
    }
  }
  for (const int loss : network.indices(nn::NodeKind::loss)) {
    graph.stage_of[loss] = graph.stages() - 1;
  }
  return graph;
}

std::vector<int> cuts_by_name(const nn::Network& network, const std::vector<std::string>& names) {
  const std::vector<int> groups = network.indices(nn::NodeKind::layer);
  std::vector<int> cuts;
  for (const std::string& name : names) {
    const int group = group_named(network, groups, name);
    if (group == 0 || std::find(cuts.begin(), cuts.end(), group) != cuts.end()) {
      support::fail("a cut before '{}' leaves a stage empty; cut before a later layer", name);
    }
    cuts.push_back(group);
  }
  std::sort(cuts.begin(), cuts.end());
  return cuts;
}

std::vector<int> balanced_cuts(int groups, int stages, const StageCost& cost) {
  if (stages > groups) {
    support::fail(
        "there are more stages ({}) than layers ({}, counting fused ones as one); use at most {} "
        "stages",
        stages, groups, groups);
  }
  // Equal numbers of groups give a first bound, which keeps the search short.
  double cap = 0;
  for (std::int64_t stage = 0; stage < stages; ++stage) {
    cap = std::max(cap, cost(static_cast<int>(stage), static_cast<int>(stage * groups / stages),
                             static_cast<int>((stage + 1) * groups / stages)));
  }
  std::vector<int> cuts;
  const auto larger = [](double before, double own) { return std::max(before, own); };
  cap = best_cuts(groups, stages, cost, cap, larger, cuts);
  const auto squares = [](double before, double own) { return before + own * own; };
  best_cuts(groups, stages, cost, cap, squares, cuts);
  return cuts;
}

}  // namespace millrace::planning
