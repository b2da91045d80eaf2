#pragma once

// Batch norm's primitives, under the rules of primitives.hpp.
//
// Each direction has two halves. The first takes two sums for each channel of each piece (see
// runs.hpp), and the second applies them. Where runs span replicas, the halves are separate calls,
// and the replicas all-gather the table of those sums between them.

#include <cmath>

#include <millrace/layer.hpp>

#include "core/runs.hpp"
#include "core/shapes.hpp"

namespace millrace::core {

/// Of x[this rank's rows][positions][channels].
struct NormShape {
  std::int64_t positions = 0;
  std::int64_t channels = 0;
  Runs runs{};

  [[nodiscard]] constexpr std::int64_t pieces() const { return runs.held(runs.rank).size(); }

  /// Where a rank's sums for a run start in the table, which is [ranks][most_pieces][channels].
  [[nodiscard]] constexpr std::int64_t table_line(std::int64_t run, int rank) const {
    return (rank * runs.most_pieces() + run - runs.held(rank).begin) * channels;
  }
};

enum class Half : std::uint8_t { both, first, second };

/// Going forward: the mean, and the sum of squared distances from it. Going backward: the sums of
/// the gradient, and of its product with x - mean.
struct alignas(8) PieceSums {
  float first = 0;
  float second = 0;
};

/// y = relu(normalise(x) * scale + shift + residual).
///
/// Mode::evaluate normalises by the running statistics, and needs a shape of one run. Mode::train
/// blends each run's statistics into them, in order, also those of runs that other ranks hold.
struct BatchNormForward {
  static constexpr const char* kName = "batch_norm_forward";
  NormShape shape;
  Mode mode = Mode::train;
  bool relu = false;
  float momentum = 0;  ///< The weight of the new statistics. The running variance is unbiased.
  float epsilon = 0;
  const void* x = nullptr;
  const void* residual = nullptr;  ///< Optional.
  const float* scale = nullptr;
  const float* shift = nullptr;
  float* running_mean = nullptr;
  float* running_variance = nullptr;
  float* mean = nullptr;  ///< [pieces][channels], for the backward pass. Optional when evaluating.
  float* inverse_deviation = nullptr;  ///< Likewise.
  void* y = nullptr;
  Half half = Half::both;
  PieceSums* table = nullptr;  ///< The first half writes all of its rank's part.

  /// What the running statistics are multiplied by after the last run.
  [[nodiscard]] float fading() const {
    return static_cast<float>(std::pow(1.0 - momentum, static_cast<double>(shape.runs.later_runs)));
  }
};

/// The first half writes dresidual, dscale and dshift, and the second dx.
struct BatchNormBackward {
  static constexpr const char* kName = "batch_norm_backward";
  NormShape shape;
  bool relu = false;
  Terms dy;
  const void* x = nullptr;
  /// Given only when a residual went through the ReLU. Without it the ReLU's mask is recomputed
  /// from x, with exactly the forward pass's arithmetic.
  const void* y = nullptr;
  const float* scale = nullptr;
  const float* shift = nullptr;
  const float* mean = nullptr;
  const float* inverse_deviation = nullptr;
  void* dx = nullptr;         ///< Optional.
  void* dresidual = nullptr;  ///< Optional.
  float* dscale = nullptr;    ///< Added to.
  float* dshift = nullptr;    ///< Added to.
  bool frozen = false;        ///< The forward pass used the running statistics, not those of x.
  Half half = Half::both;
  PieceSums* table = nullptr;
};

}  // namespace millrace::core
