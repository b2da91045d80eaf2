#pragma once

// Which devices a plan runs on, and so how many replicas it has and in which precision.

#include <optional>
#include <string>
#include <vector>

#include <millrace/plan.hpp>
#include <millrace/processes.hpp>

namespace millrace {

struct PlacementOptions {
  /// This process's list, as for open_devices. Empty takes its GPUs, else the CPU. If there are
  /// several processes, and each has fewer GPUs or listed devices than a replica has stages, then a
  /// replica spans processes.
  std::string devices{};
  /// In this process. With 0, the devices that the stages leave over become replicas. Those of a
  /// default list do so only while each micro-batch keeps `micro_batch_floor` rows.
  int replicas = 0;
  int members = 0;  ///< Of an Ensemble, which get devices of their own as far as those go.
  std::optional<Precision> precision{};
  /// Without `precision`: this if all the devices have it, else bf16 if they do, else fp32.
  Precision preferred_precision = Precision::bf16;
  /// So many replicas, over all processes, are allowed whatever the floor says, as a resumed run
  /// needs.
  int allowed_replicas = 1;
  bool open = true;  ///< If false, a default list is only counted, and no device is opened.
  DeviceOptions device_options{};
  Processes processes{};
};

struct Placement {
  PlanOptions plan{};  ///< With `stages`, `replicas`, their processes and `precision` filled in.
  std::optional<Devices> devices{};
  int cores = 1;  ///< That this process may use.

  /// Of each open device.
  [[nodiscard]] std::vector<DeviceInfo> infos() const;
  /// Whether entries share a GPU or cores, so that they cannot all work at once.
  [[nodiscard]] bool shares_hardware() const;
  /// The open devices, or else as few of this machine's as can be profiled in their place.
  [[nodiscard]] Devices devices_to_profile(DeviceOptions options = {}) const;
};

/// Divides devices into replicas of the stages that `plan` asks for, and opens them. Its `replicas`
/// and `precision` are ignored. Throws InvalidArgument if a list does not divide.
[[nodiscard]] Placement place(const Model& model, PlanOptions plan,
                              const PlacementOptions& options = {});

/// The devices in a replica that the options ask for, by number, by cuts or by a schedule of the
/// caller's. 0 if they leave it open.
[[nodiscard]] int stages_asked(const PlanOptions& options);

}  // namespace millrace
