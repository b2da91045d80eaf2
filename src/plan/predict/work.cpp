#include "plan/predict/work.hpp"

namespace millrace::planning {
namespace {

/// What moving a byte costs, in floating-point operations. It makes layers that hardly compute
/// count, and the weights too, which every micro-batch streams again however few rows it has.
constexpr double kFlopsPerByte = 4;

constexpr double kCacheBytes = core::kUsableCache * (50 << 20);

/// The launches that add some instructions' weight gradients to their sums. See Ops::overlap.
int additions(const Program& program, std::span<const Instruction> instructions) {
  const std::int64_t room = core::waiting_room(program.branch_bytes);
  int launches = 0;
  int waiting = 0;
  std::int64_t used = 0;
  for (const Instruction& instruction : instructions) {
    if (!instruction.branches()) {
      continue;
    }
    const nn::Signature& signature = instruction.layer->signature();
    const std::int64_t bytes = core::round_up(
        signature.parameters[0].stored * size_of(core::activation_dtype(program.options.precision)),
        core::kAlignment);
    if (signature.folds_weights || bytes > room) {
      ++launches;
      continue;
    }
    if (waiting % core::kMostWaitingGradients == 0 || used + bytes > room) {
      ++launches;
      waiting = 0;
      used = 0;
    }
    ++waiting;
    used += bytes;
  }
  return launches;
}

}  // namespace

std::vector<int> trained_nodes(const nn::Network& network, const Instruction& instruction) {
  if (instruction.kind != InstructionKind::input_gradient) {
    return std::vector<int>(instruction.kind == InstructionKind::weight_gradient ? 1 : 0,
                            instruction.node);
  }
  std::vector<int> nodes{instruction.node, instruction.inner};
  std::erase_if(nodes, [&](int node) {
    return node == kNone || network.nodes[node].signature().has_weight_pass ||
           network.nodes[node].signature().parameters.empty() ||
           instruction.half == core::Half::second;
  });
  return nodes;
}

int instruction_kernels(const Instruction& instruction, bool evaluating) {
  if (!instruction.layer) {
    return 1;
  }
  const nn::PassCost& cost = instruction.layer->signature().cost(instruction.pass());
  const bool only_applies =
      cost.first_half_elements > 0 && (evaluating || instruction.half == core::Half::second);
  return only_applies ? 1 : cost.kernels;
}

std::int64_t step_kernels(const Program& program) {
  const bool evaluating = program.options.inference_only;
  std::int64_t kernels = 0;
  for (const SegmentKind segment :
       {evaluating ? SegmentKind::evaluate : SegmentKind::forward_backward, SegmentKind::update}) {
    for (const Command& command : program.segment(segment).commands) {
      const std::span<const Instruction> instructions = program.instructions(segment, command);
      kernels += command.runs_kernels() && instructions.empty() ? 1 : 0;
      kernels += additions(program, instructions);
      for (const Instruction& instruction : instructions) {
        kernels += instruction_kernels(instruction, evaluating);
      }
    }
  }
  return kernels;
}

std::int64_t stored_parameters(const nn::Node& node) {
  std::int64_t count = 0;
  for (const nn::StateSpec& parameter : node.signature().parameters) {
    count += parameter.stored;
  }
  return count;
}

Work instruction_work(const nn::Network& network, const StageCode& code,
                      const Instruction& instruction, std::int64_t rows, Precision precision) {
  Work work;
  for (const std::vector<int>& buffers : {instruction.reads(), instruction.writes()}) {
    for (const int buffer : buffers) {
      work.bytes += static_cast<double>(code.buffers[buffer].bytes(rows));
    }
  }
  if (instruction.kind == InstructionKind::sum) {
    return work;
  }
  const nn::Node& node = network.nodes[instruction.node];
  const nn::PassKind pass = instruction.pass();
  const nn::PassCost& cost = instruction.layer->signature().cost(pass);
  const auto element = static_cast<double>(size_of(core::activation_dtype(precision)));
  work.flops = cost.flops * static_cast<double>(rows);
  const double per_element = static_cast<double>(rows) * element;
  work.bytes += cost.extra_elements * per_element;
  if (cost.first_half_elements > 0 && instruction.half == core::Half::both) {
    const double span =
        std::min(1.0, core::kTileBytes / (static_cast<double>(node.shape().back()) * element));
    work.cached_bytes =
        cost.extra_elements * per_element *
        std::min(1.0, kCacheBytes / (cost.first_half_elements * per_element * span));
  }
  // A weight gradient goes to scratch, and from there into the fp32 sum.
  const double per_parameter =
      pass == nn::PassKind::weight_gradient ? 2 * (element + sizeof(float)) : element;
  work.bytes += static_cast<double>(stored_parameters(node)) * per_parameter;
  if (instruction.inner != kNone) {  // A convolution's are read in fp32, and again once folded.
    work.bytes += static_cast<double>(stored_parameters(network.nodes[instruction.inner])) *
                  (element + sizeof(float));
  }
  return {work.flops * instruction.share_of_pass(), work.bytes * instruction.share_of_pass(),
          work.cached_bytes};
}

std::vector<double> cumulative_cost(const nn::Network& network, const StageGraph& whole,
                                    const StageCode& code,
                                    const std::function<double(const Instruction&)>& cost) {
  std::vector<double> node_cost(network.nodes.size(), 0);
  for (const std::vector<Instruction>& instructions : code.phases) {
    for (const Instruction& instruction : instructions) {
      node_cost[instruction.node] += cost(instruction);
    }
  }
  std::vector<double> before{0};
  for (const int node : whole.layers) {
    before.push_back(before.back() + node_cost[node]);
  }
  return before;
}

std::vector<int> cuts_by_arithmetic(const nn::Network& network, int stages, std::int64_t rows,
                                    Precision precision) {
  const StageGraph whole = make_stage_graph(network, {});
  const StageCode code = generate_code(network, whole, {.precision = precision}).front();
  const std::vector<double> before =
      cumulative_cost(network, whole, code, [&](const Instruction& instruction) {
        const Work work = instruction_work(network, code, instruction, rows, precision);
        return work.flops + kFlopsPerByte * work.bytes;
      });
  return balanced_cuts(
      static_cast<int>(whole.layers.size()), stages,
      [&](int /*stage*/, int begin, int end) { return before[end] - before[begin]; });
}

}  // namespace millrace::planning
