// Makes the data for a check, and runs it in every precision.

#include <algorithm>
#include <cmath>

#include "check/layer/subject.hpp"
#include "core/float16.hpp"
#include "core/random.hpp"
#include "nn/layers/custom.hpp"
#include "nn/state.hpp"
#include "support/text.hpp"

namespace millrace {
namespace {

using training::Specimen;
using training::Subject;

constexpr const char* kCheckedName = "under test";
constexpr std::int64_t kMostCheckedRows = 1 << 16;

template <typename T>
std::shared_ptr<const T> borrowed(const T& object) {
  return {std::shared_ptr<void>(), &object};
}

void require_valid(const CheckOptions& options, const std::vector<Shape>& shapes) {
  if (options.rows < 2 || options.rows > kMostCheckedRows || options.probes < 1 ||
      !std::isfinite(options.tolerance) || options.tolerance <= 0) {
    support::fail(
        "a check was asked for with {} rows, {} probes and a tolerance of {}; give 2 to {} rows, "
        "and the others above 0",
        options.rows, options.probes, options.tolerance, kMostCheckedRows);
  }
  for (const Shape& shape : shapes) {
    if (shape.empty() || element_count(shape) == 0) {
      support::fail("an input has the shape {}; give one or more sizes above 0", to_string(shape));
    }
  }
  for (const int input : options.constant_inputs) {
    if (input < 0 || input >= std::ssize(shapes)) {
      support::fail("there is no input {} to hold constant; count the {} inputs from 0", input,
                    shapes.size());
    }
  }
}

/// Floats that bfloat16 holds exactly, so that every precision gets the same; or labels in range.
Tensor random_rows(const Specimen& specimen, const Field& field, std::uint64_t stream) {
  const std::uint64_t key = core::random_bits(specimen.options.seed, stream);
  Shape shape = field.shape;
  shape.insert(shape.begin(), specimen.options.rows);
  Tensor tensor(field.dtype, shape);
  std::uint64_t counter = 0;
  if (field.dtype == DType::int64) {
    const nn::Signature& loss = specimen.layer->signature();
    const auto least = static_cast<std::uint64_t>(loss.least_label);
    for (std::int64_t& label : tensor.values<std::int64_t>()) {
      // Half are plain classes, however far below 0 the labels reach.
      const std::uint64_t first = counter % 2 == 0 ? 0 : least;
      label = static_cast<std::int64_t>(first +
                                        core::random_bits(key, counter++) % (loss.classes - first));
    }
    return tensor;
  }
  for (float& value : tensor.values<float>()) {
    value = core::from_bfloat16(core::to_bfloat16(4 * core::random_uniform(key, counter++) - 2));
  }
  return tensor;
}

void choose_inputs(Specimen& specimen, const std::vector<Field>& fields) {
  const std::vector<Tensor>& given = specimen.options.inputs;
  if (!given.empty() && given.size() != fields.size()) {
    support::fail("CheckOptions::inputs holds {} tensors; give all {}, or none", given.size(),
                  fields.size());
  }
  const nn::Signature& signature = specimen.layer->signature();
  const auto outside = [&](std::int64_t label) {
    return label < signature.least_label || label >= signature.classes;
  };
  for (std::size_t i = 0; i < fields.size(); ++i) {
    Tensor& input = specimen.inputs.emplace_back(random_rows(specimen, fields[i], i + 2));
    if (given.empty()) {
      continue;
    }
    if (given[i].dtype() != input.dtype() || given[i].shape() != input.shape()) {
      support::fail("CheckOptions::inputs[{}] is {} of shape {}; give {} of shape {}", i,
                    to_string(given[i].dtype()), to_string(given[i].shape()),
                    to_string(input.dtype()), to_string(input.shape()));
    }
    input = given[i];
    if (input.dtype() == DType::int64 &&
        std::ranges::any_of(input.values<std::int64_t>(), outside)) {
      support::fail(
          "CheckOptions::inputs[{}] holds a label that the loss does not take; use {} to {}", i,
          signature.least_label, signature.classes - 1);
    }
  }
}

/// Parameters get noise, because the usual zeros and ones hide a missing factor or term.
void choose_state(Specimen& specimen, const nn::Network& network) {
  const CheckOptions& options = specimen.options;
  const nn::Node& node = network.nodes[0];
  const TensorMap initial = nn::initial_state(network, options.seed);
  const std::uint64_t key = core::random_bits(options.seed, 1);
  std::uint64_t counter = 0;
  for (const nn::StateSpec& spec : node.signature().parameters) {
    Tensor& tensor = specimen.state[spec.name] = initial.at(nn::state_name(node, spec));
    const double size = spec.initializer.value == 0 ? 1 : spec.initializer.value;
    for (float& value : tensor.values<float>()) {
      value += static_cast<float>(size * (core::random_uniform(key, counter++) - 0.5));
    }
  }
  for (const nn::StateSpec& spec : node.signature().statistics) {
    specimen.state[spec.name] = initial.at(nn::state_name(node, spec));
  }
  for (const auto& [name, tensor] : options.state) {
    const auto found = specimen.state.find(name);
    if (found == specimen.state.end() || found->second.shape() != tensor.shape()) {
      support::fail("the layer has no '{}' of shape {}; name CheckOptions::state as it describes",
                    name, to_string(tensor.shape()));
    }
    found->second = to_float32(tensor.view());
  }
}

void examine(Specimen specimen, const std::vector<Field>& fields, const Devices& devices) {
  const nn::Network network{{{.name = kCheckedName, .layer = specimen.layer}}};
  nn::require_runs_on(network, devices.info(0));
  choose_inputs(specimen, fields);
  choose_state(specimen, network);
  core::Device& device = *devices.entries()[0];
  const Support& support = specimen.layer->signature().support;

  Subject exact(specimen, device, Precision::fp32);
  check_rules(exact);
  check_gradients(exact);
  if (device.info().gpu >= 0 && support.cpu) {
    const Devices cpu = open_devices("cpu:0", {.threads = 1});
    Subject reference(specimen, *cpu.entries()[0], Precision::fp32);
    check_rules(reference);
    check_agreement(exact, reference);
  }
  for (const Precision precision : device.info().precisions) {
    if (precision == Precision::tf32 || (precision == Precision::bf16 && support.bf16)) {
      Subject reduced(specimen, device, precision);
      check_rules(reduced);
      check_agreement(reduced, exact);
    }
  }
}

}  // namespace

void check_layer(const Layer& layer, const std::vector<Shape>& inputs, const Devices& devices,
                 const CheckOptions& options) {
  require_valid(options, inputs);
  Specimen specimen{.layer = nn::make_custom_layer(kCheckedName, borrowed(layer), inputs, 0),
                    .options = options};
  specimen.output_gradient =
      random_rows(specimen, {.shape = specimen.layer->signature().output}, 0);
  std::vector<Field> fields;
  fields.reserve(inputs.size());
  for (const Shape& shape : inputs) {
    fields.push_back({.shape = shape});
  }
  examine(std::move(specimen), fields, devices);
}

void check_loss(const Loss& loss, const Shape& prediction, const Field& target,
                const Devices& devices, const CheckOptions& options) {
  require_valid(options, {prediction});
  if ((target.dtype != DType::int64 && target.dtype != DType::float32) ||
      element_count(target.shape) == 0) {
    support::fail("the target is {} of shape {}; use int64 or float32, and sizes above 0",
                  to_string(target.dtype), to_string(target.shape));
  }
  examine({.layer = nn::make_custom_loss(kCheckedName, borrowed(loss), prediction, target,
                                         training::kCheckedLossWeight),
           .is_loss = true,
           .options = options},
          {{.shape = prediction}, target}, devices);
}

}  // namespace millrace
