#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include <millrace/optimizer.hpp>

#include "nn/layer.hpp"

namespace millrace::nn {

enum class NodeKind : std::uint8_t {
  input,   ///< A field of the batch, converted on each stage that reads it.
  target,  ///< A field of the batch, used as it is.
  layer,
  loss,
};

enum class LossKind : std::uint8_t { cross_entropy, mse, custom };

/// The group of a parameter that does not train.
constexpr int kFrozen = -1;

/// A node has one output, so its index also names that value.
struct Node {
  std::string name;
  NodeKind kind = NodeKind::layer;
  std::vector<int> inputs;
  LayerPointer layer;     ///< Null for a target.
  Field field;            ///< Of an input or a target.
  bool derived = false;   ///< A target that the trainer works out, and that no caller gives.
  float loss_weight = 0;  ///< Only a loss has a weight and a kind.
  LossKind loss_kind = LossKind::mse;
  std::vector<std::string> absorbed;  ///< The layers that were fused into this one.
  std::vector<int> groups;  ///< For each parameter: its entry of UpdateScalars::groups, or kFrozen.
  bool needs_gradient = false;  ///< It trains, or follows a node that does, and leads to a loss.
  /// Of a convolution: the norm that is folded into it. That changes their rounding, so the two
  /// always run together, on the norm's stage.
  int follows = -1;
  /// After `fuse_within_stages`: the node whose work this one's layer does too, if any.
  int inner = -1;

  [[nodiscard]] const Signature& signature() const { return layer->signature(); }
  [[nodiscard]] const Shape& shape() const { return layer ? signature().output : field.shape; }
  /// Null unless the layer was made from that kind of recipe.
  template <typename Kind>
  [[nodiscard]] const Kind* recipe() const {
    return layer ? std::get_if<Kind>(&signature().recipe) : nullptr;
  }
  [[nodiscard]] bool trains() const {
    return std::any_of(groups.begin(), groups.end(), [](int group) { return group != kFrozen; });
  }
  [[nodiscard]] bool runs_weight_pass() const { return signature().has_weight_pass && trains(); }
  /// Whether its result in training depends on the other rows of a run.
  [[nodiscard]] bool takes_statistics() const { return layer && signature().piece_sum_bytes > 0; }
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
/// last of them; the losses come last; images that only convolutions read are padded or folded for
/// tensor cores unless the precision is fp32; and `groups`, `needs_gradient` and `follows` are set.
/// Throws InvalidArgument if a value is never used.
Network fuse(const Network& network, Precision precision,
             const std::vector<ParameterGroup>& groups = {}, bool inference_only = false);

/// Fuses further, where two nodes share a stage: a norm goes into the residual add or the max
/// pooling that alone reads it. The result has the bits of the two, so a cut may still part them.
/// A convolution goes into the norm that it `follows`. The nodes keep their numbers, and one that
/// became `inner` is left without a stage. Norms that stop halfway, because they `share_runs` with
/// other replicas, stay apart.
void fuse_within_stages(Network& network, std::vector<int>& stage_of, bool share_runs);

}  // namespace millrace::nn
