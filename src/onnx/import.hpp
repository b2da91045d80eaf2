#pragma once

// Turns an ONNX graph into a Model. It walks the nodes once, with a definite number of rows, so
// that every shape is known. A layer is added only when something needs its result, which lets
// several nodes become one layer.

#include <functional>
#include <map>
#include <set>
#include <variant>

#include <millrace/onnx.hpp>

#include "onnx/folding.hpp"

namespace millrace::onnx_io {

/// An initializer of real numbers: a parameter, unless something reads it as a constant.
struct Stored {
  const onnx::TensorProto* tensor = nullptr;
  std::string name;
  Shape dims;               ///< After any reshaping.
  bool transposed = false;  ///< Of a matrix.

  /// Whether the name is PyTorch's, and not one that an exporter made up.
  [[nodiscard]] bool named() const;
};

/// A tensor of the model as the graph sees it. Reshaping and transposing change only this.
struct View {
  Value value;
  Shape row;                 ///< In the model.
  Shape dims;                ///< In the graph, with the rows first.
  bool interleaved = false;  ///< The graph's elements lie in the model's order, channels last.
};

/// A pointwise function of `view`, known by its values at fixed points.
struct Curve {
  View view;
  std::vector<double> samples;
  Node node;  ///< The last of those that compute it.
  int depth = 1;
};

/// A layer whose weight or bias may yet come, in a Mul or an Add.
struct OpenLayer {
  View view;  ///< Of its result, without the value.
  std::function<Value(const OpenLayer&)> build;
  std::optional<Stored> weight{};
  std::optional<Stored> bias{};
};

using Term = std::variant<Known, Stored, View, Curve, OpenLayer>;

/// A layer's tensors, by their names within the layer.
using LayerTensors = std::vector<std::pair<std::string, Stored>>;

class Importer {
 public:
  /// `replaced` names the layer that gets options.new_classes.
  Importer(File& file, const OnnxOptions& options, std::string replaced = "");

  /// Without the weights and the digest.
  [[nodiscard]] OnnxModel run();
  [[nodiscard]] TensorMap read_weights();
  /// What will not train as it does in PyTorch.
  [[nodiscard]] const std::set<std::string>& warnings() const { return warnings_; }

 private:
  using Handler = Term (Importer::*)(const Node&);

  // import.cpp
  void add_input();
  void add_output();
  Term visit(const Node& node);
  Term constant(const Node& node);
  Term unchanged(const Node& node);
  Term& term(const std::string& name);
  Shape dims(const std::string& name);
  bool is_constant(const std::string& name);
  Known known(const std::string& name);
  Operands operands(const Node& node, int first);
  /// Adds the layers that the tensor still lacks.
  View view(const std::string& name);
  /// Likewise, and flattens it if the graph has. Then `channel_axis` is not 0.
  View placed(const std::string& name);
  /// Likewise, for a tensor that must be rows of channels, height and width.
  View image(const std::string& name);
  /// The axis of the graph's tensor that holds the model's channels, or 0 if there is none.
  [[nodiscard]] std::size_t channel_axis(const View& x) const;
  /// Whether a tensor of these sizes has a value for each channel, when broadcast against x.
  [[nodiscard]] bool spans_channels(const Shape& sizes, const View& x) const;
  /// A layer's result, arranged like its input.
  View like(const View& x, Value result);
  /// For a layer without parameters: "layer1.0.bn1:relu".
  std::string new_name(const std::string& kind);

  // import_weighted.cpp
  Term convolution(const Node& node);
  Term linear(const Node& node);
  Term batch_norm(const Node& node);
  Term layer_norm(const Node& node);
  Term instance_norm(const Node& node);
  OpenLayer norm(const Node& node, const View& x, std::function<Value(const OpenLayer&)> build);
  Term with_parameter(const Node& node, const std::string& input, Stored tensor);
  Stored stored(const std::string& name);
  /// None if the node lacks that input, or if the exporter filled it with `neutral` for the
  /// purpose.
  std::optional<Stored> parameter(const Node& node, int index, double neutral);
  /// Names a layer after its tensors, and books them as its weights.
  std::string claim(const std::string& kind, const LayerTensors& tensors);
  /// Of a convolution or a linear layer, to which the file gives `count`.
  std::int64_t outputs_of(const std::string& layer, std::int64_t count);

  // import_pointwise.cpp
  static bool is_pointwise(const Node& node);
  Term pointwise(const Node& node);
  std::optional<Curve> curve(const Node& node);
  View finish(const Curve& function);
  View join(const Node& node);

  // import_movement.cpp
  Term pool(const Node& node);
  Term mean(const Node& node);
  Term concat(const Node& node);
  Term transpose(const Node& node);
  Term gather(const Node& node);
  Term slice(const Node& node);
  Term pad(const Node& node);
  Term resize(const Node& node);
  Term dropout(const Node& node);
  View with_margins(const View& x, const Margins& margins);

  File* file_;
  const OnnxOptions* options_;
  std::string replaced_;
  std::int64_t replaced_outputs_ = 0;  ///< In the file, once that layer has been added.
  OnnxModel result_;
  Model& model_ = result_.model;
  std::int64_t rows_ = 0;
  std::int64_t folded_elements_ = 0;
  std::map<std::string, Term> terms_;
  std::set<std::string> names_{"images", "labels"};
  std::string last_named_ = "images";
  std::map<std::string, Stored> weights_;
  std::set<std::string> claimed_;
  std::set<std::string> warnings_;
};

/// The two numbers of an attribute such as "strides".
[[nodiscard]] Size2d pair_of(const Node& node, const std::string& name, int otherwise);
[[nodiscard]] Margins padding_of(const Node& node);

}  // namespace millrace::onnx_io
