// Pointwise operators. An exporter may spell one function as several of them, in many ways. So the
// nodes are run on a fixed set of points, and the values say which function they compute.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/pointwise.hpp"
#include "onnx/import.hpp"
#include "support/text.hpp"

namespace millrace::onnx_io {
namespace {

/// The most nodes in a row that may spell one function.
constexpr int kMaxCurveDepth = 32;

/// Dense where the functions bend, and out to where a bound of any size would show.
const std::vector<double>& probe_points() {
  static const std::vector<double> points = [] {
    std::vector<double> all;
    for (int i = -80; i <= 80; ++i) {
      all.push_back(i / 8.0 + 1 / 32.0);
    }
    for (const double far : {0x1p5, 0x1p10, 0x1p20, 0x1p40}) {
      all.insert(all.end(), {far, -far});
    }
    return all;
  }();
  return points;
}

bool agree(const std::vector<double>& samples, const std::function<double(double)>& function) {
  return std::ranges::equal(samples, probe_points(), [&](double sample, double x) {
    return std::abs(sample - function(x)) <= 2e-6 * (1 + std::abs(function(x)));
  });
}

std::optional<Activation> recognise(const std::vector<double>& samples) {
  for (int i = 0; i < core::kActivations; ++i) {
    const auto function = static_cast<Activation>(i);
    if (agree(samples, [&](double x) {
          return core::with_activation(function, [&](auto which) {
            return core::tangent<decltype(which)::value>(static_cast<float>(x)).value;
          });
        })) {
      return function;
    }
  }
  return std::nullopt;
}

double gelu_of(const Node& node, double x) {
  const double inner = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
  const bool exact = node.text("approximate", "none") == "none";
  return x * (1 + (exact ? std::erf(x / std::numbers::sqrt2) : std::tanh(inner))) / 2;
}

/// An input that the node leaves out is NaN.
using Formula = double (*)(const Node&, double, double, double);

const std::map<std::string, Formula>& formulas() {
  using N = const Node&;
  static const std::map<std::string, Formula> all{
      {"Add", [](N, double a, double b, double) { return a + b; }},
      {"Sub", [](N, double a, double b, double) { return a - b; }},
      {"Mul", [](N, double a, double b, double) { return a * b; }},
      {"Div", [](N, double a, double b, double) { return a / b; }},
      {"Pow", [](N, double a, double b, double) { return std::pow(a, b); }},
      {"Clip",
       [](N, double x, double low, double high) { return std::fmin(std::fmax(x, low), high); }},
      {"Relu", [](N, double x, double, double) { return std::max(x, 0.0); }},
      {"Erf", [](N, double x, double, double) { return std::erf(x); }},
      {"Tanh", [](N, double x, double, double) { return std::tanh(x); }},
      {"Sigmoid", [](N, double x, double, double) { return 1 / (1 + std::exp(-x)); }},
      {"Gelu", [](N node, double x, double, double) { return gelu_of(node, x); }},
      {"HardSwish",
       [](N, double x, double, double) { return x * std::clamp(x / 6 + 0.5, 0.0, 1.0); }},
      {"HardSigmoid", [](N node, double x, double, double) {
         return std::clamp(x * node.real("alpha", 0.2F) + node.real("beta", 0.5F), 0.0, 1.0);
       }}};
  return all;
}

}  // namespace

bool Importer::is_pointwise(const Node& node) {
  return formulas().contains(node.type());
}

Term Importer::pointwise(const Node& node) {
  const std::string& first = node.input(0);
  const bool commutes = node.type() == "Add" || node.type() == "Mul";
  for (int i = 0; commutes && i < 2; ++i) {
    const auto* tensor = std::get_if<Stored>(&term(node.input(i)));
    if (tensor != nullptr && (tensor->named() || element_count(tensor->dims) > 1)) {
      return with_parameter(node, node.input(1 - i), *tensor);
    }
  }
  // A function that is whole ends here, unless it meets its own input, as in x * sigmoid(x).
  const bool unary = !node.has_input(1) || is_constant(first) || is_constant(node.input(1));
  for (int i = 0; i < node.inputs(); ++i) {
    const auto* earlier = node.has_input(i) ? std::get_if<Curve>(&term(node.input(i))) : nullptr;
    if (earlier != nullptr &&
        ((unary && recognise(earlier->samples)) || earlier->depth == kMaxCurveDepth)) {
      view(node.input(i));
    }
  }
  std::optional<Curve> function = curve(node);
  return function ? Term(*function) : Term(join(node));
}

/// None if the node's inputs are functions of different tensors.
std::optional<Curve> Importer::curve(const Node& node) {
  const std::size_t count = probe_points().size();
  std::vector<std::vector<double>> inputs(3, std::vector<double>(count, NAN));
  std::optional<Curve> result;
  for (int i = 0; i < std::min(node.inputs(), 3); ++i) {
    if (!node.has_input(i)) {
      continue;
    }
    const std::string& name = node.input(i);
    if (is_constant(name)) {
      require_support(element_count(dims(name)) == 1, "arithmetic with a constant tensor");
      inputs[i].assign(count, known(name).values[0]);
      continue;
    }
    require_support(i < 2, "a bound that depends on the images");
    const auto* earlier = std::get_if<Curve>(&term(name));
    const Curve own = earlier != nullptr ? *earlier : Curve{view(name), probe_points(), node, 0};
    if (result &&
        (result->view.value.index != own.view.value.index || result->view.dims != own.view.dims ||
         result->view.interleaved != own.view.interleaved)) {
      return std::nullopt;
    }
    inputs[i] = own.samples;
    result = {own.view, own.samples, node, std::max(own.depth + 1, result ? result->depth : 0)};
  }
  require_support(result.has_value(), "this operator on constants");
  for (std::size_t k = 0; result && k < count; ++k) {
    result->samples[k] = formulas().at(node.type())(node, inputs[0][k], inputs[1][k], inputs[2][k]);
  }
  return result;
}

View Importer::finish(const Curve& function) {
  View x = function.view;
  if (agree(function.samples, std::identity())) {
    return x;
  }
  if (const std::optional<Activation> found = recognise(function.samples)) {
    x.value = model_.activation(new_name(core::to_string(*found)), x.value, *found);
    return x;
  }
  // It is no single function, so its last node needs a layer of its own.
  const Node& node = function.node;
  if (node.has_input(1) && !is_constant(node.input(0)) && !is_constant(node.input(1))) {
    return join(node);
  }
  require_support(function.depth > 1, fmt::format("the function that {} computes", node.title()));
  view(node.input(is_constant(node.input(0)) ? 1 : 0));
  return finish(curve(node).value());  // NOLINT(*-unchecked-optional-access): it has one input.
}

View Importer::join(const Node& node) {
  require_support(node.type() == "Add" || node.type() == "Mul",
                  fmt::format("{} of two tensors", node.type()));
  View x = placed(node.input(0));
  View y = placed(node.input(1));
  if (element_count(x.row) < element_count(y.row)) {
    std::swap(x, y);
  }
  require_support(x.dims.size() == y.dims.size() && channel_axis(x) == channel_axis(y),
                  fmt::format("broadcasting {} to {}", to_string(y.dims), to_string(x.dims)));
  if (node.type() == "Mul") {
    return like(x, model_.multiply(new_name("multiply"), x.value, y.value));
  }
  return like(x, model_.add(new_name("add"), x.value, y.value));
}

}  // namespace millrace::onnx_io
