#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <millrace/profile.hpp>

#include "plan/predict/work.hpp"

namespace millrace::planning {

/// Seconds, by nn::PassKind.
using PassSeconds = std::array<double, 3>;

struct DeviceProfile {
  std::string description;
  /// By rows, then by node of the fused network. Empty for a roofline.
  std::map<std::int64_t, std::vector<PassSeconds>> layers;
  double memory_bandwidth = 0;  ///< Bytes read plus bytes written, per second.
  double update_bandwidth = 0;  ///< The same rate within the optimizer's kernel.
  double launch = 0;            ///< The host's seconds for one command.
  Link upload;
  Link download;
  /// To the next entry of the list, and back from it. The last repeats the one before it, and a
  /// device that was profiled alone has its link to the host.
  Link forward;
  Link backward;
  Link local;                        ///< Within the device.
  std::int64_t plannable_bytes = 0;  ///< Of a GPU's memory. 0 if it is unknown, or the host's.
};

/// What a plan leaves of a GPU's memory for the driver, cuDNN, cuBLAS, NCCL and graphs. It is an
/// allowance, not a measurement.
constexpr std::int64_t kReservedGpuBytes = std::int64_t{3} << 30;

/// What a plan may use of a GPU's memory. It is at least 1, because 0 would mean no limit.
constexpr std::int64_t plannable_bytes(std::int64_t gpu_bytes) {
  return std::max<std::int64_t>(gpu_bytes - kReservedGpuBytes, 1);
}

struct Roofline {
  std::array<double, 3> flops{};  ///< Per second, by Precision. 0 where it is missing.
  double kernel_latency = 0;
};

struct ProfileData {
  std::string source;
  std::optional<Roofline> roofline;
  Precision precision = Precision::fp32;  ///< Only a measured profile has this, and `layers`.
  std::vector<std::string> layers;
  std::vector<DeviceProfile> devices;
  std::optional<Link> stated_link;
  double link_scale = 1;
  double uncertainty = 1;  ///< See Timeline.
  std::optional<Link> network;
  int devices_per_host = 0;

  [[nodiscard]] const DeviceProfile& device(int entry) const {
    return devices[entry % devices.size()];
  }
  [[nodiscard]] bool on_different_hosts(int one, int other) const {
    return network && one / devices_per_host != other / devices_per_host;
  }
};

/// A line for each node that tells it from a node of another name, shape or arithmetic.
std::vector<std::string> layer_identities(const nn::Network& network);

/// Throws InvalidArgument unless the profile can speak for this network in this precision.
void require_profile_fits(const Profile& profile, const nn::Network& network, Precision precision);

/// How long an entry of the device list takes for one instruction of a stage's code.
double instruction_seconds(const ProfileData& profile, int device, const nn::Network& network,
                           const StageCode& code, const Instruction& instruction, std::int64_t rows,
                           Precision precision);

/// What the optimizer reads and writes for each parameter.
double update_bytes_per_parameter(int optimizer_states, Precision precision);

}  // namespace millrace::planning
