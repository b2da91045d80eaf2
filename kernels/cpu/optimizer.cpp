#include <atomic>
#include <cmath>
#include <limits>
#include <numeric>

#include "kernels/cpu/loops.hpp"

namespace millrace::cpu {
namespace {

float clip_factor(const core::Update& args) {
  const core::UpdateScalars& scalars = *args.scalars;
  if (scalars.max_norm <= 0) {
    return 1;
  }
  const double ratio =
      scalars.max_norm / (std::sqrt(*args.squared_norm) * scalars.gradient_scale + 1e-6);
  return ratio > 1 ? 1 : static_cast<float>(ratio);  // A NaN passes.
}

/// One pass over each slice. rule(group, cohort) gives the function that maps (index, weight,
/// gradient) to the new weight and updates the optimizer's state.
template <typename Rule>
void update_slices(const Context& context, const core::Update& args, Rule rule) {
  const float scale = args.scalars->gradient_scale * clip_factor(args);
  std::atomic<bool> all_finite = true;
  parallel_for(context, args.slice_count, core::kSliceElements, [=, &all_finite](Range range) {
    for (const core::ParameterSlice slice : std::span(args.slices + range.begin, range.size())) {
      const auto step =
          rule(args.scalars->groups[slice.group], args.scalars->cohorts[slice.cohort]);
      const Index end = slice.offset + slice.count;
      int not_finite = 0;
#pragma omp simd reduction(| : not_finite)
      for (Index i = slice.offset; i < end; ++i) {
        const float gradient = args.gradients[i] * scale;
        not_finite |= std::abs(gradient) <= std::numeric_limits<float>::max() ? 0 : 1;
        args.weights[i] = step(i, args.weights[i], gradient);
        args.gradients[i] = 0;
      }
      if (not_finite != 0) {
        all_finite = false;
      }
    }
  });
  if (!all_finite) {
    *args.not_finite = 1;
  }
}

void update_sgd(const Context& context, const core::Update& args) {
  const float momentum = args.scalars->beta1;
  float* velocity = args.first_moment;
  with_flag(velocity != nullptr, [&](auto has_momentum) {
    update_slices(context, args,
                  [=](core::UpdateScalars::Group group, core::UpdateScalars::Cohort) {
                    return [=](Index i, float weight, float gradient) {
                      float direction = gradient + group.weight_decay * weight;
                      if (has_momentum) {
                        direction += momentum * velocity[i];
                        velocity[i] = direction;
                      }
                      return weight - group.learning_rate * direction;
                    };
                  });
  });
}

void update_adam(const Context& context, const core::Update& args) {
  const core::UpdateScalars& scalars = *args.scalars;
  const bool decoupled = args.kind == core::OptimizerKind::adamw;
  update_slices(
      context, args, [&](core::UpdateScalars::Group group, core::UpdateScalars::Cohort cohort) {
        return [first = args.first_moment, second = args.second_moment,
                decay = decoupled ? 0 : group.weight_decay,
                shrink = decoupled ? 1 - group.learning_rate * group.weight_decay : 1,
                step_size = group.learning_rate / cohort.bias_correction1,
                correction = 1 / cohort.root_bias_correction2, beta2 = scalars.beta2,
                rest1 = scalars.one_minus_beta1, rest2 = scalars.one_minus_beta2,
                epsilon = scalars.epsilon](Index i, float weight, float gradient) {
          const float decayed = gradient + decay * weight;
          const float mean = first[i] + rest1 * (decayed - first[i]);
          const float square = beta2 * second[i] + rest2 * decayed * decayed;
          first[i] = mean;
          second[i] = square;
          return weight * shrink - step_size * mean / (std::sqrt(square) * correction + epsilon);
        };
      });
}

double sum_of_squares(const float* values, Index count) {
  constexpr Index kWidth = 16;
  double lanes[kWidth] = {};
  for_each_block(count, [&](Index first, auto width) {
#pragma omp simd
    for (int i = 0; i < width(); ++i) {
      lanes[i] += static_cast<double>(values[first + i]) * values[first + i];
    }
  });
  return std::accumulate(lanes, lanes + kWidth, 0.0);
}

}  // namespace

void run(const Context& context, const core::SliceSquares& args) {
  const core::ParameterSlice* slices = args.slices;
  const float* gradients = args.gradients;
  double* sums = args.sums;
  parallel_for(context, args.slice_count, core::kSliceElements, [=](Range range) {
    for (Index i = range.begin; i < range.end; ++i) {
      sums[i] = sum_of_squares(gradients + slices[i].offset, slices[i].count);
    }
  });
}

void run(const Context& /*context*/, const core::Sum& args) {
  const double* values = args.values;
  double* total = args.total;
  *total = std::accumulate(values, values + args.count, 0.0);
}

void run(const Context& context, const core::Update& args) {
  if (args.kind == core::OptimizerKind::sgd) {
    update_sgd(context, args);
  } else {
    update_adam(context, args);
  }
}

}  // namespace millrace::cpu
