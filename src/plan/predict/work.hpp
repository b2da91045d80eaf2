#pragma once

#include "plan/lower/code.hpp"

namespace millrace::planning {

/// Arithmetic, and traffic to and from device memory.
struct Work {
  double flops = 0;
  double bytes = 0;
};

/// Whether the instruction adds to the gradients of its node's parameters.
bool writes_parameter_gradients(const nn::Network& network, const Instruction& instruction);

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
