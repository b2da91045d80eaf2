#include "train/average.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/text.hpp"
#include "train/batch.hpp"
#include "train/labels.hpp"
#include "train/single_pass.hpp"

namespace millrace::training {
namespace {

double log_sum_exp(std::span<const double> values) {
  const double largest = *std::max_element(values.begin(), values.end());
  double sum = 0;
  for (const double value : values) {
    sum += std::exp(value - largest);
  }
  return largest + std::log(sum);
}

std::vector<double> mean_values(const std::vector<Evaluation>& members, const std::string& name) {
  std::vector<double> mean(element_count(members[0].outputs.at(name).shape()), 0);
  for (const Evaluation& member : members) {
    const std::span<const float> values = member.outputs.at(name).values<float>();
    for (std::size_t i = 0; i < mean.size(); ++i) {
      mean[i] += values[i] / static_cast<double>(members.size());
    }
  }
  return mean;
}

/// As logarithms, so that the loss stays finite where every member's probability underflows.
std::vector<double> log_mean_probabilities(const std::vector<Evaluation>& members,
                                           const std::string& name) {
  const Shape& shape = members[0].outputs.at(name).shape();
  const std::size_t classes = shape.back();
  const double log_members = std::log(static_cast<double>(members.size()));
  std::vector<double> mean(element_count(shape));
  std::vector<double> logits(classes);
  std::vector<std::vector<double>> terms(classes, std::vector<double>(members.size()));
  for (std::size_t first = 0; first < mean.size(); first += classes) {
    for (std::size_t member = 0; member < members.size(); ++member) {
      std::copy_n(&members[member].outputs.at(name).values<float>()[first], classes,
                  logits.begin());
      const double normaliser = log_sum_exp(logits);
      for (std::size_t i = 0; i < classes; ++i) {
        terms[i][member] = logits[i] - normaliser;
      }
    }
    for (std::size_t i = 0; i < classes; ++i) {
      mean[first + i] = log_sum_exp(terms[i]) - log_members;
    }
  }
  return mean;
}

bool holds_logits(const nn::Network& network, const nn::Output& output) {
  return std::any_of(network.nodes.begin(), network.nodes.end(), [&](const nn::Node& node) {
    return node.kind == nn::NodeKind::loss && node.loss_kind == nn::LossKind::cross_entropy &&
           node.inputs[0] == output.node;
  });
}

const std::string& output_read_by(const nn::Network& network, const nn::Node& loss) {
  for (const nn::Output& output : network.outputs) {
    if (output.node == loss.inputs[0]) {
      return output.name;
    }
  }
  support::fail(
      "a loss reads '{}', which is no output, so the members' predictions for it cannot be "
      "averaged; name it with Model::output",
      network.nodes[loss.inputs[0]].name);
}

/// Counts the labels that the loss does not ignore in `result`, and returns their mean loss.
double score_labels(const std::vector<double>& prediction, std::span<const std::int64_t> labels,
                    const nn::Node& loss, Evaluation& result) {
  const std::size_t classes = prediction.size() / labels.size();
  const auto* cross_entropy = loss.recipe<CrossEntropyOptions>();
  std::int64_t counted = 0;
  double sum = 0;
  for (std::size_t position = 0; position < labels.size(); ++position) {
    const std::span<const double> values(&prediction[position * classes], classes);
    const std::int64_t label = labels[position];
    if (label == ignored_label(loss)) {
      continue;
    }
    ++counted;
    const std::int64_t best = std::max_element(values.begin(), values.end()) - values.begin();
    result.correct += best == label ? 1 : 0;
    if (cross_entropy != nullptr) {
      const double smoothing = cross_entropy->label_smoothing;
      const double all = smoothing > 0 ? std::accumulate(values.begin(), values.end(), 0.0) : 0;
      sum -= (1 - smoothing) * values[label] + smoothing * all / static_cast<double>(classes);
      continue;
    }
    for (std::int64_t i = 0; i < std::ssize(values); ++i) {
      sum += std::pow(values[i] - (i == label ? 1 : 0), 2) / static_cast<double>(classes);
    }
  }
  result.total += counted;
  return counted == 0 ? 0 : sum / static_cast<double>(counted);
}

double mean_squared_error(const std::vector<double>& prediction, std::span<const float> targets) {
  double sum = 0;
  for (std::size_t i = 0; i < prediction.size(); ++i) {
    sum += std::pow(prediction[i] - targets[i], 2);
  }
  return sum / static_cast<double>(prediction.size());
}

/// Counts the labels in `result`, and returns the weighted mean loss.
double score_custom(const runtime::Resources& resources, int loss,
                    const std::vector<double>& prediction, const Shape& shape, const Tensor& target,
                    Evaluation& result) {
  const planning::Program& program = resources.program();
  const std::vector<RowScore> scores = score_on(
      resources.first_device(), program.options.precision, *program.network.nodes[loss].layer,
      {prediction.data(), DType::float64, shape}, target.view(), program.largest_rows());
  Score score;
  score.add(program.network, loss, reinterpret_cast<const std::byte*>(scores.data()), result.rows);
  result.correct += score.correct;
  result.total += score.labels;
  return score.loss / static_cast<double>(result.rows);
}

/// By output: the logarithms of the mean probabilities where it holds logits, else the mean values.
using Means = std::map<std::string, std::vector<double>>;

Means means_of(const nn::Network& network, const std::vector<Evaluation>& members) {
  Means means;
  for (const nn::Output& output : network.outputs) {
    means[output.name] = holds_logits(network, output)
                             ? log_mean_probabilities(members, output.name)
                             : mean_values(members, output.name);
  }
  return means;
}

/// Overwrites one member's `outputs`, which give the shapes.
TensorMap as_outputs(const nn::Network& network, const Means& means, TensorMap outputs) {
  for (const nn::Output& output : network.outputs) {
    const bool logits = holds_logits(network, output);
    const std::vector<double>& mean = means.at(output.name);
    std::transform(mean.begin(), mean.end(), outputs.at(output.name).values<float>().begin(),
                   [&](double x) { return static_cast<float>(logits ? std::exp(x) : x); });
  }
  return outputs;
}

}  // namespace

TensorMap average_outputs(const nn::Network& network, const std::vector<Evaluation>& members) {
  return as_outputs(network, means_of(network, members), members[0].outputs);
}

Evaluation score_average(runtime::Executor& executor, const std::vector<Evaluation>& members,
                         const Batch& batch) {
  const runtime::Resources& resources = executor.resources();
  const nn::Network& network = resources.program().network;
  const Means means = means_of(network, members);
  Evaluation result{.rows = members[0].rows,
                    .outputs = as_outputs(network, means, members[0].outputs)};
  std::map<int, Tensor> targets;
  std::map<int, TensorView> labels;
  for (const int index : network.indices(nn::NodeKind::loss)) {
    const nn::Node& loss = network.nodes[index];
    const Tensor& target = targets[index] =
        resources.fetch(batch.at(network.nodes[loss.inputs[1]].name));
    if (target.dtype() == DType::int64) {
      labels[index] = target.view();
    }
    const std::string& name = output_read_by(network, loss);
    LossTerm& term = result.terms.emplace_back(members[0].terms[result.terms.size()]);
    if (result.rows == 0) {
      continue;
    }
    const std::vector<double> prediction =
        loss.loss_kind == nn::LossKind::cross_entropy ? means.at(name) : mean_values(members, name);
    if (loss.loss_kind == nn::LossKind::custom) {
      term.loss = score_custom(resources, index, prediction, result.outputs.at(name).shape(),
                               target, result);
    } else if (target.dtype() == DType::int64) {
      term.loss =
          loss.loss_weight * score_labels(prediction, target.values<std::int64_t>(), loss, result);
    } else {
      term.loss = loss.loss_weight * mean_squared_error(prediction, target.values<float>());
    }
    result.loss += term.loss;
  }
  // Ranked by the logarithms, because small probabilities round to equal zeros.
  TensorMap ranked = members[0].outputs;
  for (auto& [name, tensor] : ranked) {
    std::transform(means.at(name).begin(), means.at(name).end(), tensor.values<float>().begin(),
                   [](double x) { return static_cast<float>(x); });
  }
  result.correct_in_top5 = count_top5(network, labels, ranked);
  return result;
}

}  // namespace millrace::training
