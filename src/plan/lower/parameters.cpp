// How a stage's flat buffers are divided: into buckets for the collectives, shares for the
// replicas, and slices for the optimizer's kernel.

#include <algorithm>

#include "nn/state.hpp"
#include "plan/lower/lowering.hpp"
#include "plan/predict/work.hpp"

namespace millrace::planning {
namespace {

/// Calls visit(offset within the share, size, layer, index among its parameters) for what each
/// trainable parameter has in the share.
template <typename Visit>
void for_each_trained_part(const Program& program, int stage, const Share& share, Visit visit) {
  constexpr std::int64_t kVector = 4;
  for (int layer = program.graph.edges[stage]; layer < program.graph.edges[stage + 1]; ++layer) {
    const int index = program.graph.layers[layer];
    const nn::Node& node = program.network.nodes[index];
    for (std::size_t i = 0; node.needs_gradient && i < node.signature().parameters.size(); ++i) {
      const std::int64_t offset = program.nodes[index].parameters[i];
      const std::int64_t size = core::round_up(node.signature().parameters[i].stored, kVector);
      const std::int64_t begin = std::max(offset, share.begin);
      const std::int64_t end = std::min(offset + size, share.end);
      if (begin < end && node.groups[i] != nn::kFrozen) {
        visit(begin - share.begin, end - begin, node, i);
      }
    }
  }
}

/// Divides a stage's gradients into buckets whose bounds are multiples of `granule`. Elements that
/// the rounding cuts off go to the next bucket. Frozen layers at the stage's start are in none.
std::vector<Bucket> make_buckets(const Program& program, int stage, std::int64_t granule) {
  const StageCode& code = program.training[stage];
  const std::vector<Instruction>& instructions = code.instructions(code.last_phase());
  // An inner node's gradients come before their turn, so they end no bucket.
  const auto trains = [&](const Instruction& instruction) {
    return std::ranges::count(trained_nodes(program.network, instruction), instruction.node) > 0;
  };
  const auto stage_end = program.graph.layers.begin() + program.graph.edges[stage + 1];
  const auto first = std::find_if(
      program.graph.layers.begin() + program.graph.edges[stage], stage_end, [&](int index) {
        return program.network.nodes[index].needs_gradient && program.network.nodes[index].trains();
      });
  if (first == stage_end) {
    return {};
  }
  const std::int64_t floor = program.nodes[*first].parameters[0] / granule * granule;
  const int count = static_cast<int>(instructions.size());
  std::vector<Bucket> buckets;
  std::int64_t end = program.stages[stage].parameters;
  for (int index = 0; index < count && end > floor; ++index) {
    if (trains(instructions[index])) {
      const int node = instructions[index].node;
      const std::int64_t begin =
          std::max(floor, core::round_up(program.nodes[node].parameters[0], granule));
      if (begin == floor ||
          (end - begin) * size_of(DType::float32) >= program.options.bucket_bytes) {
        buckets.push_back({index + 1, node, begin, end});
        end = begin;
      }
    }
  }
  if (end > floor) {
    buckets.push_back({count, *first, floor, end});
  }
  buckets.back().end_instruction = count;
  return buckets;
}

std::vector<Share> make_shares(const Program& program, int stage, int replica) {
  const StageLayout& layout = program.stages[stage];
  std::vector<Share> shares;
  if (program.sharded()) {
    for (const Bucket& bucket : layout.buckets) {
      const std::int64_t size = (bucket.end - bucket.begin) / program.options.replicas;
      const std::int64_t begin = bucket.begin + replica * size;
      shares.push_back({begin, begin + size, bucket.begin / program.options.replicas});
    }
  } else if (!layout.buckets.empty()) {
    shares.push_back({0, layout.parameters});
  }
  std::int64_t slices = 0;
  for (Share& share : shares) {
    share.first_slice = slices;
    for_each_trained_part(program, stage, share,
                          [&](std::int64_t /*offset*/, std::int64_t size, const nn::Node& /*node*/,
                              std::size_t /*index*/) {
                            slices +=
                                core::round_up(size, core::kSliceElements) / core::kSliceElements;
                          });
    share.slice_count = slices - share.first_slice;
  }
  return shares;
}

}  // namespace

void divide_parameters(Program& program) {
  const std::int64_t granule =
      core::kParameterAlignment * (program.sharded() ? program.options.replicas : 1);
  for (int index = 0; index < program.graph.stages(); ++index) {
    StageLayout& stage = program.stages[index];
    stage.parameters = core::round_up(stage.parameters, granule);
    stage.buckets = make_buckets(program, index, granule);
    for (int replica = 0; replica < program.options.replicas; ++replica) {
      for (const Share& share : stage.shares.emplace_back(make_shares(program, index, replica))) {
        stage.slice_count = std::max(stage.slice_count, share.first_slice + share.slice_count);
      }
    }
    stage.first_slice = program.slice_count;
    program.slice_count += stage.slice_count;
  }
}

std::vector<core::ParameterSlice> slice_table(const Program& program, int stage, int replica,
                                              const std::map<std::string, int>& cohorts) {
  std::vector<core::ParameterSlice> slices;
  for (const Share& share : program.stages[stage].shares[replica]) {
    for_each_trained_part(
        program, stage, share,
        [&](std::int64_t offset, std::int64_t size, const nn::Node& node, std::size_t index) {
          const auto listed =
              cohorts.find(nn::state_name(node, node.signature().parameters[index]));
          const auto cohort =
              static_cast<std::int16_t>(listed != cohorts.end() ? listed->second : 0);
          const auto group = static_cast<std::int16_t>(node.groups[index]);
          for (std::int64_t done = 0; done < size; done += core::kSliceElements) {
            const std::int64_t count = std::min<std::int64_t>(core::kSliceElements, size - done);
            slices.push_back({offset + done, static_cast<std::int32_t>(count), group, cohort});
          }
        });
  }
  return slices;
}

}  // namespace millrace::planning
