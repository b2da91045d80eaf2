#pragma once

// One device under measurement: its sizes, its clock and its ceilings.

#include <optional>

#include "bench/registry.hpp"
#include "core/device.hpp"
#include "nn/layers/layers.hpp"

namespace millrace::bench {

enum class Start : std::uint8_t {
  /// Behind a large copy, which empties the caches and hides the time that the host takes to
  /// launch.
  cold,
  idle,
};

class Target {
 public:
  Target(core::Device& device, Registry& registry);

  [[nodiscard]] core::Device& device() const { return device_; }
  [[nodiscard]] Registry& registry() const { return registry_; }
  [[nodiscard]] bool tiny() const { return registry_.settings().tiny; }
  [[nodiscard]] Precision precision() const { return precision_; }
  [[nodiscard]] std::int64_t rows() const { return tiny() ? 2 : registry_.settings().rows; }
  [[nodiscard]] int image_size() const;
  /// The size that suits this device.
  [[nodiscard]] std::int64_t choose(std::int64_t tiny_size, std::int64_t cpu,
                                    std::int64_t gpu) const;

  /// ResNet-50's tensor that has this side at 224 pixels, or a tiny likeness of it.
  [[nodiscard]] core::ImageShape activation(std::int64_t side, std::int64_t channels) const;
  /// How a plan stores the images, and the first convolution as it then runs.
  [[nodiscard]] nn::ImageLayout image_layout() const;
  [[nodiscard]] core::ConvShape stem() const;

  /// Registers "DEVICE/FAMILY/PRECISION/NAME".
  void add(const std::string& family, const std::string& name, std::function<Measurement()> body);

  /// Samples the time of what `enqueue` puts on the stream, with this device's events.
  [[nodiscard]] std::vector<double> time(core::Stream& stream, const std::function<void()>& enqueue,
                                         Start start = Start::cold);

  /// Both are measured when first needed, so any filter gets them.
  [[nodiscard]] const Measurement& large_copy();
  [[nodiscard]] const Measurement& large_gemm();

 private:
  void evict(core::Stream& stream);

  core::Device& device_;
  Registry& registry_;
  Precision precision_;
  core::Memory eviction_;
  std::optional<Measurement> large_copy_;
  std::optional<Measurement> large_gemm_;
};

/// "32x56x56x64".
[[nodiscard]] std::string shape_text(const core::ImageShape& shape);

}  // namespace millrace::bench
