// The operators that become layers with parameters.

#include <algorithm>

#include "onnx/import.hpp"
#include "support/text.hpp"

namespace millrace::onnx_io {
namespace {

/// A norm has both or neither.
LayerTensors affine_tensors(const std::optional<Stored>& weight,
                            const std::optional<Stored>& bias) {
  require_support(weight.has_value() == bias.has_value(), "a norm with a weight and no bias");
  return weight && bias ? LayerTensors{{"weight", *weight}, {"bias", *bias}} : LayerTensors{};
}

Tensor transposed(const Tensor& matrix) {
  const std::int64_t rows = matrix.shape()[0];
  const std::int64_t columns = matrix.shape()[1];
  Tensor result(DType::float32, {columns, rows});
  const std::span<const float> from = matrix.values<float>();
  const std::span<float> to = result.values<float>();
  for (std::int64_t i = 0; i < rows * columns; ++i) {
    to[i % columns * rows + i / columns] = from[i];
  }
  return result;
}

}  // namespace

Size2d pair_of(const Node& node, const std::string& name, int otherwise) {
  const Shape numbers = node.integers(name, {otherwise, otherwise});
  require_support(numbers.size() == 2, "windows in other than two dimensions");
  return {small(numbers[0]), small(numbers[1])};
}

Margins padding_of(const Node& node) {
  const std::string rule = node.text("auto_pad", "NOTSET");
  const Shape pads = node.integers("pads", Shape(4));
  require_support((rule == "NOTSET" || rule == "VALID") && pads.size() == 4,
                  "padding other than four numbers in `pads`");
  return {small(pads[0]), small(pads[2]), small(pads[1]), small(pads[3])};
}

Stored Importer::stored(const std::string& name) {
  const auto* tensor = std::get_if<Stored>(&term(name));
  require_support(tensor != nullptr, fmt::format("the weight '{}' being computed", name));
  return *tensor;
}

std::optional<Stored> Importer::parameter(const Node& node, int index, double neutral) {
  if (!node.has_input(index)) {
    return std::nullopt;
  }
  const std::string& name = node.input(index);
  const auto* tensor = std::get_if<Stored>(&term(name));
  if ((tensor == nullptr || !tensor->named()) &&
      std::ranges::all_of(known(name).values, [&](double value) { return value == neutral; })) {
    return std::nullopt;
  }
  return stored(name);
}

std::string Importer::claim(const std::string& kind, const LayerTensors& tensors) {
  std::string layer;
  for (const auto& [role, tensor] : tensors) {
    const std::string suffix = role.empty() ? "" : "." + role;
    if (layer.empty() && tensor.named() && tensor.name.ends_with(suffix)) {
      const std::string prefix = tensor.name.substr(0, tensor.name.size() - suffix.size());
      layer = names_.contains(prefix) ? "" : prefix;
    }
    if (!claimed_.insert(tensor.name).second) {
      require_support(tensor.dims.size() == 1, fmt::format("sharing the weight '{}'", tensor.name));
      warnings_.insert(
          "gives some layers one and the same vector. Here each has its own copy, which is right "
          "if "
          "the exporter merged equal tensors, and wrong if the network uses a module twice");
    }
  }
  if (layer.empty() || names_.size() > kMaxLayers) {
    layer = new_name(kind);
  } else {
    names_.insert(last_named_ = layer);
  }
  for (const auto& [role, tensor] : tensors) {
    weights_[role.empty() ? layer : fmt::format("{}.{}", layer, role)] = tensor;
  }
  return layer;
}

TensorMap Importer::read_weights() {
  TensorMap weights;
  for (const auto& [name, tensor] : weights_) {
    Tensor values = file_->read(*tensor.tensor);
    if (values.dtype() != DType::float32 || (values.shape() != tensor.dims && !tensor.transposed)) {
      values = to_float32({values.bytes().data(), values.dtype(),
                           tensor.transposed ? values.shape() : tensor.dims});
    }
    weights[name] = tensor.transposed ? transposed(values) : std::move(values);
  }
  return weights;
}

std::int64_t Importer::outputs_of(const std::string& layer, std::int64_t count) {
  result_.last_layer = layer;
  if (layer != replaced_) {
    return count;
  }
  replaced_outputs_ = count;
  return options_->new_classes.value_or(count);
}

Term Importer::convolution(const Node& node) {
  View x = image(node.input(0));
  const Stored weight = stored(node.input(1));
  const bool transposes = node.type() == "ConvTranspose";
  Margins pads = padding_of(node);
  const bool even = pads.top == pads.bottom && pads.left == pads.right;
  require_support(
      weight.dims.size() == 4 && node.attribute("output_shape") == nullptr && (even || !transposes),
      "this form of convolution");
  if (!even) {
    x = with_margins(x, std::exchange(pads, {}));
  }
  LayerTensors tensors{{"weight", weight}};
  if (const std::optional<Stored> bias = parameter(node, 2, 0)) {
    tensors.emplace_back("bias", *bias);
  }
  // What each exporter calls the tensors, or the result, of a convolution that took in a norm.
  if (weight.name.starts_with("onnx::Conv") || node.output().starts_with("getitem") ||
      tensors.back().second.name.ends_with("weight_bias")) {
    warnings_.insert(
        "has its batch norms folded into its convolutions, so it trains without them and its "
        "weights will not load into the PyTorch model. Export it with optimize=False, or with "
        "dynamo=False, training=torch.onnx.TrainingMode.PRESERVE, do_constant_folding=False");
  }
  const std::string name = claim("conv", tensors);
  const int groups = small(node.integer("group", 1));
  const std::int64_t channels =
      transposes ? std::int64_t{small(weight.dims[1])} * groups : weight.dims[0];
  return like(x, model_.conv2d(name, x.value,
                               {.channels = outputs_of(name, channels),
                                .kernel = {small(weight.dims[2]), small(weight.dims[3])},
                                .stride = pair_of(node, "strides", 1),
                                .padding = {pads.top, pads.left},
                                .bias = tensors.size() > 1,
                                .groups = groups,
                                .dilation = pair_of(node, "dilations", 1),
                                .transposed = transposes,
                                .output_padding = pair_of(node, "output_padding", 0)}));
}

Term Importer::linear(const Node& node) {
  const View x = placed(node.input(0));
  Stored weight = stored(node.input(1));
  require_support(weight.dims.size() == 2 && weight.tensor->dims_size() == 2 &&
                      (weight.transposed || weight.dims == shape_of(*weight.tensor)) &&
                      spans_channels({x.row.back()}, x) && node.integer("transA", 0) == 0 &&
                      node.real("alpha", 1) == 1 && node.real("beta", 1) == 1,
                  "a product other than that of nn.Linear");
  if (node.integer("transB", 0) == 0) {
    weight.transposed = !weight.transposed;
    std::swap(weight.dims[0], weight.dims[1]);
  }
  OpenLayer layer{.view = x, .weight = weight, .bias = parameter(node, 2, 0)};
  layer.view.row.back() = layer.view.dims.back() = weight.dims[0];
  layer.build = [this, x, weight](const OpenLayer& whole) {
    LayerTensors tensors{{"weight", weight}};
    if (whole.bias) {
      tensors.emplace_back("bias", *whole.bias);
    }
    const std::string name = claim("linear", tensors);
    return model_.linear(name, x.value, {outputs_of(name, weight.dims[0]), whole.bias.has_value()});
  };
  return layer;
}

Term Importer::batch_norm(const Node& node) {
  const View x = placed(node.input(0));
  require_support(channel_axis(x) == 1, "a batch norm over another axis than the channels");
  const std::string name = claim("batch_norm", {{"weight", stored(node.input(1))},
                                                {"bias", stored(node.input(2))},
                                                {"running_mean", stored(node.input(3))},
                                                {"running_var", stored(node.input(4))}});
  // ONNX stores one minus PyTorch's momentum, whose rounding this undoes.
  const double momentum = std::round((1.0 - node.real("momentum", 0.9F)) * 1e6) / 1e6;
  return like(x, model_.batch_norm(name, x.value,
                                   {static_cast<float>(momentum), node.real("epsilon", 1e-5F)}));
}

Term Importer::layer_norm(const Node& node) {
  const View x = placed(node.input(0));
  require_support(spans_channels({x.row.back()}, x) &&
                      axis_of(node.integer("axis", -1), x.dims.size()) == x.dims.size() - 1,
                  "a layer norm over more than the channels");
  return norm(node, x, [this, x, epsilon = node.real("epsilon", 1e-5F)](const OpenLayer& whole) {
    return model_.layer_norm(claim("layer_norm", affine_tensors(whole.weight, whole.bias)), x.value,
                             {epsilon, whole.weight.has_value()});
  });
}

/// Exporters write a group norm as an instance norm between two reshapings.
Term Importer::instance_norm(const Node& node) {
  const View x = view(node.input(0));
  require_support(
      x.dims.size() > 2 && x.dims[0] == rows_ && !x.interleaved && x.row.back() % x.dims[1] == 0,
      "a norm over anything but groups of channels");
  return norm(node, x, [this, x, epsilon = node.real("epsilon", 1e-5F)](const OpenLayer& whole) {
    return model_.group_norm(claim("group_norm", affine_tensors(whole.weight, whole.bias)), x.value,
                             {x.dims[1], epsilon, whole.weight.has_value()});
  });
}

OpenLayer Importer::norm(const Node& node, const View& x,
                         std::function<Value(const OpenLayer&)> build) {
  return {x, std::move(build), parameter(node, 1, 1), parameter(node, 2, 0)};
}

Term Importer::with_parameter(const Node& node, const std::string& input, Stored tensor) {
  const bool multiplies = node.type() == "Mul";
  const auto* open = std::get_if<OpenLayer>(&term(input));
  if (open != nullptr && !open->bias && multiplies != open->weight.has_value() &&
      spans_channels(tensor.dims, open->view) &&
      (!tensor.named() || tensor.tensor->dims_size() == 1)) {
    OpenLayer fuller = *open;
    tensor.dims = {open->view.row.back()};
    (multiplies ? fuller.weight : fuller.bias) = tensor;
    return fuller;
  }
  const View x = placed(input);
  require_support(multiplies && spans_channels(tensor.dims, x),
                  fmt::format("this use of the parameter '{}'", tensor.name));
  tensor = {tensor.tensor, tensor.name, shape_of(*tensor.tensor)};
  return like(x, model_.scale(claim("scale", {{"", tensor}}), x.value, {.shape = tensor.dims}));
}

}  // namespace millrace::onnx_io
