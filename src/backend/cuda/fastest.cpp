#include "backend/cuda/fastest.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace millrace::cuda {
namespace {

constexpr int kLeastRounds = 5;
constexpr int kMostRounds = 30;
// These three are fractions of a candidate's time.
constexpr double kSmallError = 0.005;
constexpr double kLeastGain = 0.02;
constexpr double kHopelessLoss = 0.25;
/// The best of ten equal candidates is often ahead by two standard errors, but rarely by four.
constexpr double kStandardErrors = 4;

struct Samples {
  std::vector<double> seconds;

  [[nodiscard]] double count() const { return static_cast<double>(seconds.size()); }
  [[nodiscard]] double least() const { return *std::min_element(seconds.begin(), seconds.end()); }
  [[nodiscard]] double mean() const {
    return std::accumulate(seconds.begin(), seconds.end(), 0.0) / count();
  }
  /// The standard error of the mean.
  [[nodiscard]] double standard_error() const {
    const double centre = mean();
    double squares = 0;
    for (const double sample : seconds) {
      squares += (sample - centre) * (sample - centre);
    }
    return std::sqrt(squares / (count() - 1) / count());
  }
};

}  // namespace

std::size_t choose_fastest(std::size_t count, const TimeRound& time_round) {
  std::vector<Samples> samples(count);
  std::vector<std::size_t> field(count);
  std::iota(field.begin(), field.end(), 0);
  std::size_t best = 0;
  for (int round = 1; round <= kMostRounds && field.size() > 1; ++round) {
    const std::vector<double> seconds = time_round(field);
    for (std::size_t place = 0; place < field.size(); ++place) {
      samples[field[place]].seconds.push_back(seconds[place]);
    }
    best = *std::min_element(field.begin(), field.end(), [&](std::size_t a, std::size_t b) {
      return samples[a].mean() < samples[b].mean();
    });
    std::erase_if(field, [&](std::size_t other) {
      return round > 1 && other != 0 &&
             samples[other].least() > (1 + kHopelessLoss) * samples[best].mean();
    });
    if (round >= kLeastRounds && std::all_of(field.begin(), field.end(), [&](std::size_t one) {
          return samples[one].standard_error() <= kSmallError * samples[one].mean();
        })) {
      break;
    }
  }
  if (best == 0) {
    return 0;
  }
  const double gain = samples[0].mean() - samples[best].mean();
  const double noise = std::hypot(samples[0].standard_error(), samples[best].standard_error());
  return gain > std::max(kLeastGain * samples[0].mean(), kStandardErrors * noise) ? best : 0;
}

}  // namespace millrace::cuda
