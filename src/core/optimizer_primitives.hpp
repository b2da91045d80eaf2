#pragma once

// The primitives that clip gradients and update parameters. The rules of primitives.hpp hold.

#include <cstdint>

namespace millrace::core {

/// Parameters start at multiples of this many elements of their stage's flat buffers.
constexpr std::int64_t kParameterAlignment = 128;
constexpr std::int32_t kSliceElements = 8192;
constexpr int kMaxParameterGroups = 16;
/// A cohort is the parameters that have had the same number of updates, which Adam's bias
/// correction depends on. Each thawing of frozen parameters adds one.
constexpr int kMaxCohorts = 64;

/// A piece of one parameter. Pieces do not depend on the cut, so neither do sums over them.
struct ParameterSlice {
  std::int64_t offset = 0;  ///< In elements; a multiple of 4.
  std::int32_t count = 0;   ///< A multiple of 4, at most kSliceElements. Padding holds zeros.
  std::int16_t group = 0;
  std::int16_t cohort = 0;
};

/// sums[i] = the sum of squares of slice i. `sums` needs only 8-byte alignment.
struct SliceSquares {
  static constexpr const char* kName = "slice_squares";
  std::int64_t slice_count = 0;
  const ParameterSlice* slices = nullptr;
  const float* gradients = nullptr;
  double* sums = nullptr;
};

/// *total = the sum of the values, in an order that depends on `count` alone.
struct Sum {
  static constexpr const char* kName = "sum";
  std::int64_t count = 0;
  const double* values = nullptr;
  double* total = nullptr;
};

enum class OptimizerKind : std::uint8_t { sgd, adam, adamw };

/// What changes from step to step. Lives in device memory, so that graphs do not freeze it.
struct UpdateScalars {
  struct Group {
    float learning_rate = 0;
    float weight_decay = 0;
  };

  struct Cohort {
    float bias_correction1 = 1;       ///< 1 - beta1^t.
    float root_bias_correction2 = 1;  ///< sqrt(1 - beta2^t).
  };

  float gradient_scale = 1;  ///< 1 / the accumulated rows.
  float max_norm = 0;        ///< 0: no clipping.
  float beta1 = 0;           ///< SGD's momentum.
  float beta2 = 0;
  float one_minus_beta1 = 0;
  float one_minus_beta2 = 0;
  float epsilon = 0;
  Group groups[kMaxParameterGroups];
  Cohort cohorts[kMaxCohorts];
};

/// One step of torch.optim's SGD, Adam or AdamW on g = gradient * gradient_scale * clip, where
/// clip = min(1, max_norm / (sqrt(*squared_norm) * gradient_scale + 1e-6)) if max_norm > 0.
struct Update {
  static constexpr const char* kName = "update";
  OptimizerKind kind = OptimizerKind::sgd;
  std::int64_t slice_count = 0;
  const ParameterSlice* slices = nullptr;
  const UpdateScalars* scalars = nullptr;
  const double* squared_norm = nullptr;  ///< Read only if max_norm > 0.
  float* weights = nullptr;
  float* gradients = nullptr;          ///< Set to zero.
  float* first_moment = nullptr;       ///< Null for SGD without momentum.
  float* second_moment = nullptr;      ///< Null for SGD.
  void* rounded_weights = nullptr;     ///< The bfloat16 copy; null in the other precisions.
  std::int32_t* not_finite = nullptr;  ///< Set to 1 if some g is not finite. Never cleared.
};

}  // namespace millrace::core
