#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "backend/cuda/autotune_cache.hpp"
#include "backend/cuda/context.hpp"
#include "backend/cuda/inventory.hpp"
#include "backend/cuda/watchdog.hpp"
#include "core/device.hpp"

namespace millrace::cuda {

class ConvPlans;

class CudaDevice final : public core::Device, private Watchdog::Subject {
 public:
  CudaDevice(Gpu gpu, DeviceOptions options, std::shared_ptr<Watchdog> watchdog);
  ~CudaDevice() override;

  /// Throws InvalidArgument for a device of another kind.
  static CudaDevice& of(core::Device& device);

  [[nodiscard]] const DeviceInfo& info() const override { return gpu_.info; }
  [[nodiscard]] core::Traits traits() const override {
    return {.graphs = true, .needs_warm_up = true, .reserved_bytes = 512 << 20};
  }
  [[nodiscard]] std::int64_t free_bytes() override;
  void check_residence(const std::string& name, const TensorView& view) override;
  [[nodiscard]] core::Memory allocate(std::int64_t bytes) override;
  [[nodiscard]] core::Memory allocate_pinned(std::int64_t bytes) override;
  [[nodiscard]] std::unique_ptr<core::Stream> create_stream(core::StreamRole role) override;
  [[nodiscard]] std::unique_ptr<core::Event> create_event(core::EventKind kind) override;
  [[nodiscard]] std::unique_ptr<core::Ops> create_ops(core::Stream& stream,
                                                      const core::OpsOptions& options) override;
  void connect(core::Device& peer) override;
  [[nodiscard]] std::unique_ptr<core::Collective> create_collective(
      std::span<core::Device* const> ranks) override;
  [[nodiscard]] std::unique_ptr<core::Collective> join_collective(
      std::span<core::Device* const> ranks, core::Peers& peers) override;

  [[nodiscard]] const Gpu& gpu() const { return gpu_; }
  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] const DeviceOptions& options() const { return options_; }
  [[nodiscard]] Watchdog& watchdog() const { return *watchdog_; }
  void warn(const std::string& message) const;

  /// From now on others wait for this GPU, so the watchdog looks out for its faults.
  void start_watching();
  /// A GPU whose direct link with this one failed the check in `connect`; empty if there is none.
  [[nodiscard]] const std::string& corrupting_peer() const { return corrupting_peer_; }
  /// Keeps count of the streams that exist, and warns once if they outnumber the hardware queues.
  void count_streams(int change);

  /// Shared by all of the device's Ops. cuDNN starts on the first call.
  [[nodiscard]] ConvPlans& conv_plans();

  /// What timing has chosen, here or in an earlier run that had the same file.
  [[nodiscard]] AutotuneCache& choices(const std::string& path) {
    return choices_.try_emplace(path, path, [this](const std::string& text) { warn(text); })
        .first->second;
  }

  /// What a collective on this GPU must wait for, since NCCL may deadlock if two overlap.
  struct LastCollective {
    std::unique_ptr<core::Event> event;
    void* stream = nullptr;  ///< Where the event was last recorded, if it was.
  };
  [[nodiscard]] LastCollective& last_collective() { return last_collective_; }

 private:
  void inspect(double seconds) override;

  Gpu gpu_;
  DeviceOptions options_;
  Context context_;
  std::shared_ptr<Watchdog> watchdog_;
  std::unique_ptr<core::Event> probe_;  ///< Never recorded: asking about it reveals a fault.
  std::atomic<int> streams_ = 0;
  std::atomic<bool> warned_of_queues_ = false;
  std::string corrupting_peer_;
  std::unique_ptr<ConvPlans> conv_plans_;
  std::map<std::string, AutotuneCache> choices_;
  std::set<int> connected_;
  LastCollective last_collective_;
};

}  // namespace millrace::cuda
