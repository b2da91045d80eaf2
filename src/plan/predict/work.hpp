#pragma once

#include "plan/program.hpp"

namespace millrace::planning {

/// Arithmetic, and traffic to and from device memory.
struct Work {
  double flops = 0;
  double bytes = 0;
  /// Those of the bytes that a norm's second half finds in an H100's L2 cache, if it runs in the
  /// narrowest spans and the cache keeps what was used last.
  double cached_bytes = 0;
};

/// The nodes to whose parameters' gradients the instruction adds.
std::vector<int> trained_nodes(const nn::Network& network, const Instruction& instruction);

/// The kernels that a GPU runs for an instruction, or for a step of all devices. A call of cuDNN or
/// cuBLAS counts as one, and a norm has two launches. Copies and collectives do not count.
int instruction_kernels(const Instruction& instruction, bool evaluating);
std::int64_t step_kernels(const Program& program);

/// The elements that a node's parameters take when stored, without the gaps between them.
std::int64_t stored_parameters(const nn::Node& node);

/// Counts each operand once for each time that the kernels pass over it, as if there were no cache.
Work instruction_work(const nn::Network& network, const StageCode& code,
                      const Instruction& instruction, std::int64_t rows, Precision precision);

/// For each layer of an uncut model, and for its end, the cost of all the layers before it.
std::vector<double> cumulative_cost(const nn::Network& network, const StageGraph& whole,
                                    const StageCode& code,
                                    const std::function<double(const Instruction&)>& cost);

/// Cuts that balance arithmetic cost, for micro-batches of `rows` rows.
std::vector<int> cuts_by_arithmetic(const nn::Network& network, int stages, std::int64_t rows,
                                    Precision precision);

}  // namespace millrace::planning
