// Which ways to launch a batch norm are worth timing.

#include "kernels/cuda/batch_norm.cuh"

namespace millrace::cuda::kernels {

std::vector<core::NormVariant> norm_variants(const Queue& queue, const core::NormProblem& problem) {
  using enum core::NormVariant;
  // A lone block takes its slabs in turn, and a few turns cost what a second launch does.
  constexpr std::int64_t kMostTurns = 4;
  std::vector<core::NormVariant> variants{two_launches};
  with_pack(queue, problem.shape.channels, [&]<typename P>(P) {
    const Tiling tiling = tiling_of<P>(queue, problem.shape);
    if (problem.shape.pieces() == 1 && tiling.slabs == 1) {
      variants = {one_launch};  // The same blocks do the same work.
    } else if (problem.shape.pieces() == 1 && tiling.slabs <= kMostTurns) {
      variants.push_back(one_launch);
    }
    if (tiling.cached_tiles(queue, first_half_tensors(problem)) < tiling.tiles) {
      variants.push_back(by_spans);
    }
    return cudaSuccess;
  });
  return variants;
}

core::NormProblem problem_of(const core::BatchNormForward& args) {
  const bool shortcut = args.shortcut.x != nullptr;
  return {args.shape, false, args.relu, shortcut || args.residual != nullptr, shortcut, args.pool};
}

core::NormProblem problem_of(const core::BatchNormBackward& args) {
  const bool shortcut = args.shortcut.x != nullptr;
  const bool residual = shortcut || args.mask != nullptr || args.dresidual != nullptr;
  return {args.shape, true, args.relu, residual, shortcut, args.pool};
}

}  // namespace millrace::cuda::kernels
