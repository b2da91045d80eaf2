#include "plan/predict/profile.hpp"

#include <algorithm>
#include <cmath>

#include <millrace/timeline.hpp>

#include "support/text.hpp"

namespace millrace {
namespace {

using planning::DeviceProfile;
using planning::ProfileData;

/// Nominal dense peaks, in TFLOP/s and GB/s in one direction.
struct DataSheet {
  const char* name;
  const char* card;
  std::array<double, 3> teraflops;
  double memory;
  double peer;
  double host;
  std::int64_t gibibytes;  ///< That a program can see, rounded down.
};

constexpr std::array<DataSheet, 5> kDataSheets{{
    {"t4", "Tesla T4", {8.1, 0, 0}, 320, 16, 16, 14},
    {"a100", "A100 80 GB SXM", {19.5, 156, 312}, 2039, 300, 32, 79},
    {"rtx4090", "GeForce RTX 4090", {82.6, 82.6, 165}, 1008, 32, 32, 23},
    {"h100", "H100 SXM", {67, 495, 989}, 3350, 450, 64, 79},
    {"b200", "B200", {75, 1100, 2250}, 7700, 900, 64, 178},
}};

// Assumptions, not measurements.
constexpr double kShareOfPeakArithmetic = 0.6;
constexpr double kShareOfPeakBandwidth = 0.8;
constexpr double kKernelLatency = 3e-6;
constexpr double kCopyLatency = 8e-6;
constexpr double kLaunchSeconds = 5e-6;

void require_link(const Link& link) {
  const bool valid = link.latency >= 0 && std::isfinite(link.latency) && link.bandwidth >= 1;
  if (!valid) {
    support::fail("a link has a latency of {} s and {} bytes/s; give 0 or more, and 1 or more",
                  link.latency, link.bandwidth);
  }
}

/// Linear between the two nearest sizes, and in proportion past the largest.
double measured_seconds(const DeviceProfile& device, int node, nn::PassKind pass,
                        std::int64_t rows) {
  const auto seconds = [&](auto entry) { return entry->second[node][static_cast<int>(pass)]; };
  const auto above = device.layers.lower_bound(rows);
  if (above == device.layers.end() || above == device.layers.begin()) {
    const auto nearest = above == device.layers.end() ? std::prev(above) : above;
    const double ratio = static_cast<double>(rows) / static_cast<double>(nearest->first);
    // Below the smallest size some of the time does not shrink; assume half.
    return seconds(nearest) * (ratio >= 1 ? ratio : (1 + ratio) / 2);
  }
  const auto below = std::prev(above);
  return std::lerp(
      seconds(below), seconds(above),
      static_cast<double>(rows - below->first) / static_cast<double>(above->first - below->first));
}

}  // namespace

std::vector<std::string> Profile::gpu_names() {
  std::vector<std::string> names;
  names.reserve(kDataSheets.size());
  for (const DataSheet& sheet : kDataSheets) {
    names.emplace_back(sheet.name);
  }
  return names;
}

Profile Profile::of_gpu(const std::string& name) {
  const auto* sheet = std::find_if(kDataSheets.begin(), kDataSheets.end(),
                                   [&](const DataSheet& entry) { return name == entry.name; });
  if (sheet == kDataSheets.end()) {
    support::fail("there is no data sheet for the GPU '{}'; choose one of {}", name,
                  support::join(gpu_names()));
  }
  const auto reached = [](double peak) { return peak * 1e9 * kShareOfPeakBandwidth; };
  const Link host{kCopyLatency, reached(sheet->host)};
  const Link peer{kCopyLatency, reached(sheet->peer)};
  ProfileData data;
  data.source = fmt::format("an estimate from the data sheet of the {}", sheet->card);
  data.devices.push_back({.description = sheet->card,
                          .memory_bandwidth = reached(sheet->memory),
                          .update_bandwidth = reached(sheet->memory),
                          .launch = kLaunchSeconds,
                          .upload = host,
                          .download = host,
                          .forward = peer,
                          .backward = peer,
                          .local = {kCopyLatency, reached(sheet->memory) / 2},
                          .plannable_bytes = planning::plannable_bytes(sheet->gibibytes << 30)});
  planning::Roofline roofline{sheet->teraflops, kKernelLatency};
  for (double& flops : roofline.flops) {
    flops *= 1e12 * kShareOfPeakArithmetic;
  }
  data.roofline = roofline;
  return Profile(std::make_shared<ProfileData>(std::move(data)));
}

Profile Profile::with_link(const Link& link) const {
  require_link(link);
  auto data = std::make_shared<ProfileData>(*data_);
  data->stated_link = link;
  return Profile(data);
}

Profile Profile::with_network(const Link& link, int devices_per_host) const {
  require_link(link);
  if (devices_per_host < 1) {
    support::fail("a host with {} devices is not possible; give 1 or more", devices_per_host);
  }
  auto data = std::make_shared<ProfileData>(*data_);
  data->network = link;
  data->devices_per_host = devices_per_host;
  return Profile(data);
}

const std::string& Profile::source() const {
  return data_->source;
}

std::vector<Precision> Profile::precisions() const {
  const std::optional<planning::Roofline>& roofline = data_->roofline;
  if (!roofline) {
    return {data_->precision};
  }
  std::vector<Precision> all{Precision::fp32, Precision::tf32, Precision::bf16};
  std::erase_if(all, [&](Precision one) { return roofline->flops[static_cast<int>(one)] == 0; });
  return all;
}

Link Profile::link(int from, int to) const {
  const ProfileData& data = *data_;
  if (std::min(from, to) < kHostDevice || std::max(from, to) == kHostDevice) {
    support::fail("there is no link from {} to {}; name a device at one end or both", from, to);
  }
  if (from == kHostDevice || to == kHostDevice) {
    return from == kHostDevice ? data.device(to).upload : data.device(from).download;
  }
  if (from == to) {
    return data.device(from).local;
  }
  if (data.on_different_hosts(from, to)) {
    return data.network.value();
  }
  return data.stated_link.value_or(from < to ? data.device(from).forward
                                             : data.device(to).backward);
}

namespace planning {

std::vector<std::string> layer_identities(const nn::Network& network) {
  std::vector<std::string> identities;
  identities.reserve(network.nodes.size());
  for (const nn::Node& node : network.nodes) {
    identities.push_back(fmt::format("{} {} {}", node.name, to_string(node.shape()),
                                     node.layer ? stored_parameters(node) : 0));
  }
  return identities;
}

void require_profile_fits(const Profile& profile, const nn::Network& network, Precision precision) {
  const std::vector<Precision> known = profile.precisions();
  if (std::find(known.begin(), known.end(), precision) == known.end()) {
    support::fail("the profile ({}) has no times for {}; plan in {}", profile.source(),
                  to_string(precision), to_string(known.back()));
  }
  const std::vector<std::string>& measured = profile.data().layers;
  std::vector<std::string> wanted = layer_identities(network);
  // Folding an image does not make another model, and its size shows in the next layer.
  for (const int input : network.indices(nn::NodeKind::input)) {
    const nn::Node& node = network.nodes[input];
    if (input < std::ssize(measured) &&
        nn::positions_of(node.shape()) != nn::positions_of(node.field.shape)) {
      wanted[input] = measured[input];
    }
  }
  if (!profile.data().roofline && measured != wanted) {
    const auto [has, needs] =
        std::mismatch(measured.begin(), measured.end(), wanted.begin(), wanted.end());
    support::fail(
        "the profile is of another model: it has '{}' where this one has '{}' (name, shape, "
        "parameters); profile this model at this image size",
        has == measured.end() ? "nothing" : *has, needs == wanted.end() ? "nothing" : *needs);
  }
}

double instruction_seconds(const ProfileData& profile, int device, const nn::Network& network,
                           const StageCode& code, const Instruction& instruction, std::int64_t rows,
                           Precision precision) {
  const DeviceProfile& speeds = profile.device(device);
  if (!profile.roofline && instruction.kind != InstructionKind::sum) {
    const auto seconds = [&](int node) {
      return node == kNone ? 0 : measured_seconds(speeds, node, instruction.pass(), rows);
    };
    return instruction.share_of_pass() * (seconds(instruction.node) + seconds(instruction.inner));
  }
  const Work work = instruction_work(network, code, instruction, rows, precision);
  const double streaming = work.bytes / speeds.memory_bandwidth;
  if (!profile.roofline) {
    return streaming;
  }
  return profile.roofline->kernel_latency +
         std::max(streaming, work.flops / profile.roofline->flops[static_cast<int>(precision)]);
}

double update_bytes_per_parameter(int optimizer_states, Precision precision) {
  const int read_and_written = 2 + optimizer_states;
  return 2.0 * sizeof(float) * read_and_written + (precision == Precision::bf16 ? 2 : 0);
}

}  // namespace planning
}  // namespace millrace
