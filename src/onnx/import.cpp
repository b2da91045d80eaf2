#include "onnx/import.hpp"

#include <algorithm>

#include "nn/head.hpp"
#include "nn/state.hpp"
#include "support/text.hpp"

namespace millrace {
namespace onnx_io {
namespace {

constexpr std::int64_t kOldestOpset = 11;
constexpr std::int64_t kMaxFoldedElements = 16 * kMaxConstantElements;

/// Null for a constant.
View* view_in(Term& term) {
  if (auto* curve = std::get_if<Curve>(&term)) {
    return &curve->view;
  }
  auto* open = std::get_if<OpenLayer>(&term);
  return open != nullptr ? &open->view : std::get_if<View>(&term);
}

void set_dims(Term& term, const Shape& dims) {
  if (auto* known = std::get_if<Known>(&term)) {
    known->shape = dims;
  } else if (auto* stored = std::get_if<Stored>(&term)) {
    require_support(!stored->transposed, "a weight that is transposed and then reshaped");
    stored->dims = dims;
  } else {
    view_in(term)->dims = dims;
  }
}

}  // namespace

bool Stored::named() const {
  return name.find_first_of("/:") == std::string::npos && !name.starts_with("val_") &&
         name.find_first_not_of("0123456789") != std::string::npos;
}

Importer::Importer(File& file, const OnnxOptions& options, std::string replaced)
    : file_(&file), options_(&options), replaced_(std::move(replaced)) {}

OnnxModel Importer::run() {
  const onnx::ModelProto& proto = file_->model();
  for (const onnx::OperatorSetIdProto& opset : proto.opset_import()) {
    if (opset.domain().empty() && opset.version() < kOldestOpset) {
      support::fail("its opset is {}; export it with opset_version={} or later", opset.version(),
                    kOldestOpset);
    }
  }
  for (const auto& entry : proto.metadata_props()) {
    result_.metadata[entry.key()] = entry.value();
  }
  for (const onnx::TensorProto& tensor : proto.graph().initializer()) {
    terms_[tensor.name()] = Stored{&tensor, tensor.name(), shape_of(tensor)};
  }
  add_input();
  for (const onnx::NodeProto& entry : proto.graph().node()) {
    const Node node(entry);
    try {
      require_support(entry.domain().empty() || entry.domain() == "ai.onnx",
                      fmt::format("the operator {}.{}", entry.domain(), node.type()));
      if (terms_.contains(node.output())) {
        support::fail("'{}' is computed twice", node.output());
      }
      Term made = visit(node);
      const auto* folded = std::get_if<Known>(&made);
      folded_elements_ += folded != nullptr ? std::ssize(folded->values) : 0;
      terms_.emplace(node.output(), std::move(made));
    } catch (const InvalidArgument& error) {
      support::fail("{}: {}", node.title(), error.what());
    }
  }
  add_output();
  return result_;
}

void Importer::add_input() {
  std::vector<const onnx::ValueInfoProto*> inputs;
  for (const onnx::ValueInfoProto& input : file_->model().graph().input()) {
    if (!terms_.contains(input.name())) {
      inputs.push_back(&input);
    }
  }
  if (inputs.size() != 1 || file_->model().graph().output_size() != 1) {
    support::fail(
        "it has {} and {}; export a module that takes one tensor and returns the logits, with its "
        "parameters",
        support::counted(std::ssize(inputs), "input"),
        support::counted(file_->model().graph().output_size(), "output"));
  }
  Shape sizes;  // 0 where the file leaves one free.
  for (const auto& size : inputs[0]->type().tensor_type().shape().dim()) {
    sizes.push_back(small(std::max<std::int64_t>(size.dim_value(), 0)));
  }
  if ((sizes.size() != 2 && sizes.size() != 4) || sizes[1] == 0 ||
      !is_real(inputs[0]->type().tensor_type().elem_type())) {
    support::fail(
        "its input has the sizes {}; export it for floats in rows of (channels, height, width) or "
        "of features, with a fixed number of those or of channels",
        to_string(sizes));
  }
  rows_ = sizes[0] = sizes[0] > 0 ? sizes[0] : 2;
  result_.image = {sizes[1]};
  if (sizes.size() == 4) {
    const Size2d asked = options_->image_size.value_or(models::Options().image_size);
    result_.any_image_size = sizes[2] == 0 || sizes[3] == 0;
    sizes[2] = sizes[2] > 0 ? sizes[2] : asked.height;
    sizes[3] = sizes[3] > 0 ? sizes[3] : asked.width;
    if (options_->image_size && (sizes[2] != asked.height || sizes[3] != asked.width)) {
      support::fail("it was exported for images of {}x{}, not {}x{}; export it for that size",
                    sizes[2], sizes[3], asked.height, asked.width);
    }
    result_.image = {sizes[2], sizes[3], sizes[1]};
  }
  terms_[inputs[0]->name()] =
      View{model_.input("images", result_.image, options_->input), result_.image, sizes};
}

void Importer::add_output() {
  const View logits = placed(file_->model().graph().output(0).name());
  const bool flattens = logits.dims.size() == 2 && logits.row.size() > 1;
  const Value value = flattens ? model_.flatten(new_name("flatten"), logits.value) : logits.value;
  result_.logits = model_.shape(value);
  nn::add_head(model_, value,
               {.loss = options_->loss,
                .label_smoothing = options_->label_smoothing,
                .custom_loss = options_->custom_loss});
}

Term Importer::visit(const Node& node) {
  static const std::map<std::string, Handler> handlers{
      {"Conv", &Importer::convolution},
      {"ConvTranspose", &Importer::convolution},
      {"Gemm", &Importer::linear},
      {"MatMul", &Importer::linear},
      {"BatchNormalization", &Importer::batch_norm},
      {"LayerNormalization", &Importer::layer_norm},
      {"InstanceNormalization", &Importer::instance_norm},
      {"MaxPool", &Importer::pool},
      {"AveragePool", &Importer::pool},
      {"GlobalAveragePool", &Importer::mean},
      {"ReduceMean", &Importer::mean},
      {"Concat", &Importer::concat},
      {"Transpose", &Importer::transpose},
      {"Gather", &Importer::gather},
      {"Slice", &Importer::slice},
      {"Pad", &Importer::pad},
      {"Resize", &Importer::resize},
      {"Dropout", &Importer::dropout}};
  const std::string& type = node.type();
  if (type == "Constant" || type == "ConstantOfShape" || type == "Shape" || type == "Size") {
    return constant(node);
  }
  if (type == "Identity" || type == "CastLike" ||
      (type == "Cast" && !std::holds_alternative<Known>(term(node.input(0))) &&
       is_real(node.integer("to", 0)))) {
    return unchanged(node);
  }
  if (type == "Reshape" || type == "Flatten" || type == "Squeeze" || type == "Unsqueeze") {
    const std::string& input = node.input(0);
    Term same = std::holds_alternative<Curve>(term(input)) ? Term(view(input)) : term(input);
    set_dims(same,
             reshaped(node, dims(input),
                      node.has_input(1) ? std::optional(known(node.input(1))) : std::nullopt));
    return same;
  }
  bool folds = node.inputs() > 0;
  for (int i = 0; i < node.inputs(); ++i) {
    folds = folds && (!node.has_input(i) || is_constant(node.input(i)));
  }
  if (folds && !(type == "Transpose" && std::holds_alternative<Stored>(term(node.input(0))))) {
    if (std::optional<Known> folded = fold(node, operands(node, 0))) {
      return *folded;
    }
  }
  if (is_pointwise(node)) {
    return pointwise(node);
  }
  require_support(handlers.contains(type), "the operator " + type);
  return (this->*handlers.at(type))(node);
}

Term Importer::constant(const Node& node) {
  if (node.type() == "Size") {
    return Known{{}, {static_cast<double>(element_count(dims(node.input(0))))}};
  }
  if (node.type() == "Shape") {
    const Shape sizes = dims(node.input(0));
    const Range part =
        slice_ranges({std::ssize(sizes)}, {std::nullopt, list_of({node.integer("start", 0)}),
                                           list_of({node.integer("end", std::ssize(sizes))})})[0];
    return list_of({sizes.begin() + part.first, sizes.begin() + part.first + part.count});
  }
  const onnx::AttributeProto* value = node.attribute("value");
  if (node.type() == "ConstantOfShape") {
    const Known fill = value != nullptr ? to_known(file_->read(value->t())) : Known{{}, {0}, false};
    require_support(fill.values.size() == 1, "filling with several values");
    return expanded({{}, fill.values, fill.whole}, known(node.input(0)).integers());
  }
  if (value != nullptr) {
    return to_known(file_->read(value->t()));
  }
  if (node.attribute("value_ints") != nullptr) {
    return list_of(node.integers("value_ints"));
  }
  if (const onnx::AttributeProto* floats = node.attribute("value_floats")) {
    return Known{
        {floats->floats_size()}, {floats->floats().begin(), floats->floats().end()}, false};
  }
  if (node.attribute("value_float") != nullptr) {
    return Known{{}, {node.real("value_float", 0)}, false};
  }
  require_support(node.attribute("value_int") != nullptr, "this kind of constant");
  return Known{{}, {static_cast<double>(node.integer("value_int", 0))}};
}

Term Importer::unchanged(const Node& node) {
  const std::string& input = node.input(0);
  Term same = is_constant(input) ? term(input) : Term(view(input));
  if (auto* folded = std::get_if<Known>(&same); folded != nullptr && node.type() == "CastLike") {
    const auto* other = std::get_if<Known>(&term(node.input(1)));
    folded->whole = other != nullptr && other->whole;
  }
  // The older exporter stores equal tensors once, and names each of the others in an Identity.
  auto* tensor = std::get_if<Stored>(&same);
  if (tensor != nullptr && node.type() == "Identity" &&
      (Stored{.name = node.output()}.named() || !tensor->named())) {
    tensor->name = node.output();
  }
  return same;
}

Term& Importer::term(const std::string& name) {
  const auto found = terms_.find(name);
  if (found == terms_.end()) {
    support::fail("'{}' is read, but is not the first output of any earlier node", name);
  }
  if (folded_elements_ > kMaxFoldedElements) {
    support::fail("the constants pass the limit of {} elements in all", kMaxFoldedElements);
  }
  Term& own = found->second;
  if (const auto* tensor = std::get_if<Stored>(&own);
      tensor != nullptr && !is_real(tensor->tensor->data_type())) {
    own = to_known(file_->read(*tensor->tensor));
  }
  return own;
}

Shape Importer::dims(const std::string& name) {
  Term& own = term(name);
  if (const auto* folded = std::get_if<Known>(&own)) {
    return folded->shape;
  }
  const auto* tensor = std::get_if<Stored>(&own);
  return tensor != nullptr ? tensor->dims : view_in(own)->dims;
}

bool Importer::is_constant(const std::string& name) {
  return view_in(term(name)) == nullptr;
}

Known Importer::known(const std::string& name) {
  const auto* tensor = std::get_if<Stored>(&term(name));
  require_support(is_constant(name) && (tensor == nullptr || !tensor->transposed),
                  fmt::format("'{}' being computed, and not a constant", name));
  Known result =
      tensor != nullptr ? to_known(file_->read(*tensor->tensor)) : std::get<Known>(term(name));
  result.shape = dims(name);
  folded_elements_ += std::ssize(result.values);
  return result;
}

Operands Importer::operands(const Node& node, int first) {
  Operands inputs(node.inputs());
  for (int i = first; i < node.inputs(); ++i) {
    inputs[i] = node.has_input(i) ? std::optional(known(node.input(i))) : std::nullopt;
  }
  return inputs;
}

View Importer::view(const std::string& name) {
  Term& own = term(name);
  require_support(!is_constant(name), fmt::format("the constant '{}' in this place", name));
  if (const auto* function = std::get_if<Curve>(&own)) {
    own = finish(*function);
  } else if (auto* open = std::get_if<OpenLayer>(&own)) {
    View built = open->view;
    built.value = open->build(*open);
    own = built;
  }
  return std::get<View>(own);
}

std::size_t Importer::channel_axis(const View& x) const {
  const std::int64_t channels = x.row.back();
  const bool either = element_count(x.row) == channels || channels == 1;
  if (x.dims == Shape{rows_, channels} && element_count(x.row) == channels) {
    return 1;
  }
  if (x.row.size() != 3) {
    return 0;
  }
  if (x.dims == Shape{rows_, channels, x.row[0], x.row[1]} && (either || !x.interleaved)) {
    return 1;
  }
  return x.dims == Shape{rows_, x.row[0], x.row[1], channels} && (either || x.interleaved) ? 3 : 0;
}

bool Importer::spans_channels(const Shape& sizes, const View& x) const {
  const std::size_t from_end = x.dims.size() - channel_axis(x);
  return channel_axis(x) > 0 && sizes.size() >= from_end && sizes.size() <= x.dims.size() &&
         sizes[sizes.size() - from_end] == x.row.back() && element_count(sizes) == x.row.back();
}

View Importer::placed(const std::string& name) {
  View x = view(name);
  if (channel_axis(x) == 0) {
    require_support(x.dims == Shape{rows_, element_count(x.row)} && !x.interleaved,
                    fmt::format("reshaping rows of {} (channels last) to {}", to_string(x.row),
                                to_string(x.dims)));
    term(name) = x = {model_.flatten(new_name("flatten"), x.value), {x.dims[1]}, x.dims};
  }
  return x;
}

View Importer::image(const std::string& name) {
  View x = placed(name);
  require_support(x.dims.size() == 4 && channel_axis(x) == 1,
                  "this operator on anything but images with their channels first");
  return x;
}

View Importer::like(const View& x, Value result) {
  Shape row = model_.shape(result);
  row.back() = replaced_outputs_ > 0 ? replaced_outputs_ : row.back();  // As the graph expects.
  if (x.dims.size() == 2) {
    return {result, row, {rows_, row.back()}};
  }
  if (channel_axis(x) == 1) {
    return {result, row, {rows_, row[2], row[0], row[1]}};
  }
  return {result, row, {rows_, row[0], row[1], row[2]}, true};
}

std::string Importer::new_name(const std::string& kind) {
  if (names_.size() > kMaxLayers) {
    support::fail("the network passes the limit of {} layers", kMaxLayers);
  }
  std::string name = last_named_ + ":" + kind;
  for (int repeat = 2; !names_.insert(name).second; ++repeat) {
    name = fmt::format("{}:{}{}", last_named_, kind, repeat);
  }
  return name;
}

}  // namespace onnx_io

OnnxModel read_onnx(const std::string& path, const OnnxOptions& options) {
  try {
    onnx_io::File file(path);
    onnx_io::Importer importer(file, options);
    OnnxModel result = importer.run();
    TensorMap weights = importer.read_weights();
    nn::require_state_fits(result.model.network(), weights);
    if (options.new_classes) {
      result = onnx_io::Importer(file, options, result.last_layer).run();
      std::erase_if(weights, [&](const auto& tensor) {
        return nn::name_matches(result.last_layer, tensor.first);
      });
      if (result.logits.back() != *options.new_classes) {
        support::fail(
            "it does not end in a layer whose outputs are the classes; replace that in PyTorch");
      }
    }
    for (const std::string& warning : importer.warnings()) {
      support::tell(options.on_warning, "'{}' {}", path, warning);
    }
    result.weights = std::move(weights);
    result.digest = file.digest();
    return result;
  } catch (const InvalidArgument& error) {
    support::fail<DataError>("cannot import '{}': {}", path, error.what());
  }
}

}  // namespace millrace
