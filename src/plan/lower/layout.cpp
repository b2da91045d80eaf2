#include <algorithm>

#include "core/device.hpp"
#include "plan/lower/lowering.hpp"
#include "support/text.hpp"

namespace millrace::planning {
namespace {

constexpr std::int64_t kMostEngineWorkspace = 256 << 20;
/// What waits there should still be in the L2 cache when it is added.
constexpr std::int64_t kMostBranchWorkspace = 32 << 20;
constexpr double kMostPlannedBytes = 0x1p50;

/// Hands out aligned offsets, and books their sizes to one part of the report.
class Arena {
 public:
  std::int64_t take(std::int64_t bytes, std::int64_t& part) {
    const std::int64_t offset = end_;
    end_ += core::round_up(bytes, core::kAlignment);
    part += end_ - offset;
    return offset;
  }

 private:
  std::int64_t end_ = 0;
};

/// Whether anything can happen between a weight gradient and its input gradient if they run apart.
/// Most stages send a gradient there. The first does not, so it gains only if another action comes
/// between the two.
bool gains_apart(const Action& weights, const Action& before) {
  return weights.stage > 0 || before.stage > 0 || before.kind != ActionKind::input_gradient ||
         before.micro_batch != weights.micro_batch;
}

/// Returns, per stage, whether some replica runs its weight gradients apart. That keeps every
/// layer's output gradient until then, in place of reusing a few buffers that stay in the cache.
std::vector<bool> place_stages(Program& program) {
  program.stages.resize(program.graph.stages());
  std::vector<bool> split(program.stages.size(), false);
  for (const Schedule& schedule : program.schedules) {
    std::vector<int> in_flight(program.stages.size(), 0);
    std::vector<int> held(program.stages.size(), 0);
    for (std::size_t device = 0; device < schedule.devices.size(); ++device) {
      Action before;
      for (const Action& action : schedule.devices[device]) {
        StageLayout& stage = program.stages[action.stage];
        stage.device = static_cast<int>(device);
        in_flight[action.stage] += action.kind == ActionKind::forward ? 1 : 0;
        stage.slots = std::max(stage.slots, in_flight[action.stage]);
        held[action.stage] += takes_hold(action.kind) ? 1 : 0;
        stage.holds = std::max(stage.holds, held[action.stage]);
        in_flight[action.stage] -= releases_slot(action.kind) ? 1 : 0;
        held[action.stage] -= releases_slot(action.kind) ? 1 : 0;
        if (action.kind == ActionKind::weight_gradient && gains_apart(action, before)) {
          split[action.stage] = true;
        }
        before = action;
      }
    }
  }
  return split;
}

void place_parameters(Program& program) {
  program.nodes.resize(program.network.nodes.size());
  for (const int index : program.graph.layers) {
    const nn::Node& node = program.network.nodes[index];
    StageLayout& stage = program.stages[program.graph.stage_of[index]];
    for (const nn::StateSpec& spec : node.signature().parameters) {
      program.nodes[index].parameters.push_back(stage.parameters);
      stage.parameters += padded_elements(spec);
    }
  }
}

void place_statistics(Program& program) {
  for (const bool tracked : {true, false}) {
    for (const int index : program.graph.layers) {
      const nn::Node& node = program.network.nodes[index];
      if (node.takes_statistics() != tracked) {
        continue;
      }
      StageLayout& stage = program.stages[program.graph.stage_of[index]];
      for (const nn::StateSpec& spec : node.signature().statistics) {
        program.nodes[index].statistics.push_back(stage.statistic_elements);
        stage.statistic_elements += padded_elements(spec);
        stage.tracked_elements += tracked ? padded_elements(spec) : 0;
      }
    }
  }
}

/// Refuses, in floating point, what would overflow the integer arithmetic that follows.
void require_countable(const Program& program) {
  double elements = 0;
  const auto count = [&](const nn::SavedSpec& spec) {
    elements += static_cast<double>(spec.row_bytes) / sizeof(float) *
                static_cast<double>(program.options.batch);
  };
  for (const nn::Node& node : program.network.nodes) {
    elements += static_cast<double>(element_count(node.shape())) *
                static_cast<double>(program.options.batch);
    for (std::size_t i = 0; node.layer && i < node.signature().parameters.size(); ++i) {
      elements += static_cast<double>(node.signature().parameters[i].stored);
    }
    if (node.layer) {
      count(node.signature().workspace);
      std::for_each(node.signature().saved.begin(), node.signature().saved.end(), count);
    }
  }
  if (elements * sizeof(float) > kMostPlannedBytes) {
    support::fail("the tensors of a batch of {} rows pass 1 PiB; use a smaller batch or model",
                  program.options.batch);
  }
}

/// Depends on the model and the micro-batch size alone, so that every cut gets the same engines.
void size_workspace(Program& program) {
  std::int64_t largest_value = 0;
  std::int64_t largest_filter = 0;
  std::int64_t declared = 0;
  for (const nn::Node& node : program.network.nodes) {
    largest_value = std::max(largest_value, element_count(node.shape()) * program.largest_rows());
    if (node.layer) {
      const nn::SavedSpec own = node.signature().workspace.in(program.options.precision);
      declared = std::max(declared, own.bytes(program.largest_rows()));
    }
    if (node.recipe<Conv2dOptions>() != nullptr) {
      largest_filter = std::max(largest_filter, padded_elements(node.signature().parameters[0]));
    }
  }
  const std::int64_t element = size_of(DType::float32);
  const std::int64_t filter_bytes = largest_filter * element;
  std::int64_t& bytes = program.options.workspace_bytes;
  if (bytes == 0) {
    bytes = filter_bytes + std::clamp(4 * (largest_value * element + filter_bytes),
                                      core::kMinimumWorkspace, kMostEngineWorkspace);
    bytes = std::max(bytes, declared);
  }
  const std::int64_t least = std::max(declared, filter_bytes + core::kMinimumWorkspace);
  if (bytes < least || static_cast<double>(bytes) > kMostPlannedBytes) {
    support::fail("a workspace of {} bytes does not suit this model; give {} or somewhat more",
                  bytes, support::format_bytes(core::round_up(least, 1 << 20)));
  }
  bytes = core::round_up(bytes, core::kAlignment);
  if (largest_filter > 0 && !program.options.inference_only) {
    program.branch_bytes = std::min(bytes, kMostBranchWorkspace);
  }
}

void place_state(const PlanOptions& options, StageLayout& stage, Arena& arena,
                 DeviceMemory& memory) {
  const std::int64_t flat = stage.parameters * size_of(DType::float32);
  stage.weights = arena.take(flat, memory.weights);
  if (options.precision == Precision::bf16) {
    stage.rounded_weights = arena.take(stage.parameters * size_of(DType::bfloat16), memory.weights);
  }
  stage.statistics = arena.take(stage.statistic_elements * size_of(DType::float32), memory.weights);
  if (options.inference_only) {
    return;
  }
  stage.gradients = arena.take(flat, memory.gradients);
  for (int moment = 0; moment < options.optimizer_states; ++moment) {
    stage.moments[moment] =
        arena.take(flat / (options.shard_optimizer ? options.replicas : 1), memory.optimizer);
  }
  stage.slices =
      arena.take(stage.slice_count * std::int64_t{sizeof(core::ParameterSlice)}, memory.optimizer);
}

void place_device(Program& program, int device) {
  DeviceLayout& layout = program.devices[device];
  DeviceMemory& memory = layout.memory;
  Arena arena;
  for (StageLayout& stage : program.stages) {
    if (stage.device == device) {
      place_state(program.options, stage, arena, memory);
    }
  }
  if (!program.options.inference_only) {
    layout.scalars = arena.take(sizeof(core::UpdateScalars), memory.optimizer);
    layout.not_finite = arena.take(sizeof(std::int32_t), memory.optimizer);
    layout.squared_norm = arena.take(sizeof(double), memory.optimizer);
    layout.replica_squares =
        arena.take(program.options.replicas * size_of(DType::float64), memory.optimizer);
    layout.squares = arena.take(program.slice_count * size_of(DType::float64), memory.optimizer);
  }
  layout.workspace = arena.take(program.workspace_bytes(), memory.workspace);
  layout.activations = memory.total();

  const auto place_code = [](const StageCode& code, int slots, int holds, std::int64_t& end) {
    ActivationLayout placed{end, end + slots * code.slot_bytes};
    placed.scratch = placed.first_hold + holds * code.hold_bytes;
    end = placed.scratch + code.scratch_bytes;
    return placed;
  };
  std::int64_t training_end = layout.activations;
  std::int64_t evaluation_end = layout.activations;
  for (std::size_t index = 0; index < program.stages.size(); ++index) {
    StageLayout& stage = program.stages[index];
    if (stage.device == device) {
      stage.evaluation = place_code(program.evaluation[index], 1, 1, evaluation_end);
      if (!program.training.empty()) {
        stage.training =
            place_code(program.training[index], stage.slots, stage.holds, training_end);
      }
    }
  }
  memory.activations = std::max(training_end, evaluation_end) - layout.activations;
}

}  // namespace

void lay_out(Program& program) {
  require_countable(program);
  const PlanOptions& options = program.options;
  const std::vector<bool> split = place_stages(program);
  place_parameters(program);
  place_statistics(program);
  size_workspace(program);

  program.evaluation = generate_code(program.network, program.graph,
                                     {.precision = options.precision, .training = false});
  for (StageCode& code : program.evaluation) {
    pack_buffers(code, program.largest_rows(), 1, false);
  }
  if (!options.inference_only) {
    program.training =
        generate_code(program.network, program.graph,
                      {options.precision, true, options.recompute, split, program.rows[0][0].runs});
    for (std::size_t stage = 0; stage < program.training.size(); ++stage) {
      pack_buffers(program.training[stage], program.largest_rows(), program.stages[stage].slots,
                   options.recompute);
    }
    divide_parameters(program);
  }
  program.devices.resize(program.schedules[0].devices.size());
  for (int device = 0; device < program.devices_per_replica(); ++device) {
    place_device(program, device);
  }
}

}  // namespace millrace::planning
