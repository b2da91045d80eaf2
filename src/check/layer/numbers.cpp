// Whether the numbers are right: gradients against finite differences, and one device or precision
// against another.

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "check/layer/subject.hpp"
#include "core/random.hpp"
#include "support/text.hpp"

namespace millrace::training {
namespace {

/// Relative to a tensor's magnitude. Large steps drown rounding, and small ones avoid kinks.
constexpr std::array kSteps{0x1p-7, 0x1p-10, 0x1p-13};

double magnitude_of(std::span<const float> values) {
  double sum = 0;
  for (const double value : values) {
    sum += value * value;
  }
  return std::sqrt(sum / static_cast<double>(values.size()));
}

/// All of a small tensor, else its two ends and a random choice between them.
std::set<std::size_t> probed_elements(std::size_t count, const CheckOptions& options) {
  std::set<std::size_t> elements{0, count - 1};
  for (std::uint64_t draw = 0; elements.size() < std::min<std::size_t>(count, options.probes);
       ++draw) {
    elements.insert(core::random_bits(options.seed, draw) % count);
  }
  return elements;
}

struct Slope {
  double value = 0;
  double noise = 0;  ///< What rounding the outputs may have contributed.
};

/// Differentiates the sum of the outputs, each weighted by its gradient.
class Differences {
 public:
  explicit Differences(Subject& subject)
      : subject_(subject),
        start_(subject.staged({}, subject.whole_frame())),
        outputs_(outputs()),
        weights_(subject.specimen().is_loss
                     ? std::vector<float>(outputs_.size(), kCheckedLossWeight)
                     : numbers_of(*start_.find(Part::output_gradient))) {}

  void check(const PassCall& call, const Cell& gradient) {
    const Part part = gradient.part == Part::input_gradient ? Part::input : Part::parameter;
    const std::span<float> values =
        start_.cells[start_.find(part, gradient.index) - start_.cells.data()].value.values<float>();
    const std::vector<float> given = numbers_of(gradient);
    const double scale = magnitude_of(values) > 0 ? magnitude_of(values) : 1;
    const double typical = magnitude_of(given);
    for (const std::size_t i : probed_elements(given.size(), subject_.specimen().options)) {
      const double slack = subject_.tolerance() * (std::abs(given[i]) + typical);
      if (const std::optional<double> found = contradiction(values[i], scale, given[i], slack)) {
        subject_.reject(
            call, fmt::format("gives {:.5g} for element {} of {}, but finite differences give "
                              "{:.5g}; {}",
                              given[i], i, gradient.name, *found, advice(part)));
      }
    }
  }

 private:
  std::vector<float> outputs() {
    const Part part = subject_.specimen().is_loss ? Part::scores : Part::output;
    return numbers_of(*subject_.run({}, start_).find(part));
  }

  [[nodiscard]] const char* advice(Part part) const {
    return subject_.specimen().is_loss
               ? "write the derivative of the row's own loss, times pass.weight"
           : part == Part::input
               ? "write the derivative of forward, times output_gradient"
               : "add the derivative of forward, times output_gradient, summed over the rows";
  }

  Slope slope(float& value, double step) {
    const float original = value;
    value = static_cast<float>(original + step);
    const double taken = static_cast<double>(value) - original;
    const std::vector<float> moved = outputs();
    value = original;
    double change = 0;
    double squares = 0;
    for (std::size_t i = 0; i < moved.size(); ++i) {
      if (moved[i] != outputs_[i]) {
        change += weights_[i] * (static_cast<double>(moved[i]) - outputs_[i]);
        squares += std::pow(static_cast<double>(weights_[i]) * moved[i], 2);
      }
    }
    constexpr double kRounding = 2 * std::numeric_limits<float>::epsilon();
    return {change / taken, kRounding * std::sqrt(squares) / std::abs(taken)};
  }

  /// The slope, unless at some step `given` lies between those on the two sides. At a kink, such as
  /// a ReLU's, those differ.
  std::optional<double> contradiction(float& value, double scale, double given, double slack) {
    std::optional<double> central;
    for (const double step : kSteps) {
      const Slope left = slope(value, -step * scale);
      const Slope right = slope(value, step * scale);
      const double allowed = (std::abs(left.value - right.value) + left.noise + right.noise) / 2;
      const double mean = (left.value + right.value) / 2;
      if (std::isfinite(mean) && std::abs(given - mean) <= allowed + slack) {
        return std::nullopt;
      }
      central = central && std::isfinite(*central) ? *central : mean;
    }
    return central;
  }

  Subject& subject_;
  Frame start_;
  std::vector<float> outputs_;
  std::vector<float> weights_;
};

bool holds_result(const Subject& subject, const PassCall& call, const Cell& cell) {
  const Use use = subject.use(call, cell);
  return (use == Use::overwritten || use == Use::updated) && cell.part != Part::saved;
}

bool same_correct_counts(const Tensor& scores, const Tensor& expected) {
  for (std::size_t word = 1; word < scores.values<std::int32_t>().size(); word += 2) {
    if (scores.values<std::int32_t>()[word] != expected.values<std::int32_t>()[word]) {
      return false;
    }
  }
  return true;
}

}  // namespace

void check_gradients(Subject& subject) {
  const Frame trained = subject.trained(subject.whole_frame());
  Differences differences(subject);
  for (const PassCall& call : subject.training_calls()) {
    for (const Cell& cell : trained.cells) {
      if (holds_result(subject, call, cell) &&
          (cell.part == Part::input_gradient || cell.part == Part::parameter_gradient)) {
        differences.check(call, cell);
      }
    }
  }
}

void check_agreement(Subject& subject, Subject& reference) {
  std::vector<PassCall> calls = subject.training_calls();
  calls.push_back({.mode = Mode::evaluate});
  Frame own = subject.whole_frame();
  Frame expected = reference.whole_frame();
  for (const PassCall& call : calls) {
    own = subject.stage_and_run(call, own);
    expected = reference.stage_and_run(call, expected);
    for (std::size_t i = 0; i < own.cells.size(); ++i) {
      const Cell& cell = own.cells[i];
      if (!holds_result(subject, call, cell)) {
        continue;
      }
      if (!nearly_equal(numbers_of(cell), numbers_of(expected.cells[i]), subject.tolerance()) ||
          (cell.part == Part::scores &&
           !same_correct_counts(cell.value, expected.cells[i].value))) {
        subject.reject(call, fmt::format("differs in {} from the same pass on {} by more than {}; "
                                         "make both compute the same, and sum in float",
                                         cell.name, reference.place(), subject.tolerance()));
      }
    }
  }
}

}  // namespace millrace::training
