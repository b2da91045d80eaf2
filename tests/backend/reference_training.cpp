#include <algorithm>
#include <cmath>

#include "backend/reference.hpp"

namespace millrace::test {
namespace {

/// The loss of one position, given its target or one-hot label. Writes its gradient.
double position_loss(checks::LossKind kind, std::int64_t outputs, const double* prediction,
                     const double* target, double* gradient) {
  double loss = 0;
  if (kind != checks::LossKind::cross_entropy) {
    for (std::int64_t k = 0; k < outputs; ++k) {
      loss += std::pow(prediction[k] - target[k], 2) / static_cast<double>(outputs);
      gradient[k] = 2 * (prediction[k] - target[k]) / static_cast<double>(outputs);
    }
    return loss;
  }
  double total = 0;
  for (std::int64_t k = 0; k < outputs; ++k) {
    total += std::exp(prediction[k]);
  }
  for (std::int64_t k = 0; k < outputs; ++k) {
    const double probability = std::exp(prediction[k]) / total;
    loss -= target[k] * std::log(probability);
    gradient[k] = probability - target[k];
  }
  return loss;
}

struct Parameter {
  double& weight;
  double& first_moment;
  double& second_moment;
};

/// As the documentation of torch.optim gives them.
void optimize(const checks::UpdateCase& entry, const core::ParameterSlice& slice, double gradient,
              const Parameter& p) {
  const int group = slice.group;
  const int step = entry.step_of(slice.cohort);
  const double rate = entry.learning_rate(group);
  if (entry.kind == core::OptimizerKind::adamw) {
    p.weight *= 1 - rate * entry.decay(group);
  } else {
    gradient += entry.decay(group) * p.weight;
  }
  if (entry.kind == core::OptimizerKind::sgd) {
    p.first_moment = entry.beta1 * p.first_moment + gradient;
    p.weight -= rate * p.first_moment;
    return;
  }
  p.first_moment = entry.beta1 * p.first_moment + (1 - entry.beta1) * gradient;
  p.second_moment = entry.beta2 * p.second_moment + (1 - entry.beta2) * gradient * gradient;
  const double first = p.first_moment / (1 - std::pow(entry.beta1, step));
  const double second = p.second_moment / (1 - std::pow(entry.beta2, step));
  p.weight -= rate * first / (std::sqrt(second) + entry.epsilon);
}

}  // namespace

Expected expect(const checks::LossCase& entry, const checks::Call& call) {
  const checks::Values& prediction = call.values("prediction");
  const checks::Values* labels = call.has("labels") ? &call.values("labels") : nullptr;
  const auto positions = static_cast<double>(entry.positions);
  checks::Values target =
      labels != nullptr ? checks::Values(prediction.size()) : call.values("targets");
  checks::Values gradient(prediction.size());
  checks::Values loss(entry.rows);
  checks::Values correct(entry.rows);
  for (std::int64_t p = 0; p < entry.rows * entry.positions; ++p) {
    const std::int64_t first = p * entry.outputs;
    const double* outputs = &prediction[first];
    if (labels != nullptr) {
      const auto label = static_cast<std::int64_t>((*labels)[p]);
      if (label == entry.ignored_label) {
        continue;
      }
      std::fill_n(&target[first], entry.outputs,
                  entry.smoothing / static_cast<double>(entry.outputs));
      target[first + label] += 1.0 - entry.smoothing;
      correct[p / entry.positions] +=
          std::max_element(outputs, outputs + entry.outputs) == outputs + label ? 1 : 0;
    }
    const double share =
        (entry.ignored_label ? call.values("row_scales")[p / entry.positions] : 1) / positions;
    loss[p / entry.positions] +=
        share * position_loss(entry.kind, entry.outputs, outputs, &target[first], &gradient[first]);
    for (std::int64_t k = first; k < first + entry.outputs; ++k) {
      gradient[k] *= entry.weight * share;
    }
  }
  return {{"loss", loss}, {"correct", correct}, {"gradient", gradient}};
}

Expected expect(const checks::SquaresCase& entry, const checks::Call& call) {
  const checks::Values& gradients = call.values("gradients");
  checks::Values sums{call.values("sums").front()};
  for (const core::ParameterSlice& slice : entry.slices) {
    double& sum = sums.emplace_back(0);
    for (std::int64_t i = slice.offset; i < slice.offset + slice.count; ++i) {
      sum += gradients[i] * gradients[i];
    }
  }
  return {{"sums", sums}};
}

Expected expect(const checks::TotalCase& /*entry*/, const checks::Call& call) {
  long double total = 0;
  for (const double value : call.values("values")) {
    total += value;
  }
  return {{"total", {static_cast<double>(total)}}};
}

Expected expect(const checks::UpdateCase& entry, const checks::Call& call) {
  checks::Values weights = call.values("weights");
  checks::Values gradients = call.values("gradients");
  const checks::Values zeros(weights.size());
  checks::Values first = call.has("first_moment") ? call.values("first_moment") : zeros;
  checks::Values second = call.has("second_moment") ? call.values("second_moment") : zeros;
  const double norm = std::sqrt(call.values("squared_norm").front()) / entry.rows;
  const double clip = entry.max_norm > 0 ? std::min(1.0, entry.max_norm / (norm + 1e-6)) : 1;
  for (const core::ParameterSlice& slice : entry.slices) {
    for (std::int64_t i = slice.offset; i < slice.offset + slice.count; ++i) {
      optimize(entry, slice, gradients[i] / entry.rows * clip, {weights[i], first[i], second[i]});
      gradients[i] = 0;
    }
  }
  Expected out{{"weights", weights},    {"rounded_weights", weights}, {"gradients", gradients},
               {"first_moment", first}, {"second_moment", second},    {"not_finite", {0}}};
  std::erase_if(out, [&](const Expected::value_type& named) { return !call.has(named.first); });
  return out;
}

}  // namespace millrace::test
