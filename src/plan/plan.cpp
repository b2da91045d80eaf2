#include <millrace/plan.hpp>

#include "nn/frozen_statistics.hpp"
#include "nn/layers/custom.hpp"
#include "plan/lower/lowering.hpp"
#include "plan/predict/work.hpp"
#include "plan/request.hpp"
#include "plan/verify/verify.hpp"
#include "support/text.hpp"

namespace millrace {
namespace {

using planning::Program;
using planning::require_between;

void cut(Program& program) {
  PlanOptions& options = program.options;
  const std::vector<int> cuts =
      options.split_before.empty()
          ? planning::cuts_by_arithmetic(program.network, program.schedules[0].stages,
                                         program.largest_rows(), options.precision)
          : planning::cuts_by_name(program.network, options.split_before);
  program.graph = planning::make_stage_graph(program.network, cuts);
  options.split_before.clear();
  for (const int layer : cuts) {
    options.split_before.push_back(program.network.nodes[program.graph.layers[layer]].name);
  }
}

}  // namespace

Plan planning::draft(const Model& model, const PlanOptions& options) {
  nn::require_runs_in(model.network(), options.precision);
  auto program = std::make_shared<Program>();
  program->network = planning::network_for(model, options);
  planning::Request request = planning::resolve_request(program->network, options);
  program->options = std::move(request.options);
  program->rows = std::move(request.rows);
  program->schedules = std::move(request.schedules);
  cut(*program);
  planning::lay_out(*program);
  planning::emit_commands(*program);
  planning::insert_events(*program);
  return Plan(std::move(program));
}

Plan plan(const Model& model, const PlanOptions& options) {
  Plan drafted = planning::draft(model, options);
  planning::verify(drafted.program());
  return drafted;
}

std::int64_t micro_batch_floor(const Model& model, const PlanOptions& options) {
  return planning::row_floor(nn::freeze_statistics(model.network(), options.frozen_statistics),
                             options);
}

std::vector<std::string> cut_points(const Model& model) {
  const nn::Network network = nn::fuse(model.network(), Precision::fp32);
  std::vector<std::string> names;
  for (const int node : network.indices(nn::NodeKind::layer)) {
    names.push_back(network.nodes[node].name);
  }
  names.erase(names.begin());
  return names;
}

const PlanOptions& Plan::options() const {
  return program_->options;
}

int Plan::device_count() const {
  return program_->device_count();
}

std::vector<StageInfo> Plan::stages() const {
  const planning::StageGraph& graph = program_->graph;
  std::vector<StageInfo> infos;
  for (int stage = 0; stage < graph.stages(); ++stage) {
    const auto node = [&](int layer) -> const nn::Node& {
      return program_->network.nodes[graph.layers[layer]];
    };
    StageInfo& info = infos.emplace_back();
    info.first_layer = node(graph.edges[stage]).name;
    info.last_layer = node(graph.edges[stage + 1] - 1).name;
    info.device = program_->stages[stage].device;
    info.slots = program_->stages[stage].slots;
    for (const int index : graph.layers) {
      for (const nn::StateSpec& parameter : program_->network.nodes[index].signature().parameters) {
        info.parameters += graph.stage_of[index] == stage ? element_count(parameter.shape) : 0;
      }
    }
    const planning::StageCode& code =
        (program_->training.empty() ? program_->evaluation : program_->training)[stage];
    const std::int64_t rows = program_->largest_rows();
    for (const std::vector<planning::Instruction>& instructions : code.phases) {
      for (const planning::Instruction& instruction : instructions) {
        const planning::Work work = planning::instruction_work(program_->network, code, instruction,
                                                               rows, options().precision);
        info.flops_per_row += work.flops / static_cast<double>(rows);
        info.bytes_per_row += work.bytes / static_cast<double>(rows);
        info.bytes_per_row_with_l2 += (work.bytes - work.cached_bytes) / static_cast<double>(rows);
      }
    }
  }
  return infos;
}

std::int64_t Plan::kernels_per_step() const {
  return planning::step_kernels(*program_);
}

const Schedule& Plan::schedule(int replica) const {
  require_between("the replica", replica, 0, options().replicas - 1);
  return program_->schedules[replica];
}

std::vector<std::int64_t> Plan::micro_batch_rows(int replica) const {
  require_between("the replica", replica, 0, options().replicas - 1);
  std::vector<std::int64_t> counts;
  for (const planning::Rows& rows : program_->rows[replica]) {
    counts.push_back(rows.count);
  }
  return counts;
}

bool Plan::starves_batch_norm() const {
  return options().norm_rows == 0 &&
         planning::shortest_run(program_->rows) < planning::row_floor(program_->network, options());
}

std::string Plan::batch_norm_note() const {
  const std::int64_t count = schedule().micro_batches;
  const std::int64_t floor = planning::row_floor(program_->network, options());
  const std::int64_t wanted = options().norm_rows > 0 ? floor : kBatchNormRows;
  const std::int64_t shortest = planning::shortest_run(program_->rows);
  if (starves_batch_norm()) {
    return fmt::format(
        "Batch norm takes its statistics from each micro-batch, here as few as {} rows. Under {} "
        "it learns worse; use fewer micro-batches or a batch of {}, or freeze its statistics.",
        shortest, wanted, count * wanted * options().replicas);
  }
  if (shortest < std::min(floor, kBatchNormRows)) {
    return fmt::format(
        "The batch is no multiple of batch norm's {} rows, so its last run has only {}.", floor,
        shortest);
  }
  if (const core::Runs& runs = program_->rows[0][0].runs; runs.ranks > 1) {
    return fmt::format(
        "Batch norm takes its statistics from {} rows, so the replicas exchange them at each norm; "
        "a batch of {} would avoid that.",
        runs.length, wanted * options().replicas);
  }
  const std::int64_t full =
      std::int64_t{planning::kDefaultMicroBatchesPerDevice} * options().stages;
  if (options().stages > 1 && count < full && floor > 1 &&
      count == planning::most_micro_batches(program_->network, options())) {
    return fmt::format(
        "Batch norm needs {} rows in a micro-batch, which limits the overlap of the stages; a "
        "batch of {} would fill the pipeline.",
        wanted, full * wanted * options().replicas);
  }
  return {};
}

std::vector<DeviceMemory> Plan::memory() const {
  std::vector<DeviceMemory> memory;
  memory.reserve(device_count());
  for (int device = 0; device < device_count(); ++device) {
    memory.push_back(program_->layout_of(device).memory);
  }
  return memory;
}

std::int64_t Plan::fullest_device_bytes() const {
  std::int64_t bytes = 0;
  for (const DeviceMemory& device : memory()) {
    bytes = std::max(bytes, device.total());
  }
  return bytes;
}

}  // namespace millrace
