#pragma once

// Where the benchmarks meet Google Benchmark: names, samples and counters.

#include <benchmark/benchmark.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace millrace::bench {

struct Settings {
  std::string devices;    ///< Empty: the GPUs, else two CPU devices.
  int threads = 1;        ///< Of each CPU device.
  std::string precision;  ///< Empty: bf16 where the device has it, else fp32.
  std::int64_t rows = 32;
  int image_size = 0;  ///< 0: the device's own default.
  bool tiny = false;   ///< Sizes that exercise the code and measure nothing.
  bool simulated = false;
  /// The user's own shapes, as typed. With any, nothing else runs but the ceilings.
  std::vector<std::vector<int>> convolutions;
  std::vector<std::vector<int>> linears;
  std::vector<std::vector<int>> norms;

  [[nodiscard]] bool has_own_shapes() const {
    return !convolutions.empty() || !linears.empty() || !norms.empty();
  }
};

enum class Unit : std::uint8_t { bytes, flops, items };

struct Measurement {
  std::vector<double> seconds;  ///< Of each sample.
  Unit unit = Unit::bytes;
  double amount = 0;   ///< In one sample.
  double ceiling = 0;  ///< The amount in a second that counts as 100%; 0 if there is none.
  std::map<std::string, double> more;  ///< Further counters.

  /// The amount in a second, at the median time.
  [[nodiscard]] double rate() const;
};

/// Owns the registered benchmarks.
class Registry {
 public:
  explicit Registry(Settings settings) : settings_(std::move(settings)) {}
  Registry(const Registry&) = delete;
  Registry& operator=(const Registry&) = delete;
  ~Registry();

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] bool failed() const { return failed_; }

  /// The body checks a result, throwing if that is wrong, and only then takes its samples.
  void add(const std::string& name, std::function<Measurement()> body);

  /// Collects the seconds that `once` returns, until their median is known to about 1%, or for 2 s.
  [[nodiscard]] std::vector<double> sample(const std::function<double()>& once) const;

 private:
  void report(benchmark::State& state, const Measurement& measured) const;

  Settings settings_;
  bool failed_ = false;
};

/// By the host's clock.
[[nodiscard]] double host_seconds(const std::function<void()>& work);

}  // namespace millrace::bench
