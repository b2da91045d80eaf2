#include "train/evaluation.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <optional>

#include "train/batch.hpp"
#include "train/labels.hpp"

namespace millrace::training {
namespace {

/// What one executor has downloaded. Its runs share it, because they outlive the call when another
/// executor fails.
struct Harvest {
  TensorMap outputs;
  std::map<int, Score> scores;  ///< By loss.
  runtime::Executor::Ticket last = 0;
};

std::shared_ptr<Harvest> empty_harvest(const nn::Network& network, std::int64_t rows) {
  auto harvest = std::make_shared<Harvest>();
  for (const nn::Output& output : network.outputs) {
    Shape shape = network.nodes[output.node].shape();
    shape.insert(shape.begin(), rows);
    harvest->outputs[output.name] = Tensor(DType::float32, shape);
  }
  return harvest;
}

void gather(const planning::Program& program, const planning::Command& download,
            const std::byte* host, planning::Rows rows, Harvest& harvest) {
  const nn::Network& network = program.network;
  if (download.payload == planning::Payload::scores) {
    harvest.scores[download.node].add(network, download.node, host, rows.count);
    return;
  }
  const std::int64_t width = element_count(network.nodes[download.node].shape());
  const Tensor values =
      to_float32({host, core::activation_dtype(program.options.precision), {rows.count, width}});
  for (const nn::Output& output : network.outputs) {
    if (output.node == download.node) {
      std::memcpy(&harvest.outputs[output.name].values<float>()[rows.first * width],
                  values.bytes().data(), values.bytes().size());
    }
  }
}

void add_scores(runtime::Executor& executor, const CountedBatch& counted, Harvest& harvest,
                Evaluation& result) {
  const nn::Network& network = executor.resources().program().network;
  for (const int loss : network.indices(nn::NodeKind::loss)) {
    const Score& score = harvest.scores[loss];
    const std::int64_t ignored = counted.ignored().contains(loss) ? counted.ignored().at(loss) : 0;
    const Shape& target = network.nodes[network.nodes[loss].inputs[1]].shape();
    result.terms.push_back({result.rows == 0 ? 0 : score.loss / static_cast<double>(result.rows),
                            result.rows * element_count(target) - ignored});
    result.loss += result.terms.back().loss;
    result.correct += score.correct;
    result.total += score.labels - ignored;
  }
  result.correct_in_top5 = count_top5(executor, counted.batch(), result.outputs);
}

}  // namespace

std::vector<Evaluation> evaluate_on(std::span<runtime::Executor* const> executors,
                                    const planning::Program& program, const Batch& batch,
                                    bool with_targets) {
  const std::int64_t total = check_batch(executors[0]->resources(), batch, with_targets);
  std::optional<CountedBatch> counted;
  if (with_targets) {
    check_labels_on_gpus(*executors[0], batch);
    counted.emplace(*executors[0], batch);
  }
  std::vector<std::shared_ptr<Harvest>> harvests(executors.size());
  std::generate(harvests.begin(), harvests.end(),
                [&] { return empty_harvest(program.network, total); });
  for (std::int64_t first = 0; first < total; first += program.largest_rows()) {
    const planning::Rows rows{first, std::min(program.largest_rows(), total - first)};
    for (std::size_t i = 0; i < executors.size(); ++i) {
      runtime::HostIo io =
          upload_io(program.network, counted ? counted->batch() : batch, first, with_targets);
      io.collect = [&program, rows, harvest = harvests[i]](const planning::Command& download,
                                                           const std::byte* host) {
        gather(program, download, host, rows, *harvest);
      };
      harvests[i]->last = executors[i]->run(planning::SegmentKind::evaluate, std::move(io));
    }
  }
  std::vector<Evaluation> results;
  for (std::size_t i = 0; i < executors.size(); ++i) {
    executors[i]->wait(harvests[i]->last);
    results.push_back({.rows = total, .outputs = std::move(harvests[i]->outputs)});
    if (counted) {
      add_scores(*executors[i], *counted, *harvests[i], results.back());
    }
  }
  return results;
}

}  // namespace millrace::training
