#include "measure/scaling_diagnosis.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "support/text.hpp"

namespace millrace::measuring {
namespace {

using Findings = std::vector<ScalingFinding>;

/// Shares of a step, or of a device's time, from which something is worth saying.
constexpr double kNotableLoss = 0.02;
constexpr double kNotableWait = 0.1;
constexpr double kNotableSlowness = 0.05;
constexpr double kNotableDrift = 0.05;
constexpr double kNotableNoise = 0.03;
/// NVML also counts PCIe's own headers and the driver's commands, in short windows.
constexpr double kTrafficFactor = 2;
constexpr double kTrafficFloor = 256 << 20;

constexpr const char* kDataRemedy =
    "Use more loader workers or a faster disk, or make a row cheaper to read.";
constexpr const char* kHostRemedy =
    "Leave a core free for the host's threads, and use fewer and larger micro-batches. On GPUs, "
    "keep CUDA graphs on or run a process for each replica.";

bool stands_out(const std::optional<Estimate>& estimate, double least) {
  return estimate && std::abs(estimate->value) >= std::max(least, 3 * estimate->noise);
}

/// "cuda:2 computes 1.31 times as long as cuda:0", for each device that is slower than another
/// with the same stages. `first` limits it to the first replica.
std::vector<std::string> slow_devices(const ScalingRun& run, double margin, bool first) {
  const std::size_t width = run.devices.size() / run.replicas;
  std::vector<std::string> slow;
  for (std::size_t entry = 0; entry < (first ? width : run.devices.size()); ++entry) {
    const ScalingDevice& device = run.devices[entry];
    const ScalingDevice* fastest = &device;
    for (std::size_t other = entry % width; other < run.devices.size(); other += width) {
      if (run.devices[other].busy_seconds < fastest->busy_seconds) {
        fastest = &run.devices[other];
      }
    }
    if (device.busy_seconds > (1 + margin) * fastest->busy_seconds) {
      slow.push_back(fmt::format("{} computes {:.2f} times as long as {}", device.name,
                                 device.busy_seconds / fastest->busy_seconds, fastest->name));
    }
  }
  return slow;
}

std::string slow_device_text(const ScalingRun& run) {
  const std::vector<std::string> slow = slow_devices(run, kNotableSlowness, false);
  if (slow.empty()) {
    return "waiting for the slowest replica, though no device is slow throughout. Look for other "
           "programs that interrupt the devices.";
  }
  return fmt::format(
      "waiting for a slow device: {}. Check its cooling, its power limit and what else runs on it.",
      support::join(slow));
}

void explain_loss(const ScalingRun& run, Findings& findings) {
  const ScalingLoss& loss = run.loss;
  const ScalingDevice& first = run.devices.front();
  std::vector<std::pair<double, ScalingFinding>> parts{
      {loss.all_reduce,
       {ScalingCause::all_reduce,
        fmt::format(
            "an all-reduce that no computation hides; {} sends {} to its peers in each "
            "step. Give each replica more rows, or use a faster link between the devices.",
            first.name,
            support::format_bytes(std::llround(first.with_peers.sent * run.step_seconds.value)))}},
      {loss.data, {ScalingCause::data, fmt::format("waiting for data. {}", kDataRemedy)}},
      {loss.host,
       {ScalingCause::host, fmt::format("waiting for the host to launch work. {}", kHostRemedy)}},
      {loss.transfer,
       {ScalingCause::transfer,
        "copies that take longer when the replicas share a link. Upload images as bytes, or spread "
        "the GPUs over more PCIe switches."}},
      {loss.slow_device, {ScalingCause::slow_device, slow_device_text(run)}},
      {loss.contention,
       {ScalingCause::contention,
        "devices that all slow each other down: each computes for longer than one does alone. "
        "Look at what they share: power and cooling, or cores and memory bandwidth."}}};
  std::stable_sort(parts.begin(), parts.end(),
                   [](const auto& a, const auto& b) { return a.first > b.first; });
  for (const auto& [share, finding] : parts) {
    if (share >= kNotableLoss) {
      findings.push_back({finding.cause, fmt::format("{:.1f}% of the step is lost to {}",
                                                     100 * share, finding.text)});
    }
  }
}

/// What already holds the first replica back does not show in the efficiency.
void explain_baseline(const ScalingRun& one, const ScalingRun& run, Findings& findings) {
  const double data = one.breakdown.waiting_for_data / one.step_seconds.value;
  if (data >= kNotableWait) {
    findings.push_back({ScalingCause::data,
                        fmt::format("One replica alone waits for data during {:.0f}% of a step. {}",
                                    100 * data, kDataRemedy)});
  }
  const double host = one.breakdown.waiting_for_host / one.step_seconds.value;
  if (host >= kNotableWait) {
    findings.push_back(
        {ScalingCause::host,
         fmt::format("One replica alone waits for the host during {:.0f}% of a step. {}",
                     100 * host, kHostRemedy)});
  }
  const std::vector<std::string> slow = slow_devices(run, kNotableWait, true);
  if (!slow.empty()) {
    findings.push_back(
        {ScalingCause::slow_device,
         fmt::format("The first replica has a slow device: {}. It is also the one that runs alone, "
                     "so the efficiency is too high; list another device first.",
                     support::join(slow))});
  }
}

void explain_throttling(const ScalingDevice& device, Findings& findings) {
  const GpuReadings& readings = device.readings;
  if (readings.throttle_reasons.empty()) {
    return;
  }
  std::string text = fmt::format("{} throttled in {:.0f}% of the samples, for {}", device.name,
                                 std::ceil(100 * readings.throttled_share.value_or(0)),
                                 support::join(readings.throttle_reasons));
  if (readings.lowest_clock_mhz) {
    text += fmt::format("; its clock fell to {:.0f} MHz", *readings.lowest_clock_mhz);
  }
  if (readings.highest_celsius) {
    text += fmt::format("; it reached {:.0f} C", *readings.highest_celsius);
  }
  findings.push_back({ScalingCause::throttling,
                      text + ". Check its cooling and its power limit: every replica waits for "
                             "the slowest."});
}

void explain_traffic(const ScalingDevice& device, Findings& findings) {
  const auto compare = [&](const char* verb, std::optional<double> measured, double explained) {
    if (measured > kTrafficFactor * explained + kTrafficFloor) {
      findings.push_back(
          {ScalingCause::unexplained_traffic,
           fmt::format("{} {} {}/s over PCIe, and training explains at most {}/s. Look for another "
                       "process or a display on it.",
                       device.name, verb, support::format_bytes(std::llround(*measured)),
                       support::format_bytes(std::llround(explained)))});
    }
  };
  compare("receives", device.readings.pcie_received,
          device.with_host.received + device.with_peers.received);
  compare("sends", device.readings.pcie_sent, device.with_host.sent + device.with_peers.sent);
}

void explain_course(const ScalingRun& run, Findings& findings) {
  if (stands_out(run.epoch_cost, 0)) {
    const double share = run.epoch_cost->value * static_cast<double>(run.epoch_starts.size()) /
                         (run.step_seconds.value * static_cast<double>(run.step_times.size()));
    if (share >= kNotableLoss) {
      findings.push_back(
          {ScalingCause::epoch_boundaries,
           fmt::format("The first step of an epoch takes {:.1f} ms longer than the others, which "
                       "is {:.1f}% of the run. Look for work that the data set repeats each epoch.",
                       1e3 * run.epoch_cost->value, 100 * share)});
    }
  }
  if (stands_out(run.drift, kNotableDrift)) {
    const bool slower = run.drift->value > 0;
    findings.push_back(
        {ScalingCause::drift,
         fmt::format("Steps became {:.0f}% {} from the first third of the run to the last. {}",
                     100 * std::abs(run.drift->value), slower ? "longer" : "shorter",
                     slower ? "Look for a device that heats up, or another program that started."
                            : "Warm up for longer.")});
  }
  if (run.efficiency.noise >= kNotableNoise) {
    findings.push_back({ScalingCause::noise,
                        fmt::format("The efficiency is uncertain by {:.1f} points, and so are "
                                    "its parts. Measure for longer, on a quiet machine.",
                                    100 * run.efficiency.noise)});
  }
}

}  // namespace

std::vector<ScalingFinding> diagnose_scaling(const ScalingRun& one, const ScalingRun& run) {
  Findings findings;
  explain_loss(run, findings);
  explain_baseline(one, run, findings);
  std::set<std::string> seen;
  for (const ScalingDevice& device : run.devices) {
    if (seen.insert(device.name).second) {
      explain_throttling(device, findings);
      explain_traffic(device, findings);
    }
  }
  explain_course(run, findings);
  return findings;
}

}  // namespace millrace::measuring
