#include "measure/scaling_account.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

namespace millrace::measuring {
namespace {

constexpr std::size_t kNoiseBlocks = 10;
constexpr std::size_t kStepsForDrift = 12;

void add_scaled(const Breakdown& from, double factor, Breakdown& to) {
  for (const auto part :
       {&Breakdown::forward, &Breakdown::backward, &Breakdown::optimizer,
        &Breakdown::exposed_transfer, &Breakdown::exposed_all_reduce, &Breakdown::waiting_for_data,
        &Breakdown::waiting_for_host, &Breakdown::bubble}) {
    to.*part += factor * from.*part;
  }
}

double mean_of(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

double deviation_of(std::span<const double> values) {
  const double mean = mean_of(values);
  double squares = 0;
  for (const double value : values) {
    squares += (value - mean) * (value - mean);
  }
  return values.size() < 2 ? 0 : std::sqrt(squares / static_cast<double>(values.size() - 1));
}

/// Neighbouring steps are not independent, so the error comes from the means of a few long blocks.
Estimate estimate_mean(std::span<const double> values) {
  std::vector<double> means(std::min(values.size(), kNoiseBlocks));
  for (std::size_t block = 0; block < means.size(); ++block) {
    const std::size_t first = block * values.size() / means.size();
    means[block] =
        mean_of(values.subspan(first, (block + 1) * values.size() / means.size() - first));
  }
  return {mean_of(values), deviation_of(means) / std::sqrt(static_cast<double>(means.size()))};
}

Estimate ratio_of(Estimate above, Estimate below) {
  const double ratio = above.value / below.value;
  return {ratio, ratio * std::hypot(above.noise / above.value, below.noise / below.value)};
}

std::optional<Estimate> drift_of(std::span<const double> times) {
  if (times.size() < kStepsForDrift) {
    return std::nullopt;
  }
  const std::size_t third = times.size() / 3;
  const Estimate ratio =
      ratio_of(estimate_mean(times.last(third)), estimate_mean(times.first(third)));
  return Estimate{ratio.value - 1, ratio.noise};
}

std::optional<Estimate> epoch_cost_of(const ScalingRun& run) {
  std::vector<double> starts;
  std::vector<double> others;
  for (std::int64_t step = 0; step < std::ssize(run.step_times); ++step) {
    const bool start = std::binary_search(run.epoch_starts.begin(), run.epoch_starts.end(), step);
    (start ? starts : others).push_back(run.step_times[step]);
  }
  if (starts.empty() || others.size() < 2) {
    return std::nullopt;
  }
  // A boundary that was seen once or twice varies at least as much as any other step.
  const double deviation = std::max(deviation_of(starts), deviation_of(others));
  return Estimate{mean_of(starts) - mean_of(others),
                  std::hypot(deviation / std::sqrt(static_cast<double>(starts.size())),
                             estimate_mean(others).noise)};
}

}  // namespace

ScalingAccount::ScalingAccount(const std::vector<std::string>& devices, int replicas, bool sharded)
    : sums_{.replicas = replicas}, laps_of_ring_(sharded ? 1 : 2) {
  for (const std::string& name : devices) {
    sums_.devices.push_back({.name = name});
  }
}

// Whatever delays one replica shows as a bubble on the others, which says nothing of the cause. So
// a step is explained by the replica with the smallest bubble: the one that was waited for.
void ScalingAccount::add(const Timeline& step, bool starts_epoch) {
  const std::size_t width = sums_.devices.size() / sums_.replicas;
  std::vector<Breakdown> replicas(sums_.replicas);
  for (std::size_t device = 0; device < sums_.devices.size(); ++device) {
    add_scaled(step.devices[device], 1 / static_cast<double>(width), replicas[device / width]);
    sums_.devices[device].busy_seconds += step.devices[device].busy();
  }
  const auto by_bubble = [](const Breakdown& a, const Breakdown& b) { return a.bubble < b.bubble; };
  add_scaled(*std::min_element(replicas.begin(), replicas.end(), by_bubble), 1, sums_.breakdown);
  for (const Span& span : step.spans) {
    add_traffic(span);
  }
  if (starts_epoch) {
    sums_.epoch_starts.push_back(steps());
  }
  sums_.step_times.push_back(step.step_seconds);
  seconds_ += step.step_seconds;
}

void ScalingAccount::add_traffic(const Span& span) {
  if (span.computes()) {
    return;
  }
  const auto name = [&](int entry) {
    return entry == kHostDevice ? "" : sums_.devices[entry].name;
  };
  const std::string from = name(span.from);
  const std::string to = name(span.to);
  auto bytes = static_cast<double>(span.bytes);
  if (span.activity == Activity::all_reduce) {
    bytes *= laps_of_ring_ * (sums_.replicas - 1.0) / sums_.replicas;
  } else if (from == to) {
    return;
  }
  for (ScalingDevice& device : sums_.devices) {
    Traffic& traffic = from.empty() || to.empty() ? device.with_host : device.with_peers;
    traffic.sent += device.name == from ? bytes : 0;
    traffic.received += device.name == to ? bytes : 0;
  }
}

ScalingRun ScalingAccount::run() const {
  ScalingRun run = sums_;
  run.breakdown = {};
  add_scaled(sums_.breakdown, 1 / static_cast<double>(steps()), run.breakdown);
  for (ScalingDevice& device : run.devices) {
    device.busy_seconds /= static_cast<double>(steps());
    for (Traffic* traffic : {&device.with_host, &device.with_peers}) {
      *traffic = {traffic->received / seconds_, traffic->sent / seconds_};
    }
  }
  run.step_seconds = estimate_mean(run.step_times);
  run.drift = drift_of(run.step_times);
  run.epoch_cost = epoch_cost_of(run);
  return run;
}

void compare_with_one(const ScalingRun& one, ScalingRun& run) {
  if (run.replicas == 1) {
    run.efficiency = {1, 0};
    return;
  }
  run.efficiency = ratio_of(one.step_seconds, run.step_seconds);

  const std::size_t width = one.devices.size();
  std::vector<double> busy(run.replicas, 0);
  for (std::size_t device = 0; device < run.devices.size(); ++device) {
    busy[device / width] += run.devices[device].busy_seconds / static_cast<double>(width);
  }
  // Only a change that every replica shows is common to them. A pipeline's own bubble follows it.
  const Breakdown& before = one.breakdown;
  const Breakdown& after = run.breakdown;
  const auto extremes = std::minmax_element(busy.begin(), busy.end());
  const double common = std::clamp(before.busy(), *extremes.first, *extremes.second);
  const double computing = before.busy() + before.bubble;
  const double contention = (common / before.busy() - 1) * computing;

  const double step = run.step_seconds.value;
  run.loss = {.all_reduce = (after.exposed_all_reduce - before.exposed_all_reduce) / step,
              .data = (after.waiting_for_data - before.waiting_for_data) / step,
              .host = (after.waiting_for_host - before.waiting_for_host) / step,
              .transfer = (after.exposed_transfer - before.exposed_transfer) / step,
              .slow_device = (after.busy() + after.bubble - computing - contention) / step,
              .contention = contention / step};
}

}  // namespace millrace::measuring
