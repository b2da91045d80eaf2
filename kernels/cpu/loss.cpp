#include <algorithm>
#include <cmath>

#include "kernels/cpu/loops.hpp"

namespace millrace::cpu {
namespace {

/// One position's outputs.
struct Prediction {
  Index position = 0;  ///< Over all rows.
  const float* values = nullptr;
  float* gradient = nullptr;  ///< Optional.
  Index best = 0;             ///< The first largest value, if there are labels.
  double scale = 1;           ///< Of its row.
};

/// Scores each row by the mean over its positions of loss(Prediction).
template <typename Loss>
void score_rows(const Context& context, const core::LossOperands& args, Loss loss) {
  const auto* values = static_cast<const float*>(args.prediction);
  auto* gradient = static_cast<float*>(args.gradient);
  parallel_for(context, args.rows, args.positions * args.outputs, [=](Range rows) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      const double scale = args.row_scales != nullptr ? args.row_scales[row] : 1;
      double total = 0;
      std::int32_t correct = 0;
      for (Index p = row * args.positions; p < (row + 1) * args.positions; ++p) {
        Prediction prediction{p, values + p * args.outputs,
                              gradient == nullptr ? nullptr : gradient + p * args.outputs, 0,
                              scale};
        if (args.row_scales != nullptr && args.labels[p] == args.ignored_label) {
          std::fill_n(prediction.gradient, gradient == nullptr ? 0 : args.outputs, 0.0F);
          continue;
        }
        if (args.labels != nullptr) {
          prediction.best = std::max_element(prediction.values, prediction.values + args.outputs) -
                            prediction.values;
          correct += prediction.best == args.labels[p] ? 1 : 0;
        }
        total += scale * loss(prediction);
      }
      args.scores[row] = {static_cast<float>(total / static_cast<double>(args.positions)), correct};
    }
  });
}

}  // namespace

void run(const Context& context, const core::CrossEntropy& args) {
  const double weight = args.weight / static_cast<double>(args.positions);
  // The target is `even` for every class, and `hot` more for the label's.
  const double even = args.smoothing / static_cast<double>(args.outputs);
  const double hot = 1.0 - args.smoothing;
  score_rows(context, args, [=](const Prediction& prediction) {
    const Index label = args.labels[prediction.position];
    const float largest = prediction.values[prediction.best];
    double total = 0;
    for (Index i = 0; i < args.outputs; ++i) {
      const float term = std::exp(prediction.values[i] - largest);
      total += term;
      if (prediction.gradient != nullptr) {
        prediction.gradient[i] = term;
      }
    }
    if (prediction.gradient != nullptr) {
      const double factor = weight * prediction.scale / total;
      for (Index i = 0; i < args.outputs; ++i) {
        const double term = prediction.gradient[i];
        const double target = i == label ? hot + even : even;
        prediction.gradient[i] = static_cast<float>((term - target * total) * factor);
      }
    }
    const auto gap = [&](Index i) { return static_cast<double>(largest) - prediction.values[i]; };
    double loss = std::log(total) + hot * gap(label);
    for (Index i = 0; even > 0 && i < args.outputs; ++i) {
      loss += even * gap(i);
    }
    return loss;
  });
}

void run(const Context& context, const core::MeanSquaredError& args) {
  const auto outputs = static_cast<double>(args.outputs);
  const auto factor =
      static_cast<float>(2.0 * args.weight / (static_cast<double>(args.positions) * outputs));
  score_rows(context, args, [=](const Prediction& prediction) {
    const auto target = [&](Index i) {
      if (args.labels != nullptr) {
        return args.labels[prediction.position] == i ? 1.0F : 0.0F;
      }
      return args.targets[prediction.position * args.outputs + i];
    };
    double total = 0;
    for (Index i = 0; i < args.outputs; ++i) {
      const float error = prediction.values[i] - target(i);
      total += static_cast<double>(error) * error;
      if (prediction.gradient != nullptr) {
        prediction.gradient[i] = error * factor;
      }
    }
    return total / outputs;
  });
}

}  // namespace millrace::cpu
