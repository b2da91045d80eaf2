#include <algorithm>
#include <map>

#include "backend/cpu/collective.hpp"
#include "backend/cpu/cpu.hpp"
#include "backend/cpu/host.hpp"
#include "backend/cpu/joint_collective.hpp"
#include "backend/cpu/ops.hpp"
#include "kernels/cpu/blas.hpp"
#include "kernels/cpu/team.hpp"
#include "support/text.hpp"

namespace millrace::cpu {
namespace {

constexpr int kMaxDevices = 1024;

class Device final : public core::Device {
 public:
  /// Compute threads are bound to `cores` unless that is empty.
  Device(DeviceInfo info, std::vector<int> cores)
      : info_(std::move(info)), cores_(std::move(cores)) {}

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  [[nodiscard]] core::Traits traits() const override { return {.host_memory = true}; }
  std::int64_t free_bytes() override { return host_memory().free; }

  core::Memory allocate(std::int64_t bytes) override { return allocate_host(bytes); }
  core::Memory allocate_pinned(std::int64_t bytes) override { return allocate_host(bytes); }

  /// Copies and collectives are never bound, so that they can take whichever core is idle.
  std::unique_ptr<core::Stream> create_stream(core::StreamRole role) override {
    return std::make_unique<Stream>(
        info_.name, role == core::StreamRole::compute ? cores_ : std::vector<int>{});
  }

  std::unique_ptr<core::Event> create_event(core::EventKind /*kind*/) override {
    return std::make_unique<Event>();
  }

  std::unique_ptr<core::Ops> create_ops(core::Stream& stream,
                                        const core::OpsOptions& options) override {
    if (options.precision != Precision::fp32) {
      support::fail("{} computes in fp32 only, not in {}; use fp32, or a GPU", info_.name,
                    to_string(options.precision));
    }
    return make_ops(dynamic_cast<Stream&>(stream), options.workspace, info_.threads, cores_);
  }

  void connect(core::Device& peer) override { require_cpu(peer); }

  std::unique_ptr<core::Collective> create_collective(
      std::span<core::Device* const> ranks) override {
    if (ranks.size() < 2) {
      support::fail("a collective over {} ranks has nothing to sum; give two or more",
                    ranks.size());
    }
    for (core::Device* rank : ranks) {
      require_cpu(*rank);
    }
    return std::make_unique<Collective>(ranks.size());
  }

  std::unique_ptr<core::Collective> join_collective(std::span<core::Device* const> ranks,
                                                    core::Peers& peers) override {
    for (core::Device* rank : ranks) {
      require_cpu(*rank);
    }
    return make_joint_collective(static_cast<int>(ranks.size()), peers);
  }

 private:
  void require_cpu(core::Device& other) const {
    if (dynamic_cast<Device*>(&other) == nullptr) {
      support::fail("{} cannot work with {}; use devices of one kind", info_.name,
                    other.info().name);
    }
  }

  DeviceInfo info_;
  std::vector<int> cores_;
  SingleThreadedBlas blas_;
};

void check_request(const std::vector<int>& ordinals, const DeviceOptions& options) {
  for (const int ordinal : ordinals) {
    if (ordinal < 0 || ordinal >= kMaxDevices) {
      support::fail("there is no device cpu:{}; use cpu:0 to cpu:{}", ordinal, kMaxDevices - 1);
    }
  }
  if (options.threads < 0 || options.threads > kMaxThreads) {
    support::fail("a CPU device cannot have {} threads; give 1 to {}, or 0 to divide the cores",
                  options.threads, kMaxThreads);
  }
}

/// The cores of the device with this place among the open ones. They wrap around when too few.
std::vector<int> own_cores(int place, int threads) {
  const std::vector<int> allowed = allowed_cores();
  std::vector<int> cores(threads);
  for (int thread = 0; thread < threads; ++thread) {
    cores[thread] = allowed[(place * threads + thread) % allowed.size()];
  }
  return cores;
}

}  // namespace

int usable_cores(const core::Locality& locality) {
  const int allowed = static_cast<int>(allowed_cores().size()) / locality.cores.count;
  const std::optional<int> quota = quota_cores();
  return std::max(1, quota ? std::min(allowed, *quota / locality.host.count) : allowed);
}

DeviceInfo describe() {
  return {.name = "cpu:0",
          .description = processor_name(),
          .total_bytes = host_memory().total,
          .threads = std::min(usable_cores({}), kMaxThreads),
          .precisions = {Precision::fp32}};
}

std::vector<std::shared_ptr<core::Device>> open(const std::vector<int>& ordinals,
                                                const DeviceOptions& options,
                                                const core::Locality& locality) {
  check_request(ordinals, options);
  if (const std::string warning = blas_warning(); !warning.empty() && options.on_warning) {
    options.on_warning(warning);
  }
  std::map<int, std::shared_ptr<core::Device>> devices;
  for (const int ordinal : ordinals) {
    devices[ordinal] = nullptr;
  }
  DeviceInfo info = describe();
  const int share = usable_cores(locality) / std::max(1, static_cast<int>(devices.size()));
  info.threads = options.threads > 0 ? options.threads : std::clamp(share, 1, kMaxThreads);
  int place = locality.cores.index * static_cast<int>(devices.size());
  for (auto& [ordinal, device] : devices) {
    info.name = fmt::format("cpu:{}", ordinal);
    device = std::make_shared<Device>(
        info, options.pin_threads ? own_cores(place++, info.threads) : std::vector<int>{});
  }
  std::vector<std::shared_ptr<core::Device>> entries;
  entries.reserve(ordinals.size());
  for (const int ordinal : ordinals) {
    entries.push_back(devices[ordinal]);
  }
  return entries;
}

}  // namespace millrace::cpu
