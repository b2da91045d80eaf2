#include <millrace/model.hpp>

#include <algorithm>

#include "nn/custom.hpp"
#include "nn/state.hpp"
#include "support/text.hpp"

namespace millrace {
namespace {

using nn::Network;
using nn::Node;
using nn::NodeKind;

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

void require_sizes(const Shape& shape) {
  const auto wrong = [](std::int64_t size) { return size < 1 || size > kMaxSize; };
  if (std::any_of(shape.begin(), shape.end(), wrong) || element_count(shape) > kMaxSize) {
    support::fail("a row has the shape {}; use sizes of 1 or more, and fewer than 2^31 elements",
                  to_string(shape));
  }
}

std::vector<std::string> tensor_names(const Node& node) {
  std::vector<std::string> names;
  for (const auto* specs : {&node.signature().parameters, &node.signature().statistics}) {
    for (const nn::StateSpec& spec : *specs) {
      names.push_back(nn::state_name(node, spec));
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

/// Appends the node that `build` fills in, and puts its name into any error.
template <typename Build>
Value append(Network& network, const std::string& name, NodeKind kind,
             const std::vector<Value>& inputs, Build build) {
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

/// A layer with one input, which `make` builds from that input's shape.
template <typename Make>
Value append_layer(Network& network, const std::string& name, Value x, Make make,
                   const nn::Recipe& recipe = {}) {
  return append(network, name, NodeKind::layer, {x}, [&](Node& node) {
    node.layer = make(operand(network, x));
    node.recipe = recipe;
  });
}

std::vector<Shape> operands(const Network& network, const std::vector<Value>& values) {
  std::vector<Shape> shapes;
  shapes.reserve(values.size());
  for (const Value value : values) {
    shapes.push_back(operand(network, value));
  }
  return shapes;
}

Value append_target(Network& network, const Field& field) {
  return append(network, field.name, NodeKind::target, {}, [&](Node& node) { node.field = field; });
}

void append_loss(Network& network, nn::LossKind kind, Value prediction, Value target, float weight,
                 std::shared_ptr<const Loss> custom = nullptr) {
  constexpr std::array kNames{"cross_entropy", "mse", "loss"};
  const std::string name = fmt::format("{}({})", kNames[static_cast<std::size_t>(kind)],
                                       network.indices(NodeKind::loss).size());
  append(network, name, NodeKind::loss, {prediction, target}, [&](Node& node) {
    const Node& wanted = node_of(network, target);
    if (wanted.kind != NodeKind::target) {
      support::fail("'{}' is no target; declare one with Model::labels or Model::target",
                    wanted.name);
    }
    const Shape& shape = result(network, prediction);
    node.layer = kind == nn::LossKind::custom
                     ? nn::make_custom_loss(name, std::move(custom), shape, wanted.field, weight)
                     : nn::make_loss(kind, shape, wanted.field, weight);
    node.loss_weight = weight;
    node.loss_kind = kind;
  });
}

}  // namespace

Model::Model() : network_(std::make_unique<Network>()) {}
Model::Model(const Model& other) : network_(std::make_unique<Network>(*other.network_)) {}
Model::~Model() = default;

Model& Model::operator=(const Model& other) {
  if (this != &other) {
    *network_ = *other.network_;
  }
  return *this;
}

Value Model::input(const std::string& name, const Shape& shape, const InputOptions& options) {
  return append(*network_, name, NodeKind::input, {}, [&](Node& node) {
    if (shape.empty()) {
      support::fail("its shape is empty; use [1] for one number per row");
    }
    require_sizes(shape);
    node.layer = nn::make_input(shape, shape.back(), options);
    node.recipe = options;
    node.field = {name, options.dtype, shape};
  });
}

Value Model::labels(const std::string& name, const Shape& shape) {
  return append_target(*network_, {name, DType::int64, shape});
}

Value Model::target(const std::string& name, const Shape& shape) {
  return append_target(*network_, {name, DType::float32, shape});
}

Value Model::conv2d(const std::string& name, Value x, const Conv2dOptions& options) {
  const auto make = [&](const Shape& in) { return nn::make_conv2d(in, in.back(), options); };
  return append_layer(*network_, name, x, make, options);
}

Value Model::linear(const std::string& name, Value x, const LinearOptions& options) {
  return append_layer(*network_, name, x,
                      [&](const Shape& in) { return nn::make_linear(in, options); });
}

Value Model::batch_norm(const std::string& name, Value x, const BatchNormOptions& options) {
  const auto make = [&](const Shape& in) { return nn::make_batch_norm(in, options, false, false); };
  return append_layer(*network_, name, x, make, options);
}

Value Model::relu(const std::string& name, Value x) {
  const auto make = [](const Shape& in) { return nn::make_sum(in, 1, true); };
  return append_layer(*network_, name, x, make, nn::ReluRecipe{});
}

Value Model::add(const std::string& name, Value x, Value y) {
  return append(*network_, name, NodeKind::layer, {x, y}, [&](Node& node) {
    const Shape& first = operand(*network_, x);
    const Shape& second = operand(*network_, y);
    if (first != second) {
      support::fail("its inputs have the shapes {} and {}; make them equal", to_string(first),
                    to_string(second));
    }
    node.layer = nn::make_sum(first, 2, false);
    node.recipe = nn::AddRecipe{};
  });
}

Value Model::max_pool(const std::string& name, Value x, const PoolOptions& options) {
  return append_layer(*network_, name, x,
                      [&](const Shape& in) { return nn::make_max_pool(in, options); });
}

Value Model::average_pool(const std::string& name, Value x, const PoolOptions& options) {
  return append_layer(*network_, name, x,
                      [&](const Shape& in) { return nn::make_average_pool(in, options); });
}

Value Model::global_average_pool(const std::string& name, Value x) {
  return append_layer(*network_, name, x, nn::make_global_average_pool);
}

Value Model::flatten(const std::string& name, Value x) {
  return append_layer(*network_, name, x, nn::make_flatten);
}

Value Model::dropout(const std::string& name, Value x, float probability) {
  const auto id = static_cast<std::uint32_t>(network_->size());
  return append_layer(
      *network_, name, x, [&](const Shape& in) { return nn::make_dropout(in, probability, id); },
      nn::DropoutRecipe{probability});
}

Value Model::concat(const std::string& name, const std::vector<Value>& parts) {
  return append(*network_, name, NodeKind::layer, parts,
                [&](Node& node) { node.layer = nn::make_concat(operands(*network_, parts)); });
}

Value Model::upsample(const std::string& name, Value x, Size2d factor) {
  return append_layer(*network_, name, x,
                      [&](const Shape& in) { return nn::make_upsample(in, factor); });
}

Value Model::layer(const std::string& name, std::shared_ptr<const Layer> layer,
                   const std::vector<Value>& inputs) {
  const auto id = static_cast<std::uint32_t>(network_->size());
  return append(*network_, name, NodeKind::layer, inputs, [&](Node& node) {
    node.layer = nn::make_custom_layer(name, std::move(layer), operands(*network_, inputs), id);
  });
}

void Model::output(const std::string& name, Value x) {
  const auto same = [&](const nn::Output& other) { return other.name == name; };
  if (name.empty() || std::any_of(network_->outputs.begin(), network_->outputs.end(), same)) {
    support::fail("the output name '{}' is empty or taken; give each output its own", name);
  }
  result(*network_, x);
  network_->outputs.push_back({name, x.index});
}

void Model::cross_entropy(Value logits, Value labels, float weight) {
  append_loss(*network_, nn::LossKind::cross_entropy, logits, labels, weight);
}

void Model::mse(Value prediction, Value target, float weight) {
  append_loss(*network_, nn::LossKind::mse, prediction, target, weight);
}

void Model::loss(std::shared_ptr<const Loss> loss, Value prediction, Value target, float weight) {
  append_loss(*network_, nn::LossKind::custom, prediction, target, weight, std::move(loss));
}

Shape Model::shape(Value value) const {
  return node_of(*network_, value).shape();
}

std::vector<Field> Model::fields() const {
  std::vector<Field> found;
  for (const Node& node : network_->nodes) {
    if (node.is_field()) {
      found.push_back(node.field);
    }
  }
  return found;
}

std::int64_t Model::parameter_count() const {
  std::int64_t count = 0;
  for (const int index : network_->indices(NodeKind::layer)) {
    for (const nn::StateSpec& parameter : network_->nodes[index].signature().parameters) {
      count += element_count(parameter.shape);
    }
  }
  return count;
}

}  // namespace millrace
