#include "train/labels.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <span>

namespace millrace::training {
namespace {

/// Ties go to the first output, as they do for the accuracy, so that this never counts fewer.
bool is_in_top5(std::span<const float> outputs, std::int64_t label) {
  if (label < 0 || label >= std::ssize(outputs)) {
    return false;  // A mark that a user's loss admits.
  }
  std::int64_t before = 0;
  for (std::int64_t i = 0; i < std::ssize(outputs); ++i) {
    if (std::isnan(outputs[i])) {
      return false;
    }
    before += outputs[i] > outputs[label] || (outputs[i] == outputs[label] && i < label) ? 1 : 0;
  }
  return before < 5;
}

/// The output that holds a value for each class of each of a loss's labels, or null.
const nn::Output* class_scores_of(const nn::Network& network, const nn::Node& loss) {
  Shape wanted = network.nodes[loss.inputs[1]].shape();
  wanted.push_back(loss.signature().classes);
  for (const nn::Output& output : network.outputs) {
    if (output.node == loss.inputs[0] && network.nodes[output.node].shape() == wanted) {
      return &output;
    }
  }
  return nullptr;
}

}  // namespace

std::optional<std::int64_t> ignored_label(const nn::Node& loss) {
  const auto* options = loss.recipe<CrossEntropyOptions>();
  return options != nullptr ? options->ignore_index : std::nullopt;
}

bool ignores_labels(const nn::Network& network) {
  return std::any_of(network.nodes.begin(), network.nodes.end(),
                     [](const nn::Node& node) { return node.derived; });
}

void with_labels(runtime::Executor& executor, const Batch& batch, const nn::Node& loss,
                 const std::function<void(const TensorView&)>& use) {
  const runtime::Resources& resources = executor.resources();
  const nn::Node& target = resources.program().network.nodes[loss.inputs[1]];
  if (!resources.local().reads(target)) {
    return;
  }
  const TensorView& view = batch.at(target.name);
  if (view.residence != Residence::gpu) {
    use(view);
    return;
  }
  Tensor labels;
  executor.synchronize();
  executor.enqueue([&] { labels = resources.fetch(view); });
  use(labels.view());
}

CountedBatch::CountedBatch(runtime::Executor& executor, const Batch& batch,
                           const Processes& processes)
    : given_(batch) {
  const nn::Network& network = executor.resources().program().network;
  for (int index = 0; index < network.size(); ++index) {
    const nn::Node& loss = network.nodes[index];
    const std::optional<std::int64_t> mark = ignored_label(loss);
    if (!mark) {
      continue;
    }
    std::int64_t rows = 0;
    std::array<std::int64_t, 2> own{};  // All labels, and the ignored ones.
    with_labels(executor, batch, loss, [&](const TensorView& labels) {
      rows = labels.shape[0];
      own[0] = element_count(labels.shape);
      for (std::int64_t i = 0; i < own[0]; ++i) {
        own[1] += label_at(labels, i) == *mark ? 1 : 0;
      }
    });
    std::int64_t all = 0;
    std::int64_t& ignored = ignored_[index];
    for (const std::string& bytes :
         processes.all_gather({reinterpret_cast<const char*>(own.data()), sizeof(own)})) {
      std::memcpy(own.data(), bytes.data(), sizeof(own));
      all += own[0];
      ignored += own[1];
    }
    const double scale =
        all > ignored ? static_cast<double>(all) / static_cast<double>(all - ignored) : 0;
    Tensor& scales = scales_[network.nodes[loss.inputs[2]].name] = Tensor(DType::float32, {rows});
    std::fill_n(scales.values<float>().begin(), rows, static_cast<float>(scale));
  }
  if (!scales_.empty()) {
    extended_ = batch;
    for (const auto& [name, scales] : scales_) {
      extended_[name] = scales.view();
    }
  }
}

std::optional<std::int64_t> count_top5(const nn::Network& network,
                                       const std::map<int, TensorView>& labels,
                                       const TensorMap& outputs) {
  std::optional<std::int64_t> count;
  for (const auto& [index, own] : labels) {
    const nn::Node& loss = network.nodes[index];
    const nn::Output* output = class_scores_of(network, loss);
    if (output == nullptr) {
      return std::nullopt;
    }
    const std::span<const float> values = outputs.at(output->name).values<float>();
    const std::int64_t classes = loss.signature().classes;
    const std::optional<std::int64_t> mark = ignored_label(loss);
    std::int64_t found = count.value_or(0);
    for (std::int64_t i = 0; i < std::ssize(values) / classes; ++i) {
      const std::int64_t label = label_at(own, i);
      found += label != mark && is_in_top5(values.subspan(i * classes, classes), label) ? 1 : 0;
    }
    count = found;
  }
  return count;
}

}  // namespace millrace::training
