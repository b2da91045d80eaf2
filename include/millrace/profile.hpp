#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <millrace/device.hpp>
#include <millrace/model.hpp>
#include <millrace/optimizer.hpp>

namespace millrace {

namespace planning {
struct ProfileData;
}

/// A copy takes `latency` seconds plus its bytes over `bandwidth`, in bytes per second.
struct Link {
  double latency = 0;
  double bandwidth = 0;
};

struct ProfileOptions {
  /// The micro-batch sizes to measure. Others are interpolated.
  std::vector<std::int64_t> rows{};
  Precision precision = Precision::fp32;
  Optimizer optimizer{};
  int repeats = 3;  ///< Each time is the median of at least this many; quick passes get more.
};

/// How long layers and copies take on some devices. A plan with more devices than the profile uses
/// them again in turn, so one GPU's profile can plan for many. Immutable and cheap to copy.
class Profile {
 public:
  /// Times each layer's three passes, the optimizer and each link, with device events. The whole
  /// model must fit one device at these sizes. Waits.
  [[nodiscard]] static Profile measure(const Model& model, const Devices& devices,
                                       const ProfileOptions& options);
  /// An estimate for any model from the data sheet of one of `gpu_names()`. Figures may follow the
  /// name or take its place, as in "h100,memory=2000": `fp32`, `tf32` and `bf16` in TFLOP/s;
  /// `memory`, `link` and `host` in GB/s; and `size` in GiB.
  [[nodiscard]] static Profile of_gpu(const std::string& name);
  [[nodiscard]] static std::vector<std::string> gpu_names();
  /// Throws DataError if the file is damaged or comes from a newer release.
  [[nodiscard]] static Profile load(const std::string& path);
  /// Writes a measured profile as JSON, replacing the file atomically.
  void save(const std::string& path) const;

  /// With this link between any two devices of one host.
  [[nodiscard]] Profile with_link(const Link& link) const;
  /// With the bandwidth between the devices of one host multiplied by `factor`.
  [[nodiscard]] Profile with_link_scaled(double factor) const;
  /// With `devices_per_host` devices in each host, and this link between hosts.
  [[nodiscard]] Profile with_network(const Link& link, int devices_per_host) const;

  /// Where the times come from, in words.
  [[nodiscard]] const std::string& source() const;
  /// The speeds that predictions in this precision rest on, as a sentence.
  [[nodiscard]] std::string speeds(Precision precision) const;
  /// Those that it can predict: the one that was measured, or all that the named GPU has.
  [[nodiscard]] std::vector<Precision> precisions() const;
  /// Between two entries of the device list, or kHostDevice.
  [[nodiscard]] Link link(int from, int to) const;

  /// For the library's own use.
  explicit Profile(std::shared_ptr<const planning::ProfileData> data) : data_(std::move(data)) {}
  [[nodiscard]] const planning::ProfileData& data() const { return *data_; }

 private:
  std::shared_ptr<const planning::ProfileData> data_;
};

/// Times copies from one entry of the list to another, or from or to kHostDevice. Waits.
[[nodiscard]] Link measure_link(const Devices& devices, int from, int to);

}  // namespace millrace
