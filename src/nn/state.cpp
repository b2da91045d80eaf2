#include "nn/state.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <set>

#include "core/random.hpp"
#include "support/text.hpp"

namespace millrace::nn {
namespace {

/// Calls visit(position in PyTorch's layout, position among the stored elements).
template <typename Visit>
void for_each_element(const StateSpec& spec, Visit visit) {
  constexpr std::size_t kRank = 4;
  const bool flat = spec.shape.size() > kRank;  // Only a user's layer has such, and they are dense.
  Shape sizes = flat ? Shape{spec.stored} : spec.shape;
  Shape strides = flat ? Shape{1} : spec.strides;
  sizes.insert(sizes.begin(), kRank - sizes.size(), 1);
  strides.insert(strides.begin(), kRank - strides.size(), 0);
  std::int64_t position = 0;
  for (std::int64_t a = 0; a < sizes[0]; ++a) {
    for (std::int64_t b = 0; b < sizes[1]; ++b) {
      for (std::int64_t c = 0; c < sizes[2]; ++c) {
        const std::int64_t line = a * strides[0] + b * strides[1] + c * strides[2];
        for (std::int64_t d = 0; d < sizes[3]; ++d) {
          visit(position++, line + d * strides[3]);
        }
      }
    }
  }
}

template <typename Visit>
void for_each_state(const Network& network, Visit visit) {
  for (const int index : network.indices(NodeKind::layer)) {
    const Node& node = network.nodes[index];
    for (const auto* specs : {&node.signature().parameters, &node.signature().statistics}) {
      for (const StateSpec& spec : *specs) {
        visit(node, spec);
      }
    }
  }
}

bool is_floating(DType dtype) {
  return dtype == DType::float32 || dtype == DType::bfloat16 || dtype == DType::float16 ||
         dtype == DType::float64;
}

void draw(const Initializer& initializer, std::uint64_t key, std::span<float> values) {
  const auto scale = static_cast<float>(initializer.value);
  if (initializer.kind == Initializer::Kind::constant) {
    std::fill(values.begin(), values.end(), scale);
  } else if (initializer.kind == Initializer::Kind::uniform) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = scale * (2 * core::random_uniform(key, i) - 1);
    }
  } else {
    for (std::size_t i = 0; i < values.size(); i += 2) {  // Box and Muller's method gives pairs.
      const float radius = scale * std::sqrt(-2 * std::log(1 - core::random_uniform(key, i)));
      const float angle = 2 * std::numbers::pi_v<float> * core::random_uniform(key, i + 1);
      const float second = radius * std::sin(angle);
      values[i] = radius * std::cos(angle);
      if (i + 1 < values.size()) {
        values[i + 1] = second;
      }
    }
  }
}

}  // namespace

std::string state_name(const Node& node, const StateSpec& spec) {
  return spec.name.empty() ? node.name : node.name + "." + spec.name;
}

std::string counter_name(const Node& node) {
  return node.name + ".num_batches_tracked";
}

bool name_matches(const std::string& pattern, const std::string& tensor) {
  std::string glob;
  for (const char letter : pattern) {
    glob += letter == '*' ? std::string("*") : std::string{'\\', letter};
  }
  return fnmatch(glob.c_str(), tensor.c_str(), 0) == 0 ||
         fnmatch((glob + ".*").c_str(), tensor.c_str(), 0) == 0;
}

TensorMap initial_state(const Network& network, std::uint64_t seed,
                        const std::function<bool(int node)>& wanted) {
  TensorMap state;
  for_each_state(network, [&](const Node& node, const StateSpec& spec) {
    if (wanted && !wanted(static_cast<int>(&node - network.nodes.data()))) {
      return;
    }
    // Keyed by name, so a tensor's values depend on no other layer.
    const std::string name = state_name(node, spec);
    std::uint64_t key = seed;
    for (const char letter : name) {
      key = core::random_bits(key, static_cast<unsigned char>(letter));
    }
    Tensor& tensor = state[name] = Tensor(DType::float32, spec.shape);
    draw(spec.initializer, key, tensor.values<float>());
    if (node.signature().counts_batches) {
      state[counter_name(node)] = Tensor(DType::int64, {});
    }
  });
  return state;
}

std::set<std::string, std::less<>> state_names(const Network& network) {
  std::set<std::string, std::less<>> names;
  for_each_state(network, [&](const Node& node, const StateSpec& spec) {
    names.insert(state_name(node, spec));
    if (node.signature().counts_batches) {
      names.insert(counter_name(node));
    }
  });
  return names;
}

void require_state_fits(const Network& network, const TensorMap& state) {
  std::multiset<Shape> unmatched;  // Of the missing tensors.
  std::vector<std::string> missing;
  std::vector<std::string> misshapen;
  for_each_state(network, [&](const Node& node, const StateSpec& spec) {
    const std::string name = state_name(node, spec);
    const auto found = state.find(name);
    if (found == state.end()) {
      missing.push_back(name);
      unmatched.insert(spec.shape);
    } else if (found->second.shape() != spec.shape) {
      misshapen.push_back(fmt::format("{} is {} and not {}", name, to_string(found->second.shape()),
                                      to_string(spec.shape)));
    } else if (!is_floating(found->second.dtype())) {
      misshapen.push_back(
          fmt::format("{} is {} and not a float", name, to_string(found->second.dtype())));
    }
  });
  const auto known = state_names(network);
  std::vector<std::string> extra;
  for (const auto& [name, tensor] : state) {
    if (!known.contains(name)) {
      extra.push_back(name);
      unmatched.extract(tensor.shape());
    }
  }
  // A classifier's weight and bias may have another size.
  if (misshapen.empty() && unmatched.size() <= 2 && missing.size() > 2 * unmatched.size()) {
    support::fail<DataError>(
        "the weights have the model's shapes, and only their names differ: {} where the model has "
        "{}. Rename them as torchvision and timm do, or take the model from one of those",
        support::join(extra, 3), support::join(missing, 3));
  }
  const auto part = [](const char* title, const std::vector<std::string>& names) {
    return names.empty() ? std::string() : fmt::format(" {}: {}.", title, support::join(names));
  };
  const std::string faults =
      part("Missing", missing) + part("Extra", extra) + part("Misshapen", misshapen);
  if (!faults.empty()) {
    support::fail<DataError>(
        "the weights do not fit the model.{} Use the model, classes and image size that they were "
        "made for",
        faults);
  }
}

void pack(const StateSpec& spec, std::span<const float> values, std::span<float> stored) {
  for_each_element(spec, [&](std::int64_t from, std::int64_t to) { stored[to] = values[from]; });
}

Tensor unpack(const StateSpec& spec, std::span<const float> stored) {
  Tensor tensor(DType::float32, spec.shape);
  const std::span<float> values = tensor.values<float>();
  for_each_element(spec, [&](std::int64_t to, std::int64_t from) { values[to] = stored[from]; });
  return tensor;
}

}  // namespace millrace::nn

namespace millrace {

TensorMap initial_weights(const Model& model, std::uint64_t seed) {
  return nn::initial_state(model.network(), seed);
}

}  // namespace millrace
