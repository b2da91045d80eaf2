#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <thread>

#include "cli/job.hpp"
#include "cli/text.hpp"
#include "cli/values.hpp"

namespace millrace::cli {
namespace {

void divide_listed_devices(const Request& request, int count, Placement& placement) {
  const int stages = stages_of_cut(request);
  const int replicas = request.replicas;
  if (stages > 0 && replicas > 0 && std::int64_t{stages} * replicas != count) {
    refuse("{} of {} take {}, but --devices lists {}; list that many, or leave --replicas out",
           counted(replicas, "replica"), counted(stages, "stage"),
           counted(std::int64_t{stages} * replicas, "device"), count);
  }
  if (stages > 0 && count % stages != 0) {
    refuse(
        "--devices lists {}, which cannot be divided into replicas of {}; list a multiple of {}"
        " (a name may repeat)",
        counted(count, "device"), counted(stages, "stage"), stages);
  }
  if (replicas > 0 && count % replicas != 0) {
    refuse("--devices lists {}, which cannot be divided among {}; list a multiple of {}",
           counted(count, "device"), counted(replicas, "replica"), replicas);
  }
  placement.stages = stages > 0 ? stages : (replicas > 0 ? count / replicas : 1);
  placement.replicas = count / placement.stages;
}

/// The rows that a replica needs, so that its micro-batches are not smaller than they must be.
std::int64_t rows_of_a_replica(const Request& request, const Model& model) {
  const int count =
      request.custom_schedule ? request.custom_schedule->micro_batches : request.micro_batches;
  return micro_batch_floor(model, {.batch = kBatchNormRows}) * std::max(count, 1);
}

/// As many as get those rows, or as the run that is resumed had.
std::int64_t most_default_replicas(const Request& request, const Model& model) {
  const std::int64_t in_all = std::max<std::int64_t>(
      request.batch / rows_of_a_replica(request, model),
      request.resumed && request.resumed->batch == request.batch ? request.resumed->replicas : 1);
  return std::max<std::int64_t>(in_all / request.processes.size(), 1);
}

void divide_default_devices(const Request& request, Task task, const Model& model, int available,
                            Placement& placement, Console& console) {
  placement.stages = std::max(stages_of_cut(request), 1);
  // One replica does all the evaluating, so more would only take memory.
  if (request.replicas > 0 || task == Task::evaluate) {
    placement.replicas = std::max(request.replicas, 1);
    return;
  }
  const int possible = std::max(available / placement.stages, 1);
  placement.replicas =
      static_cast<int>(std::min<std::int64_t>(possible, most_default_replicas(request, model)));
  if (placement.replicas < possible) {
    const std::int64_t rows = rows_of_a_replica(request, model);
    console.warn(fmt::format(
        "only {} of the {} devices are used, because a replica needs {}{}; --batch {} would use {}",
        placement.stages * placement.replicas, available, counted(rows, "row"),
        micro_batch_floor(model, {}) > 1 ? " for batch norm" : "",
        rows * possible * request.processes.size(), placement.stages * possible));
  } else if (available > placement.stages * placement.replicas) {
    console.warn(fmt::format("replicas of {} use only {} of the {} devices",
                             counted(placement.stages, "stage"),
                             placement.stages * placement.replicas, available));
  }
}

/// By default each member gets GPUs or cores of its own, as far as they go.
void place_members(const Request& request, Placement& placement, Console& console) {
  placement.stages = std::max(stages_of_cut(request), 1);
  placement.replicas = std::max(request.replicas, 1);
  const std::int64_t width = std::int64_t{placement.stages} * placement.replicas;
  const DeviceOptions options = device_options(request, console);
  std::string list = request.devices;
  if (list.empty()) {
    const std::vector<std::string> names = split_list(default_devices(0, options.on_warning));
    const std::int64_t available = names.front().starts_with("cpu")
                                       ? placement.cores / std::max(request.threads, 1)
                                       : std::ssize(names);
    const std::int64_t groups = std::clamp<std::int64_t>(available / width, 1, request.ensemble);
    list = default_devices(static_cast<int>(std::min(groups * width, kMaxCount)));
  }
  placement.devices = open_devices(list, options);
  if (placement.devices->size() / width > request.ensemble) {
    console.warn(fmt::format("the members use only {} of the {} devices", width * request.ensemble,
                             placement.devices->size()));
  }
}

/// After a GPU's failure the library aborts and throws, but a broken driver can hang in either.
void end_within(double seconds, const std::string& cause) {
  std::thread([seconds, line = "millrace: " + cause] {
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
    Console().line(line);
    print_last_words();
    std::_Exit(1);
  }).detach();
}

/// That of the run that is resumed, or else bf16, as far as all the devices have it.
Precision default_precision(const Request& request, const std::vector<DeviceInfo>& devices) {
  const auto all_have = [&](Precision precision) {
    return std::all_of(devices.begin(), devices.end(), [&](const DeviceInfo& device) {
      return std::count(device.precisions.begin(), device.precisions.end(), precision) > 0;
    });
  };
  for (const Precision precision : {Precision::fp32, Precision::tf32}) {
    if (request.resumed && request.resumed->precision == to_string(precision) &&
        all_have(precision)) {
      return precision;
    }
  }
  return all_have(Precision::bf16) ? Precision::bf16 : Precision::fp32;
}

}  // namespace

DeviceOptions device_options(const Request& request, Console& console) {
  return {.threads = request.threads,
          .pin_threads = request.pin_threads,
          .peer_access = !request.no_peer_access,
          .on_warning = console.warning_handler(),
          .timeout_seconds = request.timeout,
          .on_failure = std::bind_front(end_within, request.timeout)};
}

int stages_of_cut(const Request& request) {
  if (request.stages == 0 && request.custom_schedule) {
    return static_cast<int>(request.custom_schedule->devices.size());
  }
  if (request.stages > 0 || request.split_before.empty()) {
    return request.stages;
  }
  return static_cast<int>(request.split_before.size()) / chunks_of(request) + 1;
}

int chunks_of(const Request& request) {
  const bool chunked = request.schedule == "interleaved" || request.schedule == "zb-v";
  return request.chunks > 0 ? request.chunks : (chunked ? 2 : 1);
}

Placement resolve_placement(const Request& request, Task task, const Model& model,
                            const std::optional<Profile>& profile, Console& console) {
  const DeviceOptions options = device_options(request, console);
  const bool elsewhere = task == Task::plan && profile;
  std::vector<DeviceInfo> candidates = list_devices();
  const Processes& processes = request.processes;
  Placement placement{.cores = std::min(candidates.back().threads, processes.cores())};
  if (request.ensemble > 0) {
    place_members(request, placement, console);
  } else if (!request.devices.empty()) {
    placement.devices = processes.open_devices(request.devices, options);
    divide_listed_devices(request, placement.devices->size(), placement);
  } else if (elsewhere) {
    divide_default_devices(request, task, model, 1, placement, console);
  } else {
    const std::vector<std::string> names =
        split_list(processes.default_devices(0, options.on_warning));
    std::erase_if(candidates, [&](const DeviceInfo& device) {
      return std::find(names.begin(), names.end(), device.name) == names.end();
    });
    divide_default_devices(request, task, model, static_cast<int>(names.size()), placement,
                           console);
    if (task != Task::plan) {
      const std::int64_t count = std::int64_t{placement.stages} * placement.replicas;
      placement.devices = processes.open_devices(
          processes.default_devices(static_cast<int>(std::min(count, kMaxCount))), options);
    }
  }
  placement.precision = request.precision.value_or(
      profile ? profile->precisions().back()
              : default_precision(request, placement.devices ? infos_of(placement) : candidates));
  return placement;
}

Devices devices_to_profile(const Request& request, const Placement& placement, Console& console) {
  if (placement.devices) {
    return *placement.devices;
  }
  const int planned = placement.stages * placement.replicas;
  const std::vector<std::string> names = split_list(default_devices());
  DeviceOptions options = device_options(request, console);
  if (!names.front().starts_with("cpu")) {
    return open_devices(default_devices(std::min(planned, static_cast<int>(names.size()))),
                        options);
  }
  // Each gets the threads that it would get in training. Two show the link between them.
  if (options.threads == 0) {
    options.threads = std::max(placement.cores / planned, 1);
  }
  return open_devices(
      default_devices(std::min(planned, placement.cores >= 2 * options.threads ? 2 : 1)), options);
}

std::vector<DeviceInfo> infos_of(const Placement& placement) {
  std::vector<DeviceInfo> infos;
  for (int i = 0; placement.devices && i < placement.devices->size(); ++i) {
    infos.push_back(placement.devices->info(i));
  }
  return infos;
}

std::vector<std::string> device_names(const Placement& placement) {
  std::vector<std::string> names;
  for (const DeviceInfo& device : infos_of(placement)) {
    names.push_back(device.name);
  }
  return names;
}

bool shares_hardware(const Placement& placement) {
  std::set<std::string> names;
  std::int64_t threads = 0;
  for (const DeviceInfo& device : infos_of(placement)) {
    threads += device.threads;
    if (!names.insert(device.name).second) {
      return true;
    }
  }
  return threads > placement.cores;
}

void warn_if_shared(const Placement& placement, Console& console) {
  if (shares_hardware(placement)) {
    console.warn("the devices share hardware, so these times do not show what separate ones gain");
  }
}

}  // namespace millrace::cli
