#include "nn/network.hpp"

#include <algorithm>
#include <utility>

#include "nn/layers/layers.hpp"
#include "nn/parameter_groups.hpp"
#include "support/text.hpp"

namespace millrace::nn {
namespace {

constexpr int kOutputUse = -1;

/// For each node, the nodes that read it, once per read. A model output counts as kOutputUse.
std::vector<std::vector<int>> find_uses(const Network& network) {
  std::vector<std::vector<int>> uses(network.nodes.size());
  for (int index = 0; index < network.size(); ++index) {
    for (const int input : network.nodes[index].inputs) {
      uses[input].push_back(index);
    }
  }
  for (const Output& output : network.outputs) {
    uses[output.node].push_back(kOutputUse);
  }
  return uses;
}

void require_all_used(const Network& network, const std::vector<std::vector<int>>& uses) {
  if (network.indices(NodeKind::layer).empty()) {
    support::fail("the model has no layers; add some before planning");
  }
  for (int index = network.size() - 1; index >= 0; --index) {
    const Node& node = network.nodes[index];
    if (uses[index].empty() && node.kind != NodeKind::loss) {
      support::fail("nothing uses '{}'; remove it, or pass it to a layer, a loss or Model::output",
                    node.name);
    }
  }
}

bool is_plain_conv(const Node& node) {
  const auto* conv = node.recipe<Conv2dOptions>();
  return conv != nullptr && conv->groups == 1 && !conv->transposed && conv->dilation.height == 1 &&
         conv->dilation.width == 1;
}

void lay_out_images(Network& network, const std::vector<std::vector<int>>& uses,
                    Precision precision) {
  for (const int index : network.indices(NodeKind::input)) {
    Node& input = network.nodes[index];
    const auto is_conv = [&](int use) {
      return use != kOutputUse && is_plain_conv(network.nodes[use]);
    };
    if (!std::all_of(uses[index].begin(), uses[index].end(), is_conv)) {
      continue;
    }
    const Shape& shape = input.field.shape;
    const ImageLayout layout = layout_for(
        shape, precision,
        uses[index].size() == 1 ? network.nodes[uses[index][0]].recipe<Conv2dOptions>() : nullptr);
    input.layer = make_input(shape, layout, *input.recipe<InputOptions>());
    for (const int use : uses[index]) {
      Node& conv = network.nodes[use];
      conv.layer = make_conv2d(shape, layout, *conv.recipe<Conv2dOptions>());
    }
  }
}

/// Merges each batch norm, add and ReLU that can run as one layer into the last of their nodes, and
/// likewise a batch norm and any other pointwise function.
/// Returns which nodes are left.
std::vector<bool> merge_layers(Network& network, const std::vector<std::vector<int>>& uses) {
  std::vector<bool> kept(network.nodes.size(), true);
  std::vector<bool> has_relu(network.nodes.size(), false);
  const auto open = [&](int index) { return uses[index].size() == 1 && !has_relu[index]; };
  for (int index = 0; index < network.size(); ++index) {
    Node& node = network.nodes[index];
    const Activation* function = node.recipe<Activation>();
    const bool relu = function != nullptr;
    const auto head = std::find_if(node.inputs.begin(), node.inputs.end(), [&](int input) {
      const Node& source = network.nodes[input];
      const bool norm = source.recipe<NormRecipe>() != nullptr;
      if (relu && *function == Activation::relu) {
        return open(input) && (norm || source.recipe<AddRecipe>() != nullptr);
      }
      return open(input) && norm && source.absorbed.empty() &&
             (relu || node.recipe<AddRecipe>() != nullptr);
    });
    if (head == node.inputs.end()) {
      continue;
    }
    Node fused = network.nodes[*head];
    kept[*head] = false;
    if (!relu) {
      fused.inputs.push_back(node.inputs[head == node.inputs.begin() ? 1 : 0]);
    }
    const auto* norm = fused.recipe<NormRecipe>();
    fused.layer =
        norm != nullptr
            ? make_batch_norm(fused.shape(), {.options = norm->options,
                                              .frozen = norm->frozen,
                                              .residual = fused.inputs.size() == 2,
                                              .relu = relu,
                                              .function = relu ? *function : Activation::relu})
            : make_sum(fused.shape(), 2, true);
    fused.absorbed.push_back(node.name);
    has_relu[index] = relu;
    node = std::move(fused);
  }
  return kept;
}

void mark_gradients(Network& network) {
  std::vector<bool> leads_to_loss(network.nodes.size(), false);
  for (int index = network.size() - 1; index >= 0; --index) {
    const Node& node = network.nodes[index];
    if (node.kind == NodeKind::loss || leads_to_loss[index]) {
      leads_to_loss[index] = true;
      for (const int input : node.inputs) {
        leads_to_loss[input] = true;
      }
    }
  }
  for (int index = 0; index < network.size(); ++index) {
    Node& node = network.nodes[index];
    const auto needs = [&](int input) { return network.nodes[input].needs_gradient; };
    node.needs_gradient =
        !node.is_field() && leads_to_loss[index] &&
        (node.trains() || std::any_of(node.inputs.begin(), node.inputs.end(), needs));
  }
}

void mark_followers(Network& network, bool inference_only) {
  const std::vector<std::vector<int>> uses = find_uses(network);
  for (int index = 0; index < network.size(); ++index) {
    const Node& node = network.nodes[index];
    const auto* norm = node.recipe<NormRecipe>();
    if (norm == nullptr || norm->maps() ||
        !(inference_only || (norm->frozen && !node.needs_gradient))) {
      continue;
    }
    Node& source = network.nodes[node.inputs[0]];
    if (is_plain_conv(source) && !source.recipe<Conv2dOptions>()->bias &&
        !source.signature().folds_weights && uses[node.inputs[0]].size() == 1) {
      source.follows = index;
    }
  }
}

/// What `outer` becomes if it takes in the norm that makes its last input. Nothing if it cannot.
std::optional<NormRecipe> recipe_with(const Node& outer, NormRecipe inner) {
  if (const auto* pool = outer.recipe<MaxPoolRecipe>();
      pool != nullptr && core::norm_can_pool(pool->shape.window) && inner.relu && !inner.maps() &&
      !inner.residual) {
    inner.pool = pool->shape;
    return inner;
  }
  if (const auto* norm = outer.recipe<NormRecipe>(); norm != nullptr && norm->residual &&
                                                     norm->frozen == inner.frozen && !inner.relu &&
                                                     !inner.residual) {
    NormRecipe both = *norm;
    both.shortcut = inner.options;
    return both;
  }
  return std::nullopt;
}

}  // namespace

void fuse_within_stages(Network& network, std::vector<int>& stage_of, bool share_runs) {
  const std::vector<std::vector<int>> uses = find_uses(network);
  for (int index = 0; index < network.size(); ++index) {
    Node& outer = network.nodes[index];
    if (outer.kind != NodeKind::layer) {
      continue;
    }
    if (const Node& conv = network.nodes[outer.inputs[0]]; conv.follows == index) {
      outer.layer = make_normalised_conv(network.nodes[conv.inputs[0]].shape(), conv,
                                         *outer.recipe<NormRecipe>());
      outer.inner = std::exchange(outer.inputs[0], conv.inputs[0]);
      stage_of[outer.inner] = -1;
      continue;
    }
    const int inner = outer.inputs.back();
    const auto* norm = network.nodes[inner].recipe<NormRecipe>();
    if (norm == nullptr || uses[inner].size() > 1 || stage_of[inner] != stage_of[index] ||
        (share_runs && !norm->frozen)) {
      continue;
    }
    std::vector<int> inputs = outer.inputs;
    inputs.back() = network.nodes[inner].inputs[0];
    // Other readers of the norm's input would get their terms of its gradient in another order.
    const bool chained = uses[inputs.back()].size() == 1;
    const bool all_or_none = std::ranges::all_of(inputs, [&](int input) {
      return network.nodes[input].needs_gradient == outer.needs_gradient;
    });
    if (const auto recipe = recipe_with(outer, *norm); recipe && chained && all_or_none) {
      outer.layer = make_batch_norm(network.nodes[inner].shape(), *recipe);
      outer.inputs = std::move(inputs);
      outer.inner = inner;
      stage_of[inner] = -1;
    }
  }
}

std::vector<int> Network::indices(NodeKind kind) const {
  std::vector<int> found;
  for (int index = 0; index < size(); ++index) {
    if (nodes[index].kind == kind) {
      found.push_back(index);
    }
  }
  return found;
}

Network fuse(const Network& network, Precision precision, const std::vector<ParameterGroup>& groups,
             bool inference_only) {
  const std::vector<std::vector<int>> uses = find_uses(network);
  require_all_used(network, uses);
  Network merged = network;
  lay_out_images(merged, uses, precision);
  const std::vector<bool> kept = merge_layers(merged, uses);

  Network result;
  std::vector<int> new_index(network.nodes.size(), -1);
  for (const bool losses : {false, true}) {
    for (int index = 0; index < merged.size(); ++index) {
      if (kept[index] && (merged.nodes[index].kind == NodeKind::loss) == losses) {
        new_index[index] = result.size();
        for (int& input : result.nodes.emplace_back(merged.nodes[index]).inputs) {
          input = new_index[input];
        }
      }
    }
  }
  for (const Output& output : network.outputs) {
    result.outputs.push_back({output.name, new_index[output.node]});
  }
  assign_groups(result, groups);
  mark_gradients(result);
  mark_followers(result, inference_only);
  return result;
}

}  // namespace millrace::nn
