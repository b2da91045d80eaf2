#include <millrace/placement.hpp>

#include <algorithm>
#include <set>

#include "plan/schedule/built_in.hpp"
#include "support/text.hpp"
#include "support/values.hpp"

namespace millrace {
namespace {

using support::counted;

/// A replica's devices, and the replicas in this process.
struct Division {
  int stages = 1;
  int replicas = 1;
  int processes = 1;  ///< That share a replica.

  [[nodiscard]] int devices() const {
    return static_cast<int>(
        std::min(std::int64_t{stages} * replicas / processes, support::kMaxCount));
  }
};

/// For processes that have fewer devices than a replica has stages. Each gives as many as divide
/// evenly, but no fewer than `least`.
Division spread_stages(int stages, int least, int available, const PlacementOptions& options) {
  const int processes = options.processes.size();
  for (int each = available; each >= least; --each) {
    if (stages % each != 0 || processes % (stages / each) != 0) {
      continue;
    }
    const int replicas = processes / (stages / each);
    if (options.replicas > 1 && options.replicas != replicas) {
      support::fail("{} processes with {} each make {} of {}; leave --replicas out", processes,
                    counted(each, "device"), counted(replicas, "replica"),
                    counted(stages, "stage"));
    }
    if (each < available) {
      support::tell(options.device_options.on_warning,
                    "replicas of {} use only {} of each process's {} devices",
                    counted(stages, "stage"), each, available);
    }
    return {stages, 1, stages / each};
  }
  support::fail(
      "{0} processes with {1} each cannot be divided into replicas of {2} stages; start a multiple "
      "of {2} with one device each, or put the stages into one process with --devices (a name may "
      "repeat)",
      processes, counted(available, "device"), stages);
}

Division divide_listed_devices(int count, int stages, int replicas) {
  if (stages > 0 && replicas > 0 && std::int64_t{stages} * replicas != count) {
    support::fail(
        "{} of {} take {}, but --devices lists {}; list that many, or leave --replicas out",
        counted(replicas, "replica"), counted(stages, "stage"),
        counted(std::int64_t{stages} * replicas, "device"), count);
  }
  if (stages > 0 && count % stages != 0) {
    support::fail(
        "--devices lists {}, which cannot be divided into replicas of {}; list a multiple of {}"
        " (a name may repeat)",
        counted(count, "device"), counted(stages, "stage"), stages);
  }
  if (replicas > 0 && count % replicas != 0) {
    support::fail("--devices lists {}, which cannot be divided among {}; list a multiple of {}",
                  counted(count, "device"), counted(replicas, "replica"), replicas);
  }
  stages = stages > 0 ? stages : (replicas > 0 ? count / replicas : 1);
  return {stages, count / stages};
}

int replicas_of_spare_devices(const Model& model, const PlanOptions& plan, int stages,
                              int available, const PlacementOptions& options) {
  const int micro_batches =
      plan.custom_schedule ? plan.custom_schedule->micro_batches : plan.micro_batches;
  // A replica's only micro-batch may share a run, but under kBatchNormRows the exchanges dominate.
  PlanOptions large = plan;
  large.batch = micro_batches > 1 ? std::max(plan.batch, kBatchNormRows) : kBatchNormRows;
  const std::int64_t floor = micro_batch_floor(model, large);
  const std::int64_t rows = floor * std::max(micro_batches, 1);
  const std::int64_t most = std::max<std::int64_t>(plan.batch / rows, options.allowed_replicas) /
                            options.processes.size();
  const int possible = std::max(available / stages, 1);
  const auto replicas = static_cast<int>(std::clamp<std::int64_t>(most, 1, possible));
  const WarningHandler& on_warning = options.device_options.on_warning;
  if (replicas < possible) {
    support::tell(
        on_warning,
        "only {} of the {} devices are used, because a replica needs {}{}; --batch {} would use {}",
        stages * replicas, available, counted(rows, "row"), floor > 1 ? " for batch norm" : "",
        rows * possible * options.processes.size(), stages * possible);
  } else if (available > stages * replicas) {
    support::tell(on_warning, "replicas of {} use only {} of the {} devices",
                  counted(stages, "stage"), stages * replicas, available);
  }
  return replicas;
}

Devices open_for_members(std::int64_t width, int cores, const PlacementOptions& options) {
  const DeviceOptions& opening = options.device_options;
  std::string list = options.devices;
  if (list.empty()) {
    const std::vector<std::string> names =
        support::split_list(default_devices(0, opening.on_warning));
    const std::int64_t available =
        names.front().starts_with("cpu") ? cores / std::max(opening.threads, 1) : std::ssize(names);
    const std::int64_t members = std::clamp<std::int64_t>(available / width, 1, options.members);
    list = default_devices(static_cast<int>(std::min(members * width, support::kMaxCount)));
  }
  Devices devices = open_devices(list, opening);
  if (devices.size() / width > options.members) {
    support::tell(opening.on_warning, "the members use only {} of the {} devices",
                  width * options.members, devices.size());
  }
  return devices;
}

Precision best_precision(Precision preferred, const std::vector<DeviceInfo>& devices) {
  for (const Precision precision : {preferred, Precision::bf16}) {
    if (std::all_of(devices.begin(), devices.end(), [&](const DeviceInfo& device) {
          return std::count(device.precisions.begin(), device.precisions.end(), precision) > 0;
        })) {
      return precision;
    }
  }
  return Precision::fp32;
}

}  // namespace

int stages_asked(const PlanOptions& options) {
  if (options.stages == 0 && options.custom_schedule) {
    return static_cast<int>(options.custom_schedule->devices.size());
  }
  if (options.stages > 0 || options.split_before.empty()) {
    return options.stages;
  }
  return static_cast<int>(options.split_before.size()) /
             planning::chunks_of(options.schedule, options.chunks) +
         1;
}

Placement place(const Model& model, PlanOptions plan, const PlacementOptions& options) {
  const Processes& processes = options.processes;
  std::vector<DeviceInfo> candidates = list_devices();
  Placement placement{.cores = std::min(candidates.back().threads, processes.cores())};
  Division division{std::max(stages_asked(plan), 1), std::max(options.replicas, 1)};
  if (options.members > 0) {
    placement.devices = open_for_members(division.devices(), placement.cores, options);
  } else if (!options.devices.empty()) {
    placement.devices = processes.open_devices(options.devices, options.device_options);
    const int listed = placement.devices->size();
    division = processes.size() > 1 && listed < division.stages
                   ? spread_stages(division.stages, listed, listed, options)
                   : divide_listed_devices(listed, stages_asked(plan), options.replicas);
  } else {
    const std::vector<std::string> names =
        support::split_list(processes.default_devices(0, options.device_options.on_warning));
    std::erase_if(candidates, [&](const DeviceInfo& device) {
      return std::find(names.begin(), names.end(), device.name) == names.end();
    });
    const auto available = static_cast<int>(names.size());
    if (processes.size() > 1 && candidates.front().gpu >= 0 && available < division.stages) {
      division = spread_stages(division.stages, 1, available, options);
    } else if (options.replicas == 0 && !plan.inference_only) {
      division.replicas =
          replicas_of_spare_devices(model, plan, division.stages, available, options);
    }
    if (options.open) {
      placement.devices = processes.open_devices(processes.default_devices(division.devices()),
                                                 options.device_options);
    }
  }
  plan.stages = division.stages;
  plan.replicas = division.replicas * processes.size() / division.processes;
  if (options.open || processes.size() > 1) {
    plan.processes_per_replica = division.processes;
  }
  plan.precision = options.precision.value_or(best_precision(
      options.preferred_precision, placement.devices ? placement.infos() : candidates));
  placement.plan = std::move(plan);
  return placement;
}

std::vector<DeviceInfo> Placement::infos() const {
  std::vector<DeviceInfo> all;
  for (int i = 0; devices && i < devices->size(); ++i) {
    all.push_back(devices->info(i));
  }
  return all;
}

bool Placement::shares_hardware() const {
  std::set<std::string> names;
  std::int64_t threads = 0;
  for (const DeviceInfo& device : infos()) {
    threads += device.threads;
    if (!names.insert(device.name).second) {
      return true;
    }
  }
  return threads > cores;
}

Devices Placement::devices_to_profile(DeviceOptions options) const {
  if (devices) {
    return *devices;
  }
  const int planned = Division{plan.stages, plan.replicas}.devices();
  const std::vector<std::string> names = support::split_list(default_devices());
  if (!names.front().starts_with("cpu")) {
    return open_devices(default_devices(std::min(planned, static_cast<int>(names.size()))),
                        options);
  }
  // Each gets the threads that it would get in training. Two show the link between them.
  if (options.threads == 0) {
    options.threads = std::max(cores / planned, 1);
  }
  return open_devices(default_devices(std::min(planned, cores >= 2 * options.threads ? 2 : 1)),
                      options);
}

}  // namespace millrace
