#include "plan/predict/work.hpp"

namespace millrace::planning {
namespace {

/// What moving a byte costs, in floating-point operations. It makes layers that hardly compute
/// count, and the weights too, which every micro-batch streams again however few rows it has.
constexpr double kFlopsPerByte = 4;

}  // namespace

bool writes_parameter_gradients(const nn::Network& network, const Instruction& instruction) {
  if (instruction.kind != InstructionKind::input_gradient) {
    return instruction.kind == InstructionKind::weight_gradient;
  }
  const nn::Signature& signature = network.nodes[instruction.node].signature();
  return !signature.has_weight_pass && !signature.parameters.empty() &&
         instruction.half != core::Half::second;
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
  const nn::PassCost& cost = node.signature().cost(pass);
  const auto element = static_cast<double>(size_of(core::activation_dtype(precision)));
  work.flops = cost.flops * static_cast<double>(rows);
  work.bytes += cost.extra_elements * static_cast<double>(rows) * element;
  // A weight gradient goes to scratch, and from there into the fp32 sum.
  const double per_parameter =
      pass == nn::PassKind::weight_gradient ? 2 * (element + sizeof(float)) : element;
  work.bytes += static_cast<double>(stored_parameters(node)) * per_parameter;
  return {work.flops * instruction.share_of_pass(), work.bytes * instruction.share_of_pass()};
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
