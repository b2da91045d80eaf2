#include <millrace/monitor.hpp>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "backend/cuda/sensor.hpp"
#include "backend/device_list.hpp"

namespace millrace {
namespace backend {
namespace {

constexpr std::chrono::milliseconds kPauseBetweenSamples(60);

}  // namespace

/// Statistics of one reading, over the samples that had it.
struct Series {
  std::optional<double> lowest;
  std::optional<double> highest;
  double sum = 0;
  double count = 0;

  void add(std::optional<double> value) {
    if (value) {
      lowest = std::min(*value, lowest.value_or(*value));
      highest = std::max(*value, highest.value_or(*value));
      sum += *value;
      ++count;
    }
  }
  [[nodiscard]] std::optional<double> mean() const {
    return count > 0 ? std::optional(sum / count) : std::nullopt;
  }
};

/// Each GPU has a thread, because a sample blocks: one thread would visit eight too rarely.
class Sampler {
 public:
  explicit Sampler(const std::string& device) {
    const DeviceList parsed = parse_device_list(device);
    if (parsed.kind != DeviceKind::cuda) {
      problem_ = "it is not a GPU";
      return;
    }
    try {
      sensor_ = cuda::open_sensor(parsed.ordinals.front());
    } catch (const DeviceError& error) {
      problem_ = error.what();
      return;
    }
    thread_ = std::jthread([this](const std::stop_token& stop) { sample_until(stop); });
  }

  void request_stop() { thread_.request_stop(); }

  GpuReadings readings() {
    thread_ = {};
    return {.problem = problem_,
            .mean_clock_mhz = clock_.mean(),
            .lowest_clock_mhz = working_clock_.lowest,
            .highest_celsius = celsius_.highest,
            .throttled_share = throttled_.mean(),
            .throttle_reasons = {reasons_.begin(), reasons_.end()},
            .pcie_received = received_.mean(),
            .pcie_sent = sent_.mean()};
  }

 private:
  void sample_until(const std::stop_token& stop) {
    std::mutex mutex;
    std::condition_variable_any stopped;
    std::unique_lock lock(mutex);
    do {
      add(sensor_());
    } while (
        !stopped.wait_for(lock, stop, kPauseBetweenSamples, [&] { return stop.stop_requested(); }));
  }

  void add(const cuda::SensorSample& sample) {
    clock_.add(sample.clock_mhz);
    working_clock_.add(sample.idle ? std::nullopt : sample.clock_mhz);
    celsius_.add(sample.celsius);
    received_.add(sample.pcie_received);
    sent_.add(sample.pcie_sent);
    if (sample.throttle_reasons) {
      throttled_.add(sample.throttle_reasons->empty() ? 0 : 1);
      reasons_.insert(sample.throttle_reasons->begin(), sample.throttle_reasons->end());
    }
  }

  std::string problem_;
  cuda::Sensor sensor_;
  Series clock_;  ///< Only the thread touches the series and the reasons until it is joined.
  Series working_clock_;
  Series celsius_;
  Series throttled_;
  Series received_;
  Series sent_;
  std::set<std::string> reasons_;
  std::jthread thread_;
};

}  // namespace backend

GpuMonitor::GpuMonitor(const Devices& devices) {
  std::map<std::string, std::shared_ptr<backend::Sampler>> by_name;
  for (int entry = 0; entry < devices.size(); ++entry) {
    const std::string& name = devices.info(entry).name;
    if (!by_name.contains(name)) {
      by_name[name] = std::make_shared<backend::Sampler>(name);
    }
    samplers_.push_back(by_name[name]);
  }
}

GpuMonitor::GpuMonitor(GpuMonitor&& other) noexcept = default;
GpuMonitor& GpuMonitor::operator=(GpuMonitor&& other) noexcept = default;
GpuMonitor::~GpuMonitor() = default;

std::vector<GpuReadings> GpuMonitor::stop() {
  for (const auto& sampler : samplers_) {
    sampler->request_stop();
  }
  std::vector<GpuReadings> readings;
  readings.reserve(samplers_.size());
  for (const auto& sampler : samplers_) {
    readings.push_back(sampler->readings());
  }
  return readings;
}

}  // namespace millrace
