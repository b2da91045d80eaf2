#include "train/harvest.hpp"

#include <array>

#include "train/batch.hpp"
#include "train/labels.hpp"

namespace millrace::training {
namespace {

/// A node, and the number of its bytes.
using HarvestHeader = std::array<std::size_t, 2>;

}  // namespace

std::string Harvest::encode() const {
  std::string encoded;
  for (const auto& [node, own] : bytes) {
    const HarvestHeader header{static_cast<std::size_t>(node), own.size()};
    encoded.append(reinterpret_cast<const char*>(header.data()), sizeof(header)).append(own);
  }
  return encoded;
}

void Harvest::append(std::string_view encoded) {
  for (HarvestHeader header{}; !encoded.empty(); encoded.remove_prefix(header[1])) {
    encoded.remove_prefix(encoded.copy(reinterpret_cast<char*>(header.data()), sizeof(header)));
    bytes[static_cast<int>(header[0])] += encoded.substr(0, header[1]);
  }
}

Evaluation Harvest::evaluation(const planning::Program& program, std::int64_t rows,
                               bool with_targets) const {
  const nn::Network& network = program.network;
  const auto view_of = [&](int node, DType dtype) {
    Shape shape = network.nodes[node].shape();
    shape.insert(shape.begin(), rows);
    return TensorView{rows > 0 ? bytes.at(node).data() : "", dtype, shape};
  };
  Evaluation result{.rows = rows};
  for (const nn::Output& output : network.outputs) {
    result.outputs[output.name] =
        to_float32(view_of(output.node, core::activation_dtype(program.options.precision)));
  }
  if (!with_targets) {
    return result;
  }
  std::map<int, TensorView> labels;
  for (const int loss : network.indices(nn::NodeKind::loss)) {
    const int target = network.nodes[loss].inputs[1];
    const std::int64_t targets = rows * element_count(network.nodes[target].shape());
    if (network.nodes[target].field.dtype == DType::int64) {
      labels[loss] = view_of(target, DType::int64);
    }
    const std::optional<std::int64_t> mark = ignored_label(network.nodes[loss]);
    std::int64_t ignored = 0;
    for (std::int64_t i = 0; mark && i < targets; ++i) {
      ignored += label_at(labels[loss], i) == *mark ? 1 : 0;
    }
    Score score;
    if (rows > 0) {
      score.add(network, loss, reinterpret_cast<const std::byte*>(bytes.at(loss).data()), rows);
    }
    result.terms.push_back(
        {rows == 0 ? 0 : score.loss / static_cast<double>(rows), targets - ignored});
    result.loss += result.terms.back().loss;
    result.correct += score.correct;
    result.total += score.labels - ignored;
  }
  result.correct_in_top5 = count_top5(network, labels, result.outputs);
  return result;
}

}  // namespace millrace::training
