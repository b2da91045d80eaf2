// One optimizer step over a stage's flat buffers.

#include <cmath>

#include "kernels/cuda/grid.cuh"

namespace millrace::cuda::kernels {
namespace {

using ParameterPack = Pack<float, 4>;

/// What is the same for all elements of a slice.
struct SliceStep {
  core::ParameterSlice slice;
  float gradient_scale;  ///< Clipping included.
  float learning_rate;   ///< Adam's bias correction included.
  float gradient_decay;  ///< The share of the weight that joins the gradient.
  float weight_scale;    ///< AdamW's decoupled decay.
  float beta1;
  float beta2;
  float one_minus_beta1;
  float one_minus_beta2;
  float epsilon;
  float root_bias_correction2;
};

__device__ SliceStep prepare_step(const core::Update& args, std::int64_t index) {
  const core::UpdateScalars* scalars = args.scalars;
  const core::ParameterSlice slice = load_global(args.slices + index);
  const core::UpdateScalars::Group group = load_global(scalars->groups + slice.group);
  const core::UpdateScalars::Cohort cohort = load_global(scalars->cohorts + slice.cohort);
  float scale = load_global(&scalars->gradient_scale);
  const float max_norm = load_global(&scalars->max_norm);
  if (max_norm > 0.0F) {
    const auto clip =
        static_cast<float>(max_norm / (sqrt(load_global(args.squared_norm)) * scale + 1e-6));
    scale *= clip > 1.0F ? 1.0F : clip;
  }
  const bool sgd = args.kind == core::OptimizerKind::sgd;
  const bool decoupled = args.kind == core::OptimizerKind::adamw;
  return {slice,
          scale,
          sgd ? group.learning_rate : group.learning_rate / cohort.bias_correction1,
          decoupled ? 0.0F : group.weight_decay,
          decoupled ? 1.0F - group.learning_rate * group.weight_decay : 1.0F,
          load_global(&scalars->beta1),
          load_global(&scalars->beta2),
          load_global(&scalars->one_minus_beta1),
          load_global(&scalars->one_minus_beta2),
          load_global(&scalars->epsilon),
          cohort.root_bias_correction2};
}

struct ParameterState {
  ParameterPack weights;
  ParameterPack gradients;
  ParameterPack first_moment;
  ParameterPack second_moment;
};

/// Returns whether the pack's gradients were finite.
__device__ __forceinline__ bool step_pack(const core::Update& args, const SliceStep& step,
                                          std::int64_t offset, const ParameterState& old) {
  bool finite = true;
  const auto g = ParameterPack::generate([&](int i) {
    const float scaled = old.gradients[i] * step.gradient_scale;
    finite = finite && std::isfinite(scaled);
    return fmaf(step.gradient_decay, old.weights[i], scaled);
  });
  ParameterPack direction = g;
  if (args.kind != core::OptimizerKind::sgd) {
    const auto first = ParameterPack::generate([&](int i) {
      return fmaf(step.one_minus_beta1, g[i] - old.first_moment[i], old.first_moment[i]);
    });
    const auto second = ParameterPack::generate([&](int i) {
      return fmaf(step.one_minus_beta2 * g[i], g[i], step.beta2 * old.second_moment[i]);
    });
    first.store(args.first_moment, offset);
    second.store(args.second_moment, offset);
    direction = ParameterPack::generate([&](int i) {
      return first[i] / (sqrtf(second[i]) / step.root_bias_correction2 + step.epsilon);
    });
  } else if (args.first_moment != nullptr) {
    direction =
        ParameterPack::generate([&](int i) { return fmaf(step.beta1, old.first_moment[i], g[i]); });
    direction.store(args.first_moment, offset);
  }
  const auto weight = [&](int i) {
    return fmaf(-step.learning_rate, direction[i], old.weights[i] * step.weight_scale);
  };
  ParameterPack::generate(weight).store(args.weights, offset);
  if (args.rounded_weights != nullptr) {
    Pack<__nv_bfloat16, ParameterPack::kWidth>::generate(weight).store(args.rounded_weights,
                                                                       offset);
  }
  ParameterPack{}.store(args.gradients, offset);
  return finite;
}

/// A block takes one slice at a time, and a thread every 256th pack of it. Reads and writes the
/// weight, the gradient and each moment once, and writes the bfloat16 copy: 34 bytes for Adam.
__global__ void __launch_bounds__(kBlockThreads) update_kernel(core::Update args) {
  constexpr int kWidth = ParameterPack::kWidth;
  bool finite = true;
  for (std::int64_t index = blockIdx.x; index < args.slice_count; index += gridDim.x) {
    const SliceStep step = broadcast([&] { return prepare_step(args, index); });
    batched<2, int>(
        static_cast<int>(threadIdx.x) * kWidth, step.slice.count, kBlockThreads * kWidth,
        [&](int element) {
          const std::int64_t offset = step.slice.offset + element;
          return ParameterState{ParameterPack::load(args.weights, offset),
                                ParameterPack::load(args.gradients, offset),
                                ParameterPack::load_optional(args.first_moment, offset),
                                ParameterPack::load_optional(args.second_moment, offset)};
        },
        [&](int element, const ParameterState& old) {
          finite = step_pack(args, step, step.slice.offset + element, old) && finite;
        });
  }
  if (!finite) {
    // Several threads may store here, all the same value.
    store_global(args.not_finite, std::int32_t{1});
  }
}

}  // namespace

cudaError_t run(const Queue& queue, const core::Update& args) {
  return launch(update_kernel, blocks_for(queue, args.slice_count * kBlockThreads), kBlockThreads,
                queue.stream, args);
}

}  // namespace millrace::cuda::kernels
