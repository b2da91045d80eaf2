#include "train/evaluation.hpp"

#include <algorithm>
#include <map>
#include <optional>

#include "runtime/weights.hpp"
#include "support/text.hpp"
#include "train/agreement.hpp"
#include "train/batch.hpp"
#include "train/harvest.hpp"
#include "train/labels.hpp"

namespace millrace::training {
namespace {

using Executors = std::span<runtime::Executor* const>;

std::optional<std::int64_t> checked_rows(runtime::Executor& executor, const Batch& batch,
                                         bool with_targets) {
  const std::optional<std::int64_t> rows = check_batch(executor.resources(), batch, with_targets);
  if (with_targets) {
    check_labels_on_gpus(executor, batch);
  }
  return rows;
}

/// Runs `rows` rows of a checked batch, then zeros up to `longest`. `processes` share the batch.
std::vector<Harvest> run_rows(Executors executors, const Batch& batch, bool with_targets,
                              std::int64_t rows, std::int64_t longest, const Processes& processes) {
  const runtime::Resources& resources = executors[0]->resources();
  const planning::Program& program = resources.program();
  std::optional<CountedBatch> counted;
  // The runs share it, because they outlive the call when another executor fails.
  const auto harvests = std::make_shared<std::vector<Harvest>>(executors.size());
  if (with_targets) {
    counted.emplace(*executors[0], batch, processes);
    for (const int loss : program.network.indices(nn::NodeKind::loss)) {
      const int target = program.network.nodes[loss].inputs[1];
      if (program.network.nodes[target].field.dtype == DType::int64) {
        with_labels(*executors[0], batch, program.network.nodes[loss], [&](const TensorView& view) {
          harvests->front().bytes[target].assign(static_cast<const char*>(view.data), view.bytes());
        });
      }
    }
    std::ranges::fill(*harvests, Harvest(harvests->front()));
  }
  const std::int64_t each = program.largest_rows();
  for (std::int64_t first = 0; first < longest; first += each * resources.local().replicas()) {
    const std::int64_t offset = first - each * resources.local().first_replica;
    for (std::size_t i = 0; i < executors.size(); ++i) {
      runtime::HostIo io =
          upload_io(resources, counted ? counted->batch() : batch, offset, with_targets);
      io.collect = [=](const planning::Command& download, const std::byte* host) {
        const std::int64_t row_bytes = download.reads[0].bytes() / each;
        const std::int64_t row = std::min(offset + download.rows.first, rows);
        std::string& all = (*harvests)[i].bytes[download.node];
        all.resize(rows * row_bytes);
        std::copy_n(reinterpret_cast<const char*>(host), std::min(each, rows - row) * row_bytes,
                    all.begin() + row * row_bytes);
      };
      executors[i]->run(planning::SegmentKind::evaluate, std::move(io));
    }
  }
  for (runtime::Executor* executor : executors) {
    executor->synchronize();
  }
  return std::move(*harvests);
}

/// The rows that each replica's processes were given, by the first of those replicas.
std::map<int, std::int64_t> agree_on_rows(const runtime::Resources& resources,
                                          std::optional<std::int64_t> own) {
  const std::vector<std::string> all = resources.processes().all_gather(
      own ? fmt::format("{} {}", resources.local().first_replica, *own) : "");
  std::map<int, std::int64_t> rows;
  for (const std::string& text : all) {
    if (const std::vector<std::string> words = support::words_of(text); !words.empty()) {
      const std::int64_t count = std::stoll(words[1]);
      if (const auto known = rows.emplace(std::stoi(words[0]), count).first;
          known->second != count) {
        support::fail<DataError>(
            "the stages of replica {} were given {} and {} rows; give them the same data",
            known->first, known->second, count);
      }
    }
  }
  return rows;
}

/// Who is told the result of a joint evaluation.
enum class Audience : std::uint8_t { all, rank_zero };

Evaluation evaluate_for(Audience audience, runtime::Executor& executor, const Batch& batch,
                        bool with_targets, std::optional<std::int64_t> own_rows) {
  const runtime::Resources& resources = executor.resources();
  const Processes& processes = resources.processes();
  std::int64_t total = 0;
  std::int64_t longest = 0;
  std::map<int, std::int64_t> rows = agree_on_rows(resources, own_rows);
  for (const auto& [replica, count] : rows) {
    total += count;
    longest = std::max(longest, count);
  }
  const std::string own = run_rows(std::array{&executor}, batch, with_targets,
                                   rows[resources.local().first_replica], longest, processes)[0]
                              .encode();
  const std::vector<std::string> parts =
      audience == Audience::all ? processes.all_gather(own) : processes.peers()->collect(own);
  if (parts.empty()) {
    return {};
  }
  // A node's rows come from one rank of each replica, and those rise with the replicas.
  Harvest all;
  for (const std::string& part : parts) {
    all.append(part);
  }
  return all.evaluation(resources.program(), total, with_targets);
}

}  // namespace

std::vector<Evaluation> evaluate_on(Executors executors, const Batch& batch, bool with_targets) {
  const std::int64_t rows = checked_rows(*executors[0], batch, with_targets).value_or(0);
  for (runtime::Executor* executor : executors) {
    if (executor->resources().local().replicas() > 1) {
      executor->synchronize();
      executor->enqueue([&] { runtime::share_statistics(executor->resources(), {}); });
    }
  }
  std::vector<Evaluation> results;
  for (const Harvest& harvest : run_rows(executors, batch, with_targets, rows, rows, {})) {
    results.push_back(harvest.evaluation(executors[0]->resources().program(), rows, with_targets));
  }
  return results;
}

Evaluation evaluate_jointly(runtime::Executor& executor, const Batch& batch, bool with_targets) {
  const runtime::Resources& resources = executor.resources();
  executor.synchronize();
  std::optional<std::int64_t> rows;
  fail_together(resources.processes(), 0,
                [&] { rows = checked_rows(executor, batch, with_targets); });
  runtime::share_statistics(resources, resources.processes());
  Batch own;
  if (rows) {
    // Whole micro-batches, because a row's place in one can change how it is rounded.
    const std::int64_t each = resources.program().largest_rows();
    const auto start_of = [&, all = *rows](int replica) {
      return std::min(
          all, (all + each - 1) / each * replica / resources.program().options.replicas * each);
    };
    const std::int64_t first = start_of(resources.local().first_replica);
    rows = start_of(resources.local().end_replica) - first;
    for (const nn::Node& node : resources.program().network.nodes) {
      if (node.is_field() && !node.derived && resources.local().reads(node) &&
          (with_targets || node.kind == nn::NodeKind::input)) {
        own[node.name] = batch.at(node.name).slice(first, *rows);
      }
    }
  }
  return evaluate_for(Audience::all, executor, own, with_targets, rows);
}

Evaluation evaluate_shards(runtime::Executor& executor, const Batch& own, bool with_targets) {
  std::optional<std::int64_t> rows;
  fail_together(executor.resources().processes(), 0,
                [&] { rows = checked_rows(executor, own, with_targets); });
  return evaluate_for(Audience::rank_zero, executor, own, with_targets, rows);
}

}  // namespace millrace::training
