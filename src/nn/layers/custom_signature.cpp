// Checks what a user's layer or loss declares, and puts it in the planner's terms.

#include <algorithm>
#include <cmath>
#include <set>

#include "nn/layers/custom.hpp"
#include "support/text.hpp"

namespace millrace::nn {
namespace {

std::int64_t described_elements(const std::string& what, const Shape& shape) {
  const auto empty = [](std::int64_t size) { return size < 1; };
  if (std::any_of(shape.begin(), shape.end(), empty) || element_count(shape) > INT32_MAX) {
    support::fail("{} has the shape {}; use sizes of 1 or more, and fewer than 2^31 elements", what,
                  to_string(shape));
  }
  return element_count(shape);
}

SavedSpec storage_spec(const std::string& what, const Storage& storage) {
  const std::int64_t bytes =
      described_elements(what, storage.shape) * size_of(storage.dtype.value_or(DType::float32));
  return {.row_bytes = storage.per_row ? bytes : 0,
          .fixed_bytes = storage.per_row ? 0 : bytes,
          .activations = !storage.dtype};
}

std::vector<StateSpec> state_specs(const std::vector<StateDescription>& states,
                                   std::set<std::string>& names) {
  std::vector<StateSpec> specs;
  for (const auto& [name, shape, initializer] : states) {
    if (name.empty() || !names.insert(name).second) {
      support::fail("the name '{}' is empty or taken; give each parameter and statistic its own",
                    name);
    }
    if (!std::isfinite(static_cast<float>(initializer.value))) {
      support::fail("'{}' is initialised with {}; use a finite value", name, initializer.value);
    }
    const std::int64_t elements = described_elements("'" + name + "'", shape);
    Shape strides;
    for (const std::int64_t size : shape) {
      strides.push_back((strides.empty() ? elements : strides.back()) / size);
    }
    specs.push_back({name, shape, strides, elements, initializer});
  }
  return specs;
}

PassCost described_cost(double flops) {
  if (!std::isfinite(flops) || flops < 0) {
    support::fail("a pass costs {} flops; give a finite number, 0 or more", flops);
  }
  return {flops};
}

Signature common_signature(const Support& support, const std::optional<Storage>& workspace) {
  if (!support.cpu && !support.cuda) {
    support::fail("it supports no device; set support.cpu or support.cuda");
  }
  return {.workspace = workspace ? storage_spec("its workspace", *workspace) : SavedSpec{},
          .support = support};
}

}  // namespace

Signature signature_of(const LayerDescription& description, std::size_t inputs) {
  Signature signature = common_signature(description.support, description.workspace);
  if (description.output.empty()) {
    support::fail("its output's shape is empty; describe one, [1] for one number per row");
  }
  described_elements("its output", description.output);
  signature.output = description.output;
  std::set<std::string> names;
  signature.parameters = state_specs(description.parameters, names);
  signature.statistics = state_specs(description.statistics, names);
  for (const Storage& saved : description.saved) {
    signature.saved.push_back(storage_spec("a saved tensor", saved));
  }
  signature.always_saves = true;
  const auto reads = [&](const millrace::Reads& wanted) {
    return Reads{wanted.inputs ? inputs : 0, wanted.output, wanted.saved, description.random};
  };
  signature.input_gradient_reads = reads(description.input_gradient_reads);
  signature.weight_gradient_reads = reads(description.weight_gradient_reads);
  signature.has_weight_pass = !description.parameters.empty() && !description.fused_gradients;
  signature.random = description.random;
  signature.costs = {described_cost(description.flops.forward),
                     described_cost(description.flops.input_gradient),
                     described_cost(description.flops.weight_gradient)};
  if (!signature.has_weight_pass) {
    signature.cost(PassKind::input_gradient).flops += description.flops.weight_gradient;
  }
  return signature;
}

Signature signature_of(const LossDescription& description, const Shape& prediction) {
  Signature signature = common_signature(description.support, description.workspace);
  // Warm-up and padding rows have the label 0.
  if (description.classes < 0 || description.least_label > 0) {
    support::fail("it has {} classes and labels from {}; let the labels include 0",
                  description.classes, description.least_label);
  }
  signature.classes = description.classes > 0 ? description.classes : prediction.back();
  signature.least_label = description.least_label;
  signature.cost(PassKind::forward) = described_cost(description.flops);
  return signature;
}

void require_runs_in(const Network& network, Precision precision) {
  for (const Node& node : network.nodes) {
    if (node.layer && precision == Precision::bf16 && !node.signature().support.bf16) {
      support::fail("layer '{}' does not support bf16; use fp32 or tf32, or set its support.bf16",
                    node.name);
    }
  }
}

void require_runs_on(const Network& network, const DeviceInfo& device) {
  const bool gpu = device.gpu >= 0;
  for (const Node& node : network.nodes) {
    if (node.layer && !(gpu ? node.signature().support.cuda : node.signature().support.cpu)) {
      support::fail("layer '{}' does not support {}; use {}, or set its support.{}", node.name,
                    device.name, gpu ? "the CPU" : "a GPU", gpu ? "cuda" : "cpu");
    }
  }
}

}  // namespace millrace::nn
