#include <millrace/model.hpp>

#include <algorithm>
#include <cmath>

#include "nn/layers/layers.hpp"
#include "nn/state.hpp"
#include "support/text.hpp"

namespace millrace {
namespace nn {
namespace {

constexpr int kMaxNodes = 10'000;
constexpr std::int64_t kMaxSize = (std::int64_t{1} << 31) - 1;

const Node& node_of(const Network& network, Value value) {
  if (value.index < 0 || value.index >= network.size() ||
      network.nodes[value.index].kind == NodeKind::loss) {
    support::fail("a Value does not come from this model; use one that its methods returned");
  }
  return network.nodes[value.index];
}

/// The shape of a value that a layer may read.
const Shape& operand(const Network& network, Value value) {
  const Node& node = node_of(network, value);
  if (node.kind == NodeKind::target) {
    support::fail("it reads '{}', which only a loss may; declare that with Model::input",
                  node.name);
  }
  return node.shape();
}

/// The shape of a value that a loss or an output may read.
const Shape& result(const Network& network, Value value) {
  const Node& node = node_of(network, value);
  if (node.kind != NodeKind::layer) {
    support::fail("'{}' is a field of the batch; give the result of a layer instead", node.name);
  }
  return node.shape();
}

std::vector<std::string> tensor_names(const Node& node) {
  std::vector<std::string> names;
  for (const auto* specs : {&node.signature().parameters, &node.signature().statistics}) {
    for (const StateSpec& spec : *specs) {
      names.push_back(state_name(node, spec));
    }
  }
  return names;
}

/// "fc.weight" in a user's layer "block" would clash with "weight" in "block.fc".
void require_own_tensor_names(const Network& network, const Node& node) {
  for (const Node& other : network.nodes) {
    const bool nested = node.name.starts_with(other.name) || other.name.starts_with(node.name);
    if (!nested || !node.layer || !other.layer) {
      continue;
    }
    const std::vector<std::string> taken = tensor_names(other);
    for (const std::string& name : tensor_names(node)) {
      if (std::find(taken.begin(), taken.end(), name) != taken.end()) {
        support::fail("'{}' already has a tensor named '{}'; rename one of them", other.name, name);
      }
    }
  }
}

Value append_target(Network& network, const Field& field) {
  return append(network, field.name, NodeKind::target, {}, [&](Node& node) { node.field = field; });
}

}  // namespace

void require_sizes(const Shape& shape) {
  const auto wrong = [](std::int64_t size) { return size < 1 || size > kMaxSize; };
  if (std::any_of(shape.begin(), shape.end(), wrong) || element_count(shape) > kMaxSize) {
    support::fail("a row has the shape {}; use sizes of 1 or more, and fewer than 2^31 elements",
                  to_string(shape));
  }
}

Value append(Network& network, const std::string& name, NodeKind kind,
             const std::vector<Value>& inputs, const std::function<void(Node&)>& build) {
  Node node{.name = name, .kind = kind};
  try {
    const auto same = [&](const Node& other) { return other.name == name; };
    if (name.empty() || std::any_of(network.nodes.begin(), network.nodes.end(), same)) {
      support::fail("that name is empty or taken; give each layer and field its own");
    }
    if (network.size() == kMaxNodes) {
      support::fail("a model holds at most {} layers; use fewer", kMaxNodes);
    }
    build(node);
    require_sizes(node.shape());
    require_own_tensor_names(network, node);
  } catch (const InvalidArgument& error) {
    support::fail("{} '{}': {}", node.is_field() ? "field" : "layer", name, error.what());
  }
  for (const Value input : inputs) {
    node.inputs.push_back(input.index);
  }
  network.nodes.push_back(std::move(node));
  return {network.size() - 1};
}

Value append_layer(Network& network, const std::string& name, const std::vector<Value>& inputs,
                   const std::function<LayerPointer(const std::vector<Shape>&)>& make) {
  return append(network, name, NodeKind::layer, inputs, [&](Node& node) {
    std::vector<Shape> shapes;
    shapes.reserve(inputs.size());
    for (const Value input : inputs) {
      shapes.push_back(operand(network, input));
    }
    node.layer = make(shapes);
  });
}

void append_loss(
    Network& network, LossKind kind, Value prediction, Value target, float weight,
    const std::function<LayerPointer(const std::string&, const Shape&, const Field&)>& make) {
  constexpr std::array kNames{"cross_entropy", "mse", "loss"};
  const std::string name = fmt::format("{}({})", kNames[static_cast<std::size_t>(kind)],
                                       network.indices(NodeKind::loss).size());
  append(network, name, NodeKind::loss, {prediction, target}, [&](Node& node) {
    const Node& wanted = node_of(network, target);
    if (wanted.kind != NodeKind::target) {
      support::fail("'{}' is no target; declare one with Model::labels or Model::target",
                    wanted.name);
    }
    if (!std::isfinite(weight)) {
      support::fail("its weight is {}; use a finite one", weight);
    }
    node.layer = make(name, result(network, prediction), wanted.field);
    node.loss_weight = weight;
    node.loss_kind = kind;
  });
}

}  // namespace nn

Model::Model() : network_(std::make_unique<nn::Network>()) {}
Model::Model(const Model& other) : network_(std::make_unique<nn::Network>(*other.network_)) {}
Model::~Model() = default;

Model& Model::operator=(const Model& other) {
  if (this != &other) {
    *network_ = *other.network_;
  }
  return *this;
}

Value Model::labels(const std::string& name, const Shape& shape) {
  return nn::append_target(*network_, {name, DType::int64, shape});
}

Value Model::target(const std::string& name, const Shape& shape) {
  return nn::append_target(*network_, {name, DType::float32, shape});
}

void Model::output(const std::string& name, Value x) {
  const auto same = [&](const nn::Output& other) { return other.name == name; };
  if (name.empty() || std::any_of(network_->outputs.begin(), network_->outputs.end(), same)) {
    support::fail("the output name '{}' is empty or taken; give each output its own", name);
  }
  nn::result(*network_, x);
  network_->outputs.push_back({name, x.index});
}

Shape Model::shape(Value value) const {
  return nn::node_of(*network_, value).shape();
}

std::vector<Field> Model::fields() const {
  std::vector<Field> found;
  for (const nn::Node& node : network_->nodes) {
    if (node.is_field() && !node.derived) {
      found.push_back(node.field);
    }
  }
  return found;
}

std::int64_t Model::parameter_count() const {
  std::int64_t count = 0;
  for (const int index : network_->indices(nn::NodeKind::layer)) {
    for (const nn::StateSpec& parameter : network_->nodes[index].signature().parameters) {
      count += element_count(parameter.shape);
    }
  }
  return count;
}

}  // namespace millrace
