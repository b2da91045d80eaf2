#pragma once

// The sizes and options at which each primitive is checked.

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "check/selftest/call.hpp"
#include "core/primitives.hpp"

namespace millrace::checks {

struct ConvCase {
  core::ConvShape shape;
  core::PassKind pass{};
  bool every_engine = false;  ///< Not only the one that is chosen for this shape.
  core::Folding folding{};
};

struct NormalisedConvCase {
  core::ConvShape shape;
  bool relu = false;
  bool residual = false;
};

struct LinearCase {
  core::LinearShape shape;
  core::PassKind pass{};
};

struct BiasCase {
  std::int64_t positions = 0;
  std::int64_t channels = 0;
  bool backward = false;
};

constexpr float kNormMomentum = 0.1F;
constexpr float kNormEpsilon = 1e-3F;

/// What is fused to a norm beyond its add and ReLU, and how it is launched.
struct NormExtras {
  bool shortcut = false;  ///< The residual is a second norm's, whose buffers end in "2".
  core::PoolShape pool{};
  core::NormVariant variant = core::NormVariant::fastest;
  Activation function = Activation::relu;

  [[nodiscard]] bool pools() const { return pool.input.channels > 0; }
};

struct NormForwardCase {
  std::int64_t positions = 0;
  std::int64_t channels = 0;
  Mode mode{};
  bool relu = false;
  bool residual = false;
  double input_mean = 0.5;
  core::Runs runs{};    ///< Each row has `positions`. Ranks take their turns on the one device.
  bool frozen = false;  ///< It evaluates, and saves its statistics for a backward pass.
  NormExtras extras{};
};

struct NormBackwardCase {
  std::int64_t positions = 0;
  std::int64_t channels = 0;
  bool relu = false;
  bool residual = false;
  bool two_terms = false;
  core::Runs runs{};
  bool frozen = false;
  NormExtras extras{};
};

/// `add`, or `relu_backward`.
struct SumCase {
  std::int64_t count = 0;
  bool two_terms = false;
  bool relu = false;
  bool backward = false;
};

struct PointwiseCase {
  std::int64_t count = 0;
  Activation function{};
  int terms = 0;  ///< Of the gradient. With none it is the forward pass.
};

/// What one value of a factor stands for. Only core::ProductSums normalises.
enum class Factor : std::uint8_t { element, sample, channel, channel_of_normalised };

/// `multiply`, or `product_sums`.
struct FactorCase {
  core::GroupShape shape;
  Factor factor{};
  bool sums = false;
};

struct GroupNormCase {
  core::GroupShape shape;
  bool affine = true;
  bool backward = false;
  double input_mean = 0.5;
};

struct PoolCase {
  core::PoolShape shape;
  bool maximum = false;
  bool backward = false;
  bool two_terms = false;
  bool ties = false;  ///< Draws from three negative values, which zero padding would also beat.
};

struct UpsampleCase {
  core::UpsampleShape shape;
  bool backward = false;
};

struct TransposeCase {
  std::int64_t rows = 0;
  std::int64_t outer = 0;
  std::int64_t inner = 0;
};

struct DropoutCase {
  std::int64_t rows = 0;
  std::int64_t row_elements = 0;
  float probability = 0;
  bool backward = false;
  std::uint32_t layer = 5;
  core::RandomKey key{0x1234'5678'9ABC, 0x1'0000'0003};
};

enum class LossKind : std::uint8_t { cross_entropy, mse_on_labels, mse_on_targets };

struct LossCase {
  std::int64_t rows = 0;
  std::int64_t positions = 0;
  std::int64_t outputs = 0;
  LossKind kind{};
  bool ties = false;  ///< Draws from three values whose exponentials overflow.
  float weight = 0.75F;
  float smoothing = 0;
  /// Given to every third position, and to all of row 1. Each row then has a scale of its own.
  std::optional<std::int64_t> ignored_label{};
};

struct SquaresCase {
  std::vector<core::ParameterSlice> slices;
};

struct TotalCase {
  std::int64_t count = 0;
};

struct UpdateCase {
  std::vector<core::ParameterSlice> slices;
  core::OptimizerKind kind{};
  double beta1 = 0;
  double weight_decay = 0;
  double max_norm = 0;
  int step = 3;  ///< At step 1 the moments are zero.
  double beta2 = 0.999;
  double epsilon = 1e-3;
  double rows = 3;

  [[nodiscard]] double learning_rate(int group) const { return 1.0 / (1 + group + step); }
  [[nodiscard]] int step_of(int cohort) const { return step + cohort; }
  [[nodiscard]] double decay(int group) const { return weight_decay * (group % 3); }
};

/// The primitives among these are their own cases, without the pointers.
using Case =
    std::variant<ConvCase, NormalisedConvCase, LinearCase, BiasCase, NormForwardCase,
                 NormBackwardCase, SumCase, PointwiseCase, FactorCase, GroupNormCase,
                 core::Resample, PoolCase, UpsampleCase, TransposeCase, core::ColumnCopy,
                 core::InputConversion, DropoutCase, LossCase, SquaresCase, TotalCase, UpdateCase>;

/// The cases of one primitive, or of one pass of a core::Product.
struct PrimitiveCases {
  std::string name;
  std::vector<Case> cases;
};

[[nodiscard]] std::vector<PrimitiveCases> primitives();

/// A call's `launch`, by which the same data can go through another variant.
[[nodiscard]] Launch launch_of(const NormForwardCase& entry);
[[nodiscard]] Launch launch_of(const NormBackwardCase& entry);

/// Draws a case's data. Equal arguments give equal calls.
[[nodiscard]] Call make_call(const Case& any, Precision precision);

}  // namespace millrace::checks
