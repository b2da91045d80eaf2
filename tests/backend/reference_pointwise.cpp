#include <algorithm>
#include <cmath>
#include <numbers>

#include "backend/reference.hpp"

namespace millrace::test {
namespace {

/// Where an element's group lies in "mean".
std::int64_t group_of(const core::GroupShape& shape, std::int64_t element) {
  return element / shape.channels / shape.positions * shape.groups +
         element % shape.channels * shape.groups / shape.channels;
}

/// The mean of `value` over each group of each sample.
checks::Values group_means(const core::GroupShape& shape,
                           const std::function<double(std::int64_t)>& value) {
  checks::Values means(shape.samples * shape.groups);
  const auto count = static_cast<double>(shape.positions * shape.group_channels());
  for (std::int64_t i = 0; i < shape.elements(); ++i) {
    means[group_of(shape, i)] += value(i) / count;
  }
  return means;
}

}  // namespace

double apply(Activation function, double x) {
  switch (function) {
    case Activation::relu:
      return x < 0 ? 0 : x;
    case Activation::relu6:
      return std::clamp(x, 0.0, 6.0);
    case Activation::silu:
      return x / (1 + std::exp(-x));
    case Activation::gelu:
      return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case Activation::gelu_tanh:
      return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
    case Activation::sigmoid:
      return 1 / (1 + std::exp(-x));
    case Activation::tanh:
      return std::tanh(x);
    case Activation::hard_swish:
      return x * std::clamp(x / 6 + 0.5, 0.0, 1.0);
    case Activation::hard_sigmoid:
      return std::clamp(x / 6 + 0.5, 0.0, 1.0);
  }
  return NAN;
}

double slope(Activation function, double x) {
  constexpr double kStep = 1e-7;
  const double left = (apply(function, x) - apply(function, x - kStep)) / kStep;
  const double right = (apply(function, x + kStep) - apply(function, x)) / kStep;
  if (std::isnan(x)) {
    return 0;  // As ReLU's, a slope need not pass a NaN on: the loss has it already.
  }
  if (std::abs(left - right) > 0.1) {
    return std::abs(left) < std::abs(right) ? left : right;
  }
  return (left + right) / 2;
}

Expected expect(const checks::PointwiseCase& entry, const checks::Call& call) {
  checks::Values result = call.values("x");
  for (std::int64_t i = 0; i < entry.count; ++i) {
    result[i] = entry.terms == 0 ? apply(entry.function, result[i])
                                 : slope(entry.function, result[i]) * call.values("term1")[i];
  }
  return {{"result", result}};
}

Expected expect(const checks::FactorCase& entry, const checks::Call& call) {
  const core::GroupShape& shape = entry.shape;
  const bool by_element = entry.factor == checks::Factor::element;
  const bool by_sample = entry.factor == checks::Factor::sample;
  const std::string name = by_element ? "by_element" : by_sample ? "by_sample" : "by_channel";
  checks::Values factor = call.values(name);
  checks::Values x = call.values("x");
  for (std::int64_t i = 0; i < shape.elements(); ++i) {
    const std::int64_t sample = by_sample ? i / shape.channels / shape.positions : 0;
    double& own = factor[by_element ? i : sample * shape.channels + i % shape.channels];
    if (call.has("mean")) {
      x[i] = (x[i] - call.values("mean")[group_of(shape, i)]) *
             call.values("inverse_deviation")[group_of(shape, i)];
    }
    if (entry.sums) {
      own += x[i] * call.values("dy")[i];
    } else {
      x[i] *= own;
    }
  }
  return entry.sums ? Expected{{name, factor}} : Expected{{"y", x}};
}

Expected expect(const checks::GroupNormCase& entry, const checks::Call& call) {
  const core::GroupShape& shape = entry.shape;
  const checks::Values& x = call.values("x");
  const checks::Values mean =
      entry.backward ? call.values("mean") : group_means(shape, [&](auto i) { return x[i]; });
  checks::Values inverse =
      group_means(shape, [&](auto i) { return std::pow(x[i] - mean[group_of(shape, i)], 2); });
  for (double& value : inverse) {
    value = 1 / std::sqrt(value + checks::kNormEpsilon);
  }
  inverse = entry.backward ? call.values("inverse_deviation") : inverse;
  const auto normalised = [&](std::int64_t i) {
    return (x[i] - mean[group_of(shape, i)]) * inverse[group_of(shape, i)];
  };
  const auto parameter = [&](const char* name, std::int64_t i, double otherwise) {
    return entry.affine ? call.values(name)[i % shape.channels] : otherwise;
  };
  checks::Values result(x.size());
  if (!entry.backward) {
    for (std::int64_t i = 0; i < shape.elements(); ++i) {
      result[i] = normalised(i) * parameter("scale", i, 1) + parameter("shift", i, 0);
    }
    return call.has("mean")
               ? Expected{{"result", result}, {"mean", mean}, {"inverse_deviation", inverse}}
               : Expected{{"result", result}};
  }
  const auto g = [&](std::int64_t i) { return call.values("dy")[i] * parameter("scale", i, 1); };
  const checks::Values plain = group_means(shape, g);
  const checks::Values weighted = group_means(shape, [&](auto i) { return g(i) * normalised(i); });
  for (std::int64_t i = 0; i < shape.elements(); ++i) {
    const std::int64_t k = group_of(shape, i);
    result[i] = inverse[k] * (g(i) - plain[k] - normalised(i) * weighted[k]);
  }
  return {{"result", result}};
}

}  // namespace millrace::test
