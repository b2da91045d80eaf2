#include "plan/partition.hpp"

#include <algorithm>
#include <limits>

#include "support/text.hpp"

namespace millrace::planning {
namespace {

constexpr double kUnreachable = std::numeric_limits<double>::infinity();

int layer_named(const nn::Network& network, const std::vector<int>& layers,
                const std::string& name) {
  const auto first_where = [&](auto matches) {
    const auto found = std::find_if(layers.begin(), layers.end(),
                                    [&](int node) { return matches(network.nodes[node]); });
    return found == layers.end() ? -1 : static_cast<int>(found - layers.begin());
  };
  int layer = first_where([&](const nn::Node& node) { return node.name == name; });
  if (layer < 0) {
    layer = first_where([&](const nn::Node& node) { return node.name.starts_with(name + "."); });
  }
  if (layer >= 0) {
    return layer;
  }
  layer = first_where([&](const nn::Node& node) {
    return std::find(node.absorbed.begin(), node.absorbed.end(), name) != node.absorbed.end();
  });
  if (layer >= 0) {
    const std::string& head = network.nodes[layers[layer]].name;
    support::fail(
        "cannot cut before '{}', which is fused with '{}'; cut before '{}' or a later layer", name,
        head, head);
  }
  std::vector<std::string> prefixes;
  for (const int node : layers) {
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
double best_cuts(int layers, int stages, const StageCost& cost, double cap, Combine combine,
                 std::vector<int>& cuts) {
  std::vector<double> best(layers + 1, kUnreachable);
  best[0] = 0;
  std::vector<std::vector<int>> begin_of(stages, std::vector<int>(layers + 1, 0));
  for (int stage = 0; stage < stages; ++stage) {
    std::vector<double> next(layers + 1, kUnreachable);
    for (int end = stage + 1; end <= layers - (stages - 1 - stage); ++end) {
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
  for (int stage = stages - 1, end = layers; stage > 0; --stage) {
    end = cuts[stage - 1] = begin_of[stage][end];
  }
  return best[layers];
}

}  // namespace

StageGraph make_stage_graph(const nn::Network& network, const std::vector<int>& cuts) {
  StageGraph graph{.layers = network.indices(nn::NodeKind::layer), .edges = {0}};
  for (const int cut : cuts) {
    graph.edges.push_back(cut);
  }
  graph.edges.push_back(static_cast<int>(graph.layers.size()));
  graph.stage_of.assign(network.nodes.size(), -1);
  for (int stage = 0; stage < graph.stages(); ++stage) {
    for (int layer = graph.edges[stage]; layer < graph.edges[stage + 1]; ++layer) {
      graph.stage_of[graph.layers[layer]] = stage;
    }
  }
  for (const int node : graph.layers) {
    if (const int norm = network.nodes[node].follows; norm >= 0) {
      graph.stage_of[node] = graph.stage_of[norm];
    }
  }
  for (const int loss : network.indices(nn::NodeKind::loss)) {
    graph.stage_of[loss] = graph.stages() - 1;
  }
  return graph;
}

std::vector<int> cuts_by_name(const nn::Network& network, const std::vector<std::string>& names) {
  const std::vector<int> layers = network.indices(nn::NodeKind::layer);
  std::vector<int> cuts;
  for (const std::string& name : names) {
    const int layer = layer_named(network, layers, name);
    if (layer == 0 || std::find(cuts.begin(), cuts.end(), layer) != cuts.end()) {
      support::fail("a cut before '{}' leaves a stage empty; cut before a later layer", name);
    }
    cuts.push_back(layer);
  }
  std::sort(cuts.begin(), cuts.end());
  return cuts;
}

std::vector<int> balanced_cuts(int layers, int stages, const StageCost& cost) {
  if (stages > layers) {
    support::fail(
        "there are more stages ({}) than layers ({}, counting fused ones as one); use at most {} "
        "stages",
        stages, layers, layers);
  }
  // Equal numbers of layers give a first bound, which keeps the search short.
  double cap = 0;
  for (std::int64_t stage = 0; stage < stages; ++stage) {
    cap = std::max(cap, cost(static_cast<int>(stage), static_cast<int>(stage * layers / stages),
                             static_cast<int>((stage + 1) * layers / stages)));
  }
  std::vector<int> cuts;
  const auto larger = [](double before, double own) { return std::max(before, own); };
  cap = best_cuts(layers, stages, cost, cap, larger, cuts);
  const auto squares = [](double before, double own) { return before + own * own; };
  best_cuts(layers, stages, cost, cap, squares, cuts);
  return cuts;
}

}  // namespace millrace::planning
