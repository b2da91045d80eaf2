#pragma once

// The CPU kernels, in fp32: one `run` for each primitive, which returns when the work is done.

#include <cstdint>
#include <span>

#include "core/norm_primitives.hpp"
#include "core/optimizer_primitives.hpp"
#include "core/primitives.hpp"
#include "kernels/cpu/panel_cache.hpp"
#include "kernels/cpu/team.hpp"

namespace millrace::cpu {

constexpr std::int64_t kMinimumScratchFloats = 1 << 20;

/// What a kernel may use while it runs.
struct Context {
  Team* team = nullptr;
  /// At least kMinimumScratchFloats. It changes a convolution's rounding only when it is too small
  /// for every thread's preferred tile.
  std::span<float> scratch;
  PanelCache* packed_weights = nullptr;  ///< Optional. It changes no result.
};

/// Channel counts and patch sizes must fit an int.
void run(const Context& context, const core::Convolution& args);
void run(const Context& context, const core::AddBias& args);
void run(const Context& context, const core::BiasGradient& args);
void run(const Context& context, const core::BatchNormForward& args);
void run(const Context& context, const core::BatchNormBackward& args);
void run(const Context& context, const core::Add& args);
void run(const Context& context, const core::ReluBackward& args);
void run(const Context& context, const core::Pointwise& args);
void run(const Context& context, const core::Multiply& args);
void run(const Context& context, const core::ProductSums& args);
void run(const Context& context, const core::GroupNorm& args);
void run(const Context& context, const core::Resample& args);
void run(const Context& context, const core::MaxPoolForward& args);
void run(const Context& context, const core::MaxPoolBackward& args);
void run(const Context& context, const core::AveragePoolForward& args);
void run(const Context& context, const core::AveragePoolBackward& args);
void run(const Context& context, const core::UpsampleForward& args);
void run(const Context& context, const core::UpsampleBackward& args);
void run(const Context& context, const core::Transpose& args);
void run(const Context& context, const core::InputConversion& args);
void run(const Context& context, const core::ColumnCopy& args);
void run(const Context& context, const core::DropoutForward& args);
void run(const Context& context, const core::DropoutBackward& args);
void run(const Context& context, const core::CrossEntropy& args);
void run(const Context& context, const core::MeanSquaredError& args);
void run(const Context& context, const core::SliceSquares& args);
void run(const Context& context, const core::Sum& args);
void run(const Context& context, const core::Update& args);

/// Replaces entries [begin, end) of every buffer by their sum, taken in the buffers' order.
void sum_in_place(std::span<float* const> buffers, std::int64_t begin, std::int64_t end);
/// The same sum of two or more buffers, written to `result` alone, which may be one of them.
void sum_into(std::span<float* const> buffers, float* result, std::int64_t begin, std::int64_t end);

}  // namespace millrace::cpu
