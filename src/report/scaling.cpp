#include "report/scaling.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <millrace/report.hpp>

#include "support/table.hpp"
#include "support/text.hpp"

namespace millrace {
namespace report {
namespace {

constexpr std::int64_t kCourseParts = 6;

std::string share_text(double share) {
  return fmt::format("{:.1f}%", std::abs(share) < 0.0005 ? 0 : 100 * share);  // Never "-0.0%".
}

std::string efficiency_tables(const Scaling& scaling, std::int64_t rows) {
  std::vector<std::vector<std::string>> times{
      {"replicas", "steps", "mean step", "samples/s", "efficiency"}};
  std::vector<std::vector<std::string>> losses{{"replicas", "lost"}};
  for (const LossPart& part : kLossParts) {
    losses[0].emplace_back(part.title);
  }
  for (const ScalingRun& run : scaling.runs) {
    times.push_back({std::to_string(run.replicas), std::to_string(run.step_times.size()),
                     fmt::format("{} +- {:.1f}%", support::seconds_text(run.step_seconds.value),
                                 100 * run.step_seconds.noise / run.step_seconds.value),
                     fmt::format("{:.1f}", rows_per_second(run, rows)),
                     share_text(run.efficiency.value)});
    if (run.replicas > 1) {
      times.back().back() += fmt::format(" +- {:.1f}", 100 * run.efficiency.noise);
      losses.push_back({std::to_string(run.replicas), share_text(1 - run.efficiency.value)});
      for (const LossPart& part : kLossParts) {
        losses.back().push_back(share_text(run.loss.*part.share));
      }
    }
  }
  return support::table_text(times) + (losses.size() > 1 ? "\n" + support::table_text(losses) : "");
}

std::string reading_text(const std::optional<double>& value, const char* unit) {
  return value ? fmt::format("{:.0f}{}", *value, unit) : "unavailable";
}

std::string flow_text(const std::optional<double>& rate) {
  return rate ? support::format_bytes(std::llround(*rate)) + "/s" : "unavailable";
}

std::string sensor_tables(const ScalingRun& run) {
  std::vector<std::vector<std::string>> health{
      {"device", "busy in a step", "mean clock", "lowest clock", "hottest", "throttled"}};
  std::vector<std::vector<std::string>> traffic{
      {"device", "PCIe in", "from host", "from peers", "PCIe out", "to host", "to peers"}};
  for (const ScalingDevice& device : run.devices) {
    const GpuReadings& readings = device.readings;
    const std::string calm = readings.throttled_share ? "no" : "unavailable";
    health.push_back(
        {device.name, support::seconds_text(device.busy_seconds),
         reading_text(readings.mean_clock_mhz, " MHz"),
         reading_text(readings.lowest_clock_mhz, " MHz"),
         reading_text(readings.highest_celsius, " C"),
         readings.throttle_reasons.empty() ? calm : support::joined(readings.throttle_reasons)});
    traffic.push_back({device.name, flow_text(readings.pcie_received),
                       flow_text(device.with_host.received), flow_text(device.with_peers.received),
                       flow_text(readings.pcie_sent), flow_text(device.with_host.sent),
                       flow_text(device.with_peers.sent)});
  }
  std::string text = support::table_text(health) + "\n" + support::table_text(traffic);
  const auto unread = std::find_if(run.devices.begin(), run.devices.end(), [](const auto& device) {
    return !device.readings.problem.empty();
  });
  if (unread != run.devices.end()) {
    text += fmt::format("{} has no readings: {}\n", unread->name, unread->readings.problem);
  }
  return text;
}

std::string course_table(const ScalingRun& run) {
  const std::int64_t steps = std::ssize(run.step_times);
  const std::int64_t parts = std::min(steps, kCourseParts);
  std::vector<std::string> means;
  for (std::int64_t part = 0; part < parts; ++part) {
    const auto first = run.step_times.begin() + part * steps / parts;
    const auto end = run.step_times.begin() + (part + 1) * steps / parts;
    means.push_back(
        support::seconds_text(std::accumulate(first, end, 0.0) / static_cast<double>(end - first)));
  }
  std::string epochs = run.epoch_starts.empty() ? "none was reached" : "too few steps between them";
  if (run.epoch_cost) {
    epochs = fmt::format("{}, costing {:.2f} +- {:.2f} ms each", run.epoch_starts.size(),
                         1e3 * run.epoch_cost->value, 1e3 * run.epoch_cost->noise);
  }
  return support::table_text(
      {{"step over time", support::joined(means)},
       {"drift", run.drift ? fmt::format("{:+.1f}% +- {:.1f} from the first third to the last",
                                         100 * run.drift->value, 100 * run.drift->noise)
                           : "too few steps"},
       {"epoch boundaries", epochs}});
}

}  // namespace
}  // namespace report

std::string scaling_text(const Scaling& scaling, std::int64_t rows, const TextOptions& options) {
  const ScalingRun& last = scaling.runs.back();
  std::vector<std::string> sentences;
  sentences.reserve(scaling.findings.size());
  for (const ScalingFinding& finding : scaling.findings) {
    sentences.push_back(finding.text);
  }
  if (sentences.empty()) {
    sentences.emplace_back("Nothing stands out.");
  }
  return fmt::format("{}\nwith {}:\n{}\n{}\n{}", report::efficiency_tables(scaling, rows),
                     support::counted(last.replicas, "replica"), report::sensor_tables(last),
                     report::course_table(last), support::bullets_text(sentences, options.columns));
}

}  // namespace millrace
