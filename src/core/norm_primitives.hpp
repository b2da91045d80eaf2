#pragma once

// Batch norm's primitives, under the rules of primitives.hpp.
//
// Each direction has two halves. The first takes two sums for each channel of each piece (see
// runs.hpp), and the second applies them. Where runs span replicas, the halves are separate calls,
// and the replicas all-gather the table of those sums between them.

#include <cmath>

#include <millrace/layer.hpp>
#include <millrace/model.hpp>

#include "core/runs.hpp"
#include "core/shapes.hpp"

namespace millrace::core {

/// Of x[this rank's rows][positions][channels].
struct NormShape {
  std::int64_t positions = 0;
  std::int64_t channels = 0;
  Runs runs{};

  bool operator==(const NormShape&) const = default;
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

/// How a GPU divides a pass among launches. All ways give the same bits.
enum class NormVariant : std::uint8_t {
  fastest,       ///< What Ops::prepare_norm found, or else the likeliest.
  two_launches,  ///< One for each half.
  one_launch,    ///< A block does both halves for its channels. Needs one piece.
  by_spans,      ///< Two launches for each span of channels that fits the L2 cache.
};

constexpr const char* to_string(NormVariant variant) {
  constexpr const char* kNames[] = {"fastest", "two_launches", "one_launch", "by_spans"};
  return kNames[static_cast<int>(variant)];
}

/// The share of a GPU's L2 cache that a norm can count on.
constexpr double kUsableCache = 0.6;
/// The narrowest span, in bytes of each position. It is what one access to the memory brings.
constexpr std::int64_t kTileBytes = 64;

/// The ReLU's mask has a byte for every 16 bytes of y, or for each element if the channels do not
/// divide by this. Its layout is the device's own.
constexpr std::int64_t kMaskChannels = 8;

/// Whether a norm can pool with this window: one of at most 3x3, with at most 2x2 over any pixel.
constexpr bool norm_can_pool(const Window& window) {
  return window.height <= 3 && window.width <= 3 && window.height <= 2 * window.stride_height &&
         window.width <= 2 * window.stride_width;
}

/// (x - mean) * inverse_deviation * scale + shift.
struct Norm {
  float momentum = 0;  ///< The weight of the new statistics. The running variance is unbiased.
  float epsilon = 0;
  const void* x = nullptr;
  const float* scale = nullptr;
  const float* shift = nullptr;
  float* running_mean = nullptr;
  float* running_variance = nullptr;
  float* mean = nullptr;  ///< [pieces][channels], for the backward pass. Optional when evaluating.
  float* inverse_deviation = nullptr;  ///< Likewise.

  /// What the running statistics are multiplied by after the last run.
  [[nodiscard]] float fading(const Runs& runs) const {
    return static_cast<float>(std::pow(1.0 - momentum, static_cast<double>(runs.later_runs)));
  }
};

/// y = max_pool(relu(norm + residual)), where all but the norm are optional. A shortcut is a second
/// norm whose result is the residual. Shortcut and pooling give the bits of separate calls. Both
/// need Half::both, and pooling needs a ReLU and no residual.
///
/// Mode::evaluate normalises by the running statistics, and needs a shape of one run. Mode::train
/// blends each run's statistics into them, in order, also those of runs that other ranks hold.
struct BatchNormForward {
  static constexpr const char* kName = "batch_norm_forward";
  NormShape shape;
  Mode mode = Mode::train;
  bool relu = false;
  Norm norm;
  Norm shortcut{};
  const void* residual = nullptr;
  PoolShape pool{};  ///< Of one row. It has no channels if nothing is pooled.
  void* y = nullptr;
  std::uint8_t* mask = nullptr;     ///< Optional, and only with a residual or a shortcut.
  std::uint8_t* winners = nullptr;  ///< As for MaxPoolForward.
  Half half = Half::both;
  PieceSums* table = nullptr;  ///< The first half writes all of its rank's part.
  NormVariant variant = NormVariant::fastest;
  /// What `relu` applies. Any other than ReLU goes with no residual, shortcut or pooling.
  Activation function = Activation::relu;
};

struct NormGradient {
  const void* x = nullptr;
  const float* scale = nullptr;
  const float* shift = nullptr;
  const float* mean = nullptr;
  const float* inverse_deviation = nullptr;
  void* dx = nullptr;       ///< Optional, unless there is a shortcut or pooling.
  float* dscale = nullptr;  ///< Added to.
  float* dshift = nullptr;  ///< Added to.
};

/// The first half writes dresidual, dscale and dshift, and the second dx.
struct BatchNormBackward {
  static constexpr const char* kName = "batch_norm_backward";
  NormShape shape;
  bool relu = false;
  Terms dy;
  NormGradient norm;
  NormGradient shortcut{};
  PoolShape pool{};
  /// Given only when a residual went through the ReLU. Without it the mask is recomputed from x,
  /// with exactly the forward pass's arithmetic.
  const std::uint8_t* mask = nullptr;
  const std::uint8_t* winners = nullptr;
  void* dresidual = nullptr;  ///< Optional, and never with a shortcut.
  bool frozen = false;        ///< The forward pass used the running statistics, not those of x.
  Half half = Half::both;
  PieceSums* table = nullptr;
  NormVariant variant = NormVariant::fastest;
  Activation function = Activation::relu;
};

/// What a convolution does to its result before storing it: + a residual, + a bias, a ReLU.
struct Epilogue {
  bool bias = false;  ///< Without it there is no epilogue.
  bool residual = false;
  bool relu = false;

  bool operator==(const Epilogue&) const = default;
};

/// y = relu(norm(convolution) + residual), by the norm's running statistics. A device may fold the
/// norm into the weights, which rounds otherwise than two calls do. It must be prepared.
struct NormalisedConvolution {
  static constexpr const char* kName = "normalised_convolution";
  ConvShape shape;
  bool relu = false;
  Norm norm;  ///< Its x is the convolution's input.
  const void* weights = nullptr;
  const float* master_weights = nullptr;  ///< The same before rounding to the activation type.
  const void* residual = nullptr;         ///< Optional.
  void* y = nullptr;
  void* folded_weights = nullptr;  ///< Room for those, and for a bias, in the activation type.
  void* folded_bias = nullptr;

  [[nodiscard]] Epilogue epilogue() const { return {true, residual != nullptr, relu}; }

  /// The norm as a call of its own, after the convolution has written y. A norm that evaluates may
  /// work in place.
  [[nodiscard]] BatchNormForward norm_apart() const {
    BatchNormForward apart{.shape = {shape.output().pixels(), shape.out_channels},
                           .mode = Mode::evaluate,
                           .relu = relu,
                           .norm = norm,
                           .residual = residual,
                           .y = y};
    apart.norm.x = y;
    return apart;
  }
};

/// What the speed of a norm's pass depends on.
struct NormProblem {
  NormShape shape;
  bool backward = false;
  bool relu = false;
  bool residual = false;
  bool shortcut = false;
  PoolShape pool{};

  bool operator==(const NormProblem&) const = default;
};

}  // namespace millrace::core
