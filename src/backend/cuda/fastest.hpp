#pragma once

#include <cstddef>
#include <functional>
#include <vector>

namespace millrace::cuda {

/// Times each of the given candidates once, and returns their seconds in the same order.
using TimeRound = std::function<std::vector<double>(const std::vector<std::size_t>&)>;

/// Which of `count` candidates to use. They take turns until their means are known well. Candidate
/// 0 is the default, and stays unless another beats it by more than the noise.
[[nodiscard]] std::size_t choose_fastest(std::size_t count, const TimeRound& time_round);

}  // namespace millrace::cuda
