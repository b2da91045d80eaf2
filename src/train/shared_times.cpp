#include "train/shared_times.hpp"

#include <algorithm>
#include <cmath>

namespace millrace::training {
namespace {

constexpr std::size_t kAlignmentRounds = 16;
/// Two quartz clocks that are each within 50 parts in a million.
constexpr double kDrift = 1e-4;

std::vector<std::vector<double>> gather_doubles(const Processes& processes,
                                                const std::vector<double>& own) {
  std::vector<std::vector<double>> all;
  for (const std::string& bytes : processes.all_gather(
           {reinterpret_cast<const char*>(own.data()), own.size() * sizeof(double)})) {
    bytes.copy(reinterpret_cast<char*>(all.emplace_back(bytes.size() / sizeof(double)).data()),
               bytes.size());
  }
  return all;
}

}  // namespace

double SharedTimes::error_at(double time) const {
  return error + kDrift * (aligned_at - time);
}

SharedTimes share_times(const Processes& processes, const std::vector<double>& own,
                        const std::function<double()>& now) {
  SharedTimes shared{gather_doubles(processes, own), {0}};
  if (processes.size() == 1) {
    return shared;
  }
  std::vector<double> readings{now()};
  while (readings.size() <= kAlignmentRounds) {
    static_cast<void>(processes.all_gather(""));
    readings.push_back(now());
  }
  const std::vector<std::vector<double>> all = gather_doubles(processes, readings);
  for (std::size_t rank = 1; rank < all.size(); ++rank) {
    double least = -HUGE_VAL;
    double most = HUGE_VAL;
    for (std::size_t round = 0; round < kAlignmentRounds; ++round) {
      least = std::max(least, all[0][round] - all[rank][round + 1]);
      most = std::min(most, all[0][round + 1] - all[rank][round]);
    }
    shared.offsets.push_back((least + most) / 2);
    shared.error = std::max(shared.error, std::abs(most - least) / 2);
  }
  shared.aligned_at = all[0].back();
  return shared;
}

}  // namespace millrace::training
