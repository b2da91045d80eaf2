// A plan as text.

#include <millrace/report.hpp>

#include "support/table.hpp"
#include "support/text.hpp"

namespace millrace {
namespace {

constexpr int kMostCutsInALine = 8;

std::string stages_table(const Plan& plan) {
  std::vector<std::vector<std::string>> rows{{"stage", "device", "first layer", "last layer",
                                              "parameters", "MFLOP/row", "MB/row", "in flight"}};
  double bytes_per_row = 0;
  for (const StageInfo& stage : plan.stages()) {
    rows.push_back({std::to_string(rows.size() - 1), std::to_string(stage.device),
                    stage.first_layer, stage.last_layer, std::to_string(stage.parameters),
                    fmt::format("{:.1f}", stage.flops_per_row / 1e6),
                    fmt::format("{:.2f}", stage.bytes_per_row / 1e6), std::to_string(stage.slots)});
    bytes_per_row += stage.bytes_per_row;
  }
  return fmt::format(
      "{}a row moves {:.2f} MB to and from device memory; a step takes {} GPU kernels\n",
      support::table_text(rows), bytes_per_row / 1e6, plan.kernels_per_step());
}

/// "2 x 3 rows, 1 x 2 rows" for micro-batches of 3, 3 and 2 rows.
std::string sizes_text(const std::vector<std::int64_t>& sizes) {
  std::vector<std::string> runs;
  for (std::size_t first = 0, end = 1; end <= sizes.size(); ++end) {
    if (end == sizes.size() || sizes[end] != sizes[first]) {
      runs.push_back(fmt::format("{} x {}", end - first, support::counted(sizes[first], "row")));
      first = end;
    }
  }
  return support::joined(runs);
}

std::string micro_batches_table(const Plan& plan) {
  std::vector<std::vector<std::string>> rows{{"replica", "micro-batches"}};
  int first_alike = 0;
  for (int replica = 0; replica < plan.options().replicas; ++replica) {
    const std::vector<std::int64_t> sizes = plan.micro_batch_rows(replica);
    if (replica > 0 && sizes == plan.micro_batch_rows(replica - 1)) {
      rows.back()[0] = fmt::format("{}-{}", first_alike, replica);
    } else {
      first_alike = replica;
      rows.push_back({std::to_string(replica), sizes_text(sizes)});
    }
  }
  return support::table_text(rows);
}

std::string first_replicas_memory(const Plan& plan) {
  std::vector<std::vector<std::string>> rows{
      {"device", "weights", "gradients", "optimizer", "activations", "workspace", "total"}};
  for (const DeviceMemory& memory : plan.memory()) {
    std::vector<std::string> cells{std::to_string(rows.size() - 1)};
    for (const std::int64_t bytes : {memory.weights, memory.gradients, memory.optimizer,
                                     memory.activations, memory.workspace, memory.total()}) {
      cells.push_back(support::format_bytes(bytes));
    }
    rows.push_back(cells);
  }
  rows.resize(1 + plan.options().stages);  // No replica needs more than the first.
  return support::table_text(rows);
}

}  // namespace

std::string summary_text(const Plan& plan, const std::string& where) {
  const PlanOptions& options = plan.options();
  const int stages = plan.schedule().stages;
  std::string text = support::counted(stages, "stage");
  if (stages > options.stages) {
    text += " over " + support::counted(options.stages, "device");
  }
  if (stages > 1) {
    text += fmt::format(
        " ({}{})", options.schedule,
        stages <= kMostCutsInALine ? ", cut before " + support::joined(options.split_before) : "");
  }
  if (options.processes_per_replica > 1) {
    text += fmt::format(" across {} processes", options.processes_per_replica);
  }
  if (options.replicas > 1) {
    text += fmt::format(" x {} replicas", options.replicas);
  }
  return text + fmt::format("{}; batch {} in {}{}; {}{}", where, options.batch,
                            support::counted(plan.schedule().micro_batches, "micro-batch"),
                            options.replicas > 1 ? " per replica" : "",
                            to_string(options.precision), options.recompute ? "; recomputing" : "");
}

std::string plan_text(const Plan& plan) {
  return fmt::format("{}\n{}\n{}", stages_table(plan), micro_batches_table(plan),
                     first_replicas_memory(plan));
}

}  // namespace millrace
