// Writes a Model as an ONNX graph, in which every tensor has its channels first.

#include <numbers>
#include <numeric>

#include <millrace/onnx.hpp>

#include "nn/state.hpp"
#include "onnx/file.hpp"
#include "support/file.hpp"
#include "support/text.hpp"

namespace millrace {
namespace onnx_io {
namespace {

/// The oldest that has layer norm, so that as many runtimes as possible take the file.
constexpr int kOpset = 17;
constexpr int kIrVersion = 8;

using Names = std::vector<std::string>;
using Attributes = std::map<std::string, std::variant<std::int64_t, float, Shape, std::string>>;

Shape both(Size2d size) {
  return {size.height, size.width};
}

/// Writes the nodes of one layer. Each `write` returns the name of the result.
class LayerWriter {
 public:
  LayerWriter(onnx::GraphProto& graph, const TensorMap& weights, const nn::Network& network,
              const nn::Node& node, const Names& results)
      : graph_(&graph), weights_(&weights), node_(&node), rank_(std::ssize(node.shape())) {
    for (const int input : node.inputs) {
      inputs_.push_back(results[input]);
      shapes_.push_back(network.nodes[input].shape());
    }
  }

  std::string write(const InputOptions& /*options*/) { return node_->name; }
  std::string write(const nn::AddRecipe& /*recipe*/) { return emit("Add", inputs_); }
  std::string write(const nn::FlattenRecipe& /*recipe*/) { return emit("Flatten", inputs_); }
  std::string write(const nn::ConcatRecipe& /*recipe*/) {
    return emit("Concat", inputs_, {{"axis", 1}});
  }
  std::string write(const nn::DropoutRecipe& recipe) {
    return emit("Dropout", {inputs_[0], scalar(recipe.probability)});
  }

  std::string write(const Conv2dOptions& options) {
    const Size2d pad = options.padding;
    Attributes attributes{{"kernel_shape", both(options.kernel)},
                          {"strides", both(options.stride)},
                          {"pads", Shape{pad.height, pad.width, pad.height, pad.width}},
                          {"dilations", both(options.dilation)},
                          {"group", options.groups}};
    if (options.transposed) {
      attributes["output_padding"] = both(options.output_padding);
    }
    return emit(options.transposed ? "ConvTranspose" : "Conv", with_state(inputs_[0]), attributes);
  }

  std::string write(const LinearOptions& options) {
    const Names all = with_state(channels_last(inputs_[0]));
    if (rank_ == 1) {
      return emit("Gemm", all, {{"transB", 1}});
    }
    const std::string product = emit("MatMul", {all[0], emit("Transpose", {all[1]})});
    return channels_first(options.bias ? emit("Add", {product, all[2]}) : product);
  }

  std::string write(const nn::NormRecipe& recipe) {
    return emit("BatchNormalization", with_state(inputs_[0]),
                {{"epsilon", recipe.options.epsilon}, {"momentum", 1 - recipe.options.momentum}});
  }

  std::string write(const GroupNormOptions& options) {
    const Names all = with_state(emit("Reshape", {inputs_[0], integers({0, options.groups, -1})}));
    const std::string normal = emit(
        "InstanceNormalization", {all[0], filled({options.groups}, 1), filled({options.groups}, 0)},
        {{"epsilon", options.epsilon}});
    const std::string y = emit("Reshape", {normal, emit("Shape", {inputs_[0]})});
    return options.affine
               ? emit("Add", {emit("Mul", {y, per_channel(all[1], {})}), per_channel(all[2], {})})
               : y;
  }

  std::string write(const LayerNormOptions& options) {
    Names all = with_state(channels_last(inputs_[0]));
    if (!options.affine) {
      all.push_back(filled({node_->shape().back()}, 1));
    }
    return channels_first(emit("LayerNormalization", all, {{"epsilon", options.epsilon}}));
  }

  std::string write(const nn::MultiplyRecipe& /*recipe*/) {
    const bool same = shapes_[0].size() == shapes_[1].size();
    return emit("Mul", {inputs_[0], same ? inputs_[1] : per_channel(inputs_[1], {0})});
  }

  std::string write(const ScaleOptions& /*options*/) {
    return emit("Mul", {inputs_[0], per_channel(with_state("")[1], {})});
  }

  std::string write(Activation function) {
    const std::string& x = inputs_[0];
    const auto times = [&](const std::string& a, float b) { return emit("Mul", {a, scalar(b)}); };
    const auto gate = [&](const std::string& odd) {
      return times(emit("Mul", {x, emit("Add", {odd, scalar(1)})}), 0.5F);
    };
    switch (function) {
      case Activation::relu:
        return emit("Relu", {x});
      case Activation::relu6:
        return emit("Clip", {x, scalar(0), scalar(6)});
      case Activation::silu:
        return emit("Mul", {x, emit("Sigmoid", {x})});
      case Activation::gelu:
        return gate(emit("Erf", {emit("Div", {x, scalar(std::numbers::sqrt2_v<float>)})}));
      case Activation::gelu_tanh:
        return gate(
            emit("Tanh", {times(emit("Add", {x, times(emit("Pow", {x, scalar(3)}), 0.044715F)}),
                                std::sqrt(2 / std::numbers::pi_v<float>))}));
      case Activation::sigmoid:
        return emit("Sigmoid", {x});
      case Activation::tanh:
        return emit("Tanh", {x});
      case Activation::hard_swish:
        return emit("HardSwish", {x});
      case Activation::hard_sigmoid:
        break;
    }
    return emit("HardSigmoid", {x}, {{"alpha", 1.0F / 6}});
  }

  std::string write(const nn::MaxPoolRecipe& recipe) {
    return emit("MaxPool", inputs_, window(recipe.shape.window));
  }

  std::string write(const nn::AveragePoolRecipe& recipe) {
    const core::Window& own = recipe.shape.window;
    Attributes attributes = window(own);
    attributes["count_include_pad"] = 1;
    const bool global = own.height == shapes_[0][0] && own.width == shapes_[0][1] &&
                        own.pad_height == 0 && own.pad_width == 0;
    const std::string y =
        global ? emit("GlobalAveragePool", inputs_) : emit("AveragePool", inputs_, attributes);
    return rank_ == 1 ? emit("Flatten", {y}) : y;
  }

  std::string write(Resizing mode) {
    const std::string kept = emit("Shape", inputs_, {{"end", 2}});
    const std::string sizes =
        emit("Concat", {kept, integers({node_->shape()[0], node_->shape()[1]})}, {{"axis", 0}});
    const char* places = mode == Resizing::nearest    ? "asymmetric"
                         : mode == Resizing::bilinear ? "half_pixel"
                                                      : "align_corners";
    return emit("Resize", {inputs_[0], "", "", sizes},
                {{"mode", mode == Resizing::nearest ? "nearest" : "linear"},
                 {"nearest_mode", "floor"},
                 {"coordinate_transformation_mode", places}});
  }

  std::string write(const Margins& margins) {
    return emit("Pad", {inputs_[0], integers({0, 0, margins.top, margins.left, 0, 0, margins.bottom,
                                              margins.right})});
  }

  template <typename Other>
  std::string write(const Other& /*recipe*/) {
    support::fail(
        "'{}' is a layer of your own, which ONNX has no operator for; export a model without it",
        node_->name);
  }

 private:
  static Attributes window(const core::Window& own) {
    return {{"kernel_shape", Shape{own.height, own.width}},
            {"strides", Shape{own.stride_height, own.stride_width}},
            {"pads", Shape{own.pad_height, own.pad_width, own.pad_height, own.pad_width}},
            {"ceil_mode", own.extra_height | own.extra_width}};
  }

  std::string new_name() { return fmt::format("/{}/{}", node_->name, ++named_); }

  std::string emit(const char* type, const Names& inputs, const Attributes& attributes = {}) {
    onnx::NodeProto& node = *graph_->add_node();
    node.set_op_type(type);
    node.set_name(new_name());
    node.add_output(node.name());
    node.mutable_input()->Add(inputs.begin(), inputs.end());
    for (const auto& [name, value] : attributes) {
      onnx::AttributeProto& attribute = *node.add_attribute();
      attribute.set_name(name);
      if (const auto* whole = std::get_if<std::int64_t>(&value)) {
        attribute.set_type(onnx::AttributeProto::INT);
        attribute.set_i(*whole);
      } else if (const auto* real = std::get_if<float>(&value)) {
        attribute.set_type(onnx::AttributeProto::FLOAT);
        attribute.set_f(*real);
      } else if (const auto* list = std::get_if<Shape>(&value)) {
        attribute.set_type(onnx::AttributeProto::INTS);
        attribute.mutable_ints()->Add(list->begin(), list->end());
      } else {
        attribute.set_type(onnx::AttributeProto::STRING);
        attribute.set_s(std::get<std::string>(value));
      }
    }
    return node.name();
  }

  std::string store(const std::string& name, const TensorView& tensor) {
    onnx::TensorProto& proto = *graph_->add_initializer();
    proto.set_name(name);
    proto.set_data_type(tensor.dtype == DType::int64 ? onnx::TensorProto::INT64
                                                     : onnx::TensorProto::FLOAT);
    proto.mutable_dims()->Add(tensor.shape.begin(), tensor.shape.end());
    proto.set_raw_data(tensor.data, tensor.bytes());
    return name;
  }

  std::string filled(const Shape& shape, float value) {
    return store(new_name(),
                 {std::vector<float>(element_count(shape), value).data(), DType::float32, shape});
  }
  std::string scalar(float value) { return filled({}, value); }
  std::string integers(const Shape& values) {
    return store(new_name(), {values.data(), DType::int64, {std::ssize(values)}});
  }

  /// `x`, and then the layer's parameters and statistics.
  Names with_state(const std::string& x) {
    Names names{x};
    for (const auto* specs : {&node_->signature().parameters, &node_->signature().statistics}) {
      for (const nn::StateSpec& spec : *specs) {
        const std::string name = nn::state_name(*node_, spec);
        names.push_back(store(name, to_float32(weights_->at(name).view()).view()));
      }
    }
    return names;
  }

  /// Reshaped to `leading`, the channels, and a 1 for each other axis of the layer's result.
  std::string per_channel(const std::string& x, Shape leading) {
    leading.push_back(node_->shape().back());
    leading.insert(leading.end(), rank_ - 1, 1);
    return emit("Reshape", {x, integers(leading)});
  }

  std::string rotated(const std::string& x, std::int64_t by) {
    Shape order(rank_ + 1);
    std::iota(order.begin(), order.end(), 0);
    std::rotate(order.begin() + 1, order.begin() + 1 + by, order.end());
    return rank_ == 1 ? x : emit("Transpose", {x}, {{"perm", order}});
  }
  std::string channels_last(const std::string& x) { return rotated(x, 1); }
  std::string channels_first(const std::string& x) { return rotated(x, rank_ - 1); }

  onnx::GraphProto* graph_;
  const TensorMap* weights_;
  const nn::Node* node_;
  std::int64_t rank_;
  Names inputs_;
  std::vector<Shape> shapes_;
  int named_ = 0;
};

void declare(onnx::ValueInfoProto& value, const std::string& name, Shape row) {
  value.set_name(name);
  onnx::TypeProto::Tensor& type = *value.mutable_type()->mutable_tensor_type();
  type.set_elem_type(onnx::TensorProto::FLOAT);
  type.mutable_shape()->add_dim()->set_dim_param("batch");
  std::rotate(row.begin(), row.end() - 1, row.end());
  for (const std::int64_t size : row) {
    type.mutable_shape()->add_dim()->set_dim_value(size);
  }
}

void write_graph(onnx::GraphProto& graph, const nn::Network& network, const TensorMap& weights) {
  graph.set_name("millrace");
  std::vector<bool> needed(network.size());
  for (const nn::Output& output : network.outputs) {
    needed[output.node] = true;
  }
  for (int index = network.size() - 1; index >= 0; --index) {
    for (const int input : network.nodes[index].inputs) {
      needed[input] = needed[input] || needed[index];
    }
  }
  Names results(network.size());
  for (int index = 0; index < network.size(); ++index) {
    const nn::Node& node = network.nodes[index];
    if (!needed[index]) {
      continue;
    }
    if (node.is_field()) {
      declare(*graph.add_input(), node.name, node.shape());
    }
    LayerWriter writer(graph, weights, network, node, results);
    results[index] = std::visit([&](const auto& recipe) { return writer.write(recipe); },
                                node.signature().recipe);
  }
  for (const nn::Output& output : network.outputs) {
    onnx::NodeProto& node = *graph.add_node();
    node.set_op_type("Identity");
    node.add_input(results[output.node]);
    node.add_output(output.name);
    declare(*graph.add_output(), output.name, network.nodes[output.node].shape());
  }
}

}  // namespace
}  // namespace onnx_io

void write_onnx(const std::string& path, const Model& model, const TensorMap& weights,
                const std::map<std::string, std::string>& metadata) {
  if (model.network().outputs.empty()) {
    support::fail("the model has no output to export; name one with Model::output");
  }
  nn::require_state_fits(model.network(), weights);
  onnx::ModelProto proto;
  proto.set_ir_version(onnx_io::kIrVersion);
  proto.set_producer_name("millrace");
  proto.add_opset_import()->set_version(onnx_io::kOpset);
  for (const auto& [key, value] : metadata) {
    onnx::StringStringEntryProto& entry = *proto.add_metadata_props();
    entry.set_key(key);
    entry.set_value(value);
  }
  onnx_io::write_graph(*proto.mutable_graph(), model.network(), weights);
  if (std::cmp_greater(proto.ByteSizeLong(), onnx_io::kMaxFileBytes)) {
    support::fail("the model passes an ONNX file's limit of 2 GiB; serve its safetensors weights");
  }
  support::replace_file(path, proto.SerializeAsString());
}

}  // namespace millrace
