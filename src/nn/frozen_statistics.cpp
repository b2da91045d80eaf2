#include "nn/frozen_statistics.hpp"

#include <algorithm>

#include "nn/layers/layers.hpp"
#include "nn/state.hpp"
#include "support/text.hpp"

namespace millrace::nn {
namespace {

bool names_state_of(const std::string& pattern, const Node& node) {
  const auto named = [&](const StateSpec& spec) {
    return name_matches(pattern, state_name(node, spec));
  };
  return node.layer && (std::ranges::any_of(node.signature().parameters, named) ||
                        std::ranges::any_of(node.signature().statistics, named));
}

}  // namespace

Network freeze_statistics(Network network, const std::vector<std::string>& patterns) {
  const auto refuse = [&](const std::string& names) {
    std::vector<std::string> norms;
    for (const Node& node : network.nodes) {
      if (node.recipe<NormRecipe>() != nullptr) {
        norms.push_back(node.name);
      }
    }
    support::fail("'{}' names no batch norm whose statistics could be frozen; {}", names,
                  norms.empty()
                      ? "the model has none, so leave the option out"
                      : "use '*' for all, or a name or prefix of " + support::join(norms, 6));
  };
  bool froze = patterns.empty();
  for (const std::string& pattern : patterns) {
    bool matched = false;
    for (Node& node : network.nodes) {
      const bool named = names_state_of(pattern, node);
      matched = matched || named;
      if (const auto* norm = node.recipe<NormRecipe>(); named && norm != nullptr) {
        node.layer = make_batch_norm(node.shape(), {norm->options, true});
        froze = true;
      }
    }
    if (!matched) {
      refuse(pattern);
    }
  }
  if (!froze) {
    refuse(support::join(patterns));
  }
  return network;
}

}  // namespace millrace::nn
