#pragma once

#include <algorithm>
#include <string>
#include <variant>
#include <vector>

#include <millrace/optimizer.hpp>

#include "nn/layers.hpp"

namespace millrace::nn {

enum class NodeKind : std::uint8_t {
  input,   ///< A field of the batch, converted on each stage that reads it.
  target,  ///< A field of the batch, used as it is.
  layer,
  loss,
};

struct ReluRecipe {};
struct AddRecipe {};
struct DropoutRecipe {
  float probability = 0;
};

/// The settings that `fuse` needs to build a layer again in another form, or that change no shape.
using Recipe = std::variant<std::monostate, InputOptions, Conv2dOptions, BatchNormOptions,
                            ReluRecipe, AddRecipe, DropoutRecipe>;

/// In place of a parameter's group.
constexpr int kFrozen = -1;

/// A node has one output, so its index also names that value.
struct Node {
  std::string name;
  NodeKind kind = NodeKind::layer;
  std::vector<int> inputs;
  LayerPointer layer;  ///< Null for a target.
  Recipe recipe;
  Field field;            ///< Of an input or a target.
  float loss_weight = 0;  ///< This and the next are of a loss.
  LossKind loss_kind = LossKind::mse;
  std::vector<std::string> absorbed;  ///< The layers that were fused into this one.
  std::vector<int> groups;  ///< For each parameter: its entry of UpdateScalars::groups, or kFrozen.
  bool needs_gradient = false;  ///< It trains, or follows a node that does, and leads to a loss.

  [[nodiscard]] const Signature& signature() const { return layer->signature(); }
  [[nodiscard]] const Shape& shape() const { return layer ? signature().output : field.shape; }
  [[nodiscard]] bool trains() const {
    return std::any_of(groups.begin(), groups.end(), [](int group) { return group != kFrozen; });
  }
  [[nodiscard]] bool runs_weight_pass() const { return signature().has_weight_pass && trains(); }
  [[nodiscard]] bool is_field() const {
    return kind == NodeKind::input || kind == NodeKind::target;
  }
};

struct Output {
  std::string name;
  int node = 0;
};

/// Nodes in an order in which they can run.
struct Network {
  std::vector<Node> nodes;
  std::vector<Output> outputs;

  [[nodiscard]] int size() const { return static_cast<int>(nodes.size()); }
  /// The indices of the nodes of one kind, ascending.
  [[nodiscard]] std::vector<int> indices(NodeKind kind) const;
};

/// The network as it runs. Batch norm, residual add and ReLU become one node, at the place of the
/// last of them; the losses come last; images that only convolutions read get their channels padded
/// for tensor cores unless the precision is fp32; and `groups` and `needs_gradient` are set. Throws
/// InvalidArgument if a value is never used.
Network fuse(const Network& network, Precision precision,
             const std::vector<ParameterGroup>& groups = {});

}  // namespace millrace::nn
