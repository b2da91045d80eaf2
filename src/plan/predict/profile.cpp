#include "plan/predict/profile.hpp"

#include <algorithm>
#include <cmath>

#include <millrace/timeline.hpp>

#include "support/table.hpp"
#include "support/text.hpp"

namespace millrace {
namespace {

using planning::DeviceProfile;
using planning::ProfileData;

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

Profile Profile::with_link_scaled(double factor) const {
  const bool valid = factor >= 1e-6 && factor <= 1e6;
  if (!valid) {
    support::fail("a link cannot be scaled by {}; give a factor from 1e-6 to 1e6", factor);
  }
  auto data = std::make_shared<ProfileData>(*data_);
  data->link_scale *= factor;
  return Profile(data);
}

std::string Profile::speeds(Precision precision) const {
  const auto text = [](const Link& link) {
    return fmt::format("{:.4g} GB/s after {}", link.bandwidth / 1e9,
                       support::seconds_text(link.latency));
  };
  const std::optional<planning::Roofline>& roofline = data_->roofline;
  const std::optional<Link>& network = data_->network;
  return fmt::format("{}, memory at {:.4g} GB/s, {} between devices, {} from the host{}",
                     roofline ? fmt::format("{} at {:.4g} TFLOP/s", to_string(precision),
                                            roofline->flops[static_cast<int>(precision)] / 1e12)
                              : "each layer as measured",
                     data_->device(0).memory_bandwidth / 1e9, text(link(0, 1)),
                     text(link(kHostDevice, 0)),
                     network ? ", " + text(*network) + " between hosts" : "");
}

Profile Profile::with_link(const Link& link) const {
  require_link(link);
  auto data = std::make_shared<ProfileData>(*data_);
  data->stated_link = link;
  data->link_scale = 1;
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
  const Link own =
      data.stated_link.value_or(from < to ? data.device(from).forward : data.device(to).backward);
  return {own.latency, own.bandwidth * data.link_scale};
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
