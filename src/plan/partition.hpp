#pragma once

#include <functional>
#include <string>
#include <vector>

#include "nn/network.hpp"

namespace millrace::planning {

/// A fused network cut into stages. Its layers are numbered in running order, and a cut may
/// fall between any two. A batch norm with its add and ReLU counts as one.
struct StageGraph {
  std::vector<int> layers;  ///< The node of each layer.
  /// Stage s runs the layers from edges[s] up to edges[s + 1]. The last also runs the losses,
  /// and a convolution that follows a norm goes with that.
  std::vector<int> edges;
  std::vector<int> stage_of;  ///< For each node; -1 for a field, which goes to all who read it.

  [[nodiscard]] int stages() const { return static_cast<int>(edges.size()) - 1; }
};

/// `cuts` are the first layers of all stages but the first, ascending.
StageGraph make_stage_graph(const nn::Network& network, const std::vector<int>& cuts);

/// Throws InvalidArgument for a name that is unknown, repeated or inside a fused layer.
std::vector<int> cuts_by_name(const nn::Network& network, const std::vector<std::string>& names);

/// The cost of running the layers from `begin` up to `end` as the given stage. It must not fall
/// when the range grows by more than the cost of a cut.
using StageCost = std::function<double(int stage, int begin, int end)>;

/// The cuts that minimise the dearest stage and, among those, the sum of squared costs.
std::vector<int> balanced_cuts(int layers, int stages, const StageCost& cost);

}  // namespace millrace::planning
