#pragma once

#include <memory>
#include <set>
#include <string>

#include "backend/cuda/context.hpp"
#include "backend/cuda/inventory.hpp"
#include "core/device.hpp"

namespace millrace::cuda {

class ConvPlans;

class CudaDevice final : public core::Device {
 public:
  CudaDevice(Gpu gpu, DeviceOptions options);
  ~CudaDevice() override;

  /// Throws InvalidArgument for a device of another kind.
  static CudaDevice& of(core::Device& device);

  [[nodiscard]] const DeviceInfo& info() const override { return gpu_.info; }
  [[nodiscard]] core::Traits traits() const override {
    return {.graphs = true, .needs_warm_up = true};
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
  void warn(const std::string& message) const;

  /// Shared by all of the device's Ops. cuDNN starts on the first call.
  [[nodiscard]] ConvPlans& conv_plans();

  /// What a collective on this GPU must wait for, since NCCL may deadlock if two overlap.
  struct LastCollective {
    std::unique_ptr<core::Event> event;
    void* stream = nullptr;  ///< Where the event was last recorded, if it was.
  };
  [[nodiscard]] LastCollective& last_collective() { return last_collective_; }

 private:
  Gpu gpu_;
  DeviceOptions options_;
  Context context_;
  std::unique_ptr<ConvPlans> conv_plans_;
  std::set<int> connected_;
  LastCollective last_collective_;
};

}  // namespace millrace::cuda
