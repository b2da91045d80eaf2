#include "bench/registry.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>

#include <fmt/core.h>

#include "support/statistics.hpp"

namespace millrace::bench {
namespace {

constexpr std::size_t kLeastSamples = 3;
constexpr std::size_t kMostSamples = 1001;
constexpr std::size_t kSamplesToJudge = 9;
constexpr double kSamplingSeconds = 2;
constexpr double kSmallNoise = 0.01;

/// Half the width of the median's 95% interval, over the median. By the binomial distribution, that
/// interval reaches about sqrt(n) samples to either side.
double noise_of(std::vector<double> seconds) {
  std::ranges::sort(seconds);
  const std::size_t middle = seconds.size() / 2;
  const auto reach =
      std::min(static_cast<std::size_t>(std::sqrt(seconds.size())), (seconds.size() - 1) / 2);
  return (seconds[middle + reach] - seconds[middle - reach]) / (2 * seconds[middle]);
}

}  // namespace

double Measurement::rate() const {
  return amount / support::median(seconds);
}

Registry::~Registry() {
  benchmark::ClearRegisteredBenchmarks();
}

void Registry::add(const std::string& name, std::function<Measurement()> body) {
  const auto run = [this, name, measure = std::move(body)](benchmark::State& state) {
    try {
      report(state, measure());
    } catch (const std::exception& error) {
      failed_ = true;
      state.SkipWithError(error.what());
      fmt::print(stderr, "error: {}: {}\n", name, error.what());
    }
  };
  // Left to choose the iterations, Google Benchmark would repeat the set-up and the check as well.
  // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): Google Benchmark owns it.
  benchmark::RegisterBenchmark(name.c_str(), run)
      ->UseManualTime()
      ->Unit(benchmark::kMicrosecond)
      ->Iterations(1);
}

std::vector<double> Registry::sample(const std::function<double()>& once) const {
  std::vector<double> seconds;
  double spent = 0;
  do {
    spent += host_seconds([&] { seconds.push_back(once()); });
  } while (!settings_.tiny && seconds.size() < kMostSamples &&
           (seconds.size() < kLeastSamples ||
            (spent < kSamplingSeconds &&
             (seconds.size() < kSamplesToJudge || noise_of(seconds) > kSmallNoise))));
  return seconds;
}

void Registry::report(benchmark::State& state, const Measurement& measured) const {
  const double median = support::median(measured.seconds);
  while (state.KeepRunning()) {
    state.SetIterationTime(median);
  }
  benchmark::UserCounters& counters = state.counters;
  counters.insert(measured.more.begin(), measured.more.end());
  if (measured.unit == Unit::items) {
    counters["us each"] = 1e6 / measured.rate();
  } else if (measured.unit == Unit::flops) {
    counters["GFLOP/s"] = measured.rate() / 1e9;
  } else {
    counters["GB/s"] = measured.rate() / 1e9;
    counters["bytes"] = measured.amount;
  }
  if (measured.ceiling > 0) {
    counters["% of ceiling"] = 100 * measured.rate() / measured.ceiling;
  }
  const auto [least, most] = std::minmax_element(measured.seconds.begin(), measured.seconds.end());
  counters["% spread"] = 100 * (*most - *least) / median;
  counters["% noise"] = 100 * noise_of(measured.seconds);
  counters["samples"] = static_cast<double>(measured.seconds.size());
  if (settings_.tiny) {
    state.SetLabel(settings_.simulated ? "simulated" : "tiny");
  } else if (measured.ceiling > 0 && measured.rate() > measured.ceiling) {
    state.SetLabel("suspect: above its ceiling");
  }
}

double host_seconds(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace millrace::bench
