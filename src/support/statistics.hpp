#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

namespace millrace::support {

inline double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

/// Whether positive samples, taken in pairs, show the first kind to be over 0.5% greater: by
/// Student's test on the ratios' logarithms, at 95%. A single pair must differ by a quarter.
inline bool clearly_greater(const std::vector<double>& first, const std::vector<double>& second) {
  constexpr std::array kStudent{12.71, 4.3, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23};
  const std::size_t pairs = std::min(first.size(), second.size());
  const auto count = static_cast<double>(pairs);
  double mean = 0;
  double squares = 0;
  for (std::size_t i = 0; i < pairs; ++i) {
    const double difference = std::log(first[i] / second[i]);
    mean += difference / count;
    squares += difference * difference / count;
  }
  if (pairs < 2) {
    return mean > std::log(1.25);
  }
  const double error = std::sqrt(std::max(squares - mean * mean, 0.0) / (count - 1));
  return mean > std::max(0.005, error * kStudent[std::min(pairs - 2, kStudent.size() - 1)]);
}

}  // namespace millrace::support
