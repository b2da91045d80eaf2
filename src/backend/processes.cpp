// The parts of Processes that know about launchers, hosts and devices.

#include <millrace/processes.hpp>

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>

#include "backend/cpu/cpu.hpp"
#include "backend/cpu/host.hpp"
#include "backend/cuda/cuda.hpp"
#include "backend/device_list.hpp"
#include "backend/mpi/mpi.hpp"
#include "support/text.hpp"

namespace millrace {
namespace {

class ExchangePeers final : public core::Peers {
 public:
  explicit ExchangePeers(ProcessExchange exchange) : exchange_(std::move(exchange)) {
    if (exchange_.rank < 0 || exchange_.rank >= exchange_.size || !exchange_.all_gather) {
      support::fail(
          "rank {} of {} processes cannot join them; give a rank from 0 to below the size, and an "
          "all_gather",
          exchange_.rank, exchange_.size);
    }
  }

  [[nodiscard]] core::Place place() const override { return {exchange_.rank, exchange_.size}; }
  void all_gather(std::span<const std::byte> own, std::span<std::byte> all) override {
    exchange_.all_gather(own, all);
  }

 private:
  ProcessExchange exchange_;
};

/// SLURM_NTASKS will not do: a batch script has it too, and what that runs without srun is alone.
int launched_processes() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const std::string value = support::environment(name); !value.empty()) {
      return static_cast<int>(std::strtol(value.c_str(), nullptr, 10));
    }
  }
  return 1;
}

void refuse_torchrun() {
  const std::string size = support::environment("WORLD_SIZE");
  if (support::environment("LOCAL_RANK").empty() || std::strtol(size.c_str(), nullptr, 10) < 2) {
    return;
  }
  std::string command;
  std::ifstream arguments("/proc/self/cmdline");
  for (std::string word; std::getline(arguments, word, '\0');) {
    command += " " + support::shell_word(word);
  }
  support::fail(
      "torchrun cannot connect Millrace's processes, so each would train on the same rows; start "
      "them with\n  mpirun -n {} --bind-to none{}\nor, to run one alone, unset WORLD_SIZE",
      size, command);
}

/// The host's name alone is not enough, because containers on different machines can share one.
std::string host_identity() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return fmt::format("{}/{}/", name.data(), boot);
}

core::Place place_among_equals(const std::vector<std::string>& keys, int rank) {
  return {static_cast<int>(std::count(keys.begin(), keys.begin() + rank, keys[rank])),
          static_cast<int>(std::count(keys.begin(), keys.end(), keys[rank]))};
}

/// GPUs go by their UUIDs, because launchers hide and renumber them in ways that no variable shows.
void find_gpus(core::Peers& peers, core::Locality& locality) {
  std::string usable;
  for (const DeviceInfo& gpu : cuda::describe()) {
    usable += gpu.problem.empty() ? gpu.uuid + " " : "";
  }
  const std::vector<std::string> lists = peers.gather(usable);
  const std::vector<std::string> settings =
      peers.gather(locality.host_name + support::environment("CUDA_VISIBLE_DEVICES"));
  const int own = peers.place().index;
  std::vector<std::vector<std::string>> seen;
  for (std::size_t rank = 0; rank < lists.size(); ++rank) {
    seen.push_back(support::words_of(lists[rank]));
    // If the variable does not explain why they see other GPUs, a cgroup or a container must.
    locality.gpus_isolated |= settings[rank] == settings[own] && lists[rank] != usable;
  }
  locality.gpus = backend::assign_gpus(seen)[own];
}

core::Locality find_locality(core::Peers& peers) {
  const std::string host = host_identity();
  std::string cores;
  for (const int core : cpu::allowed_cores()) {
    cores += fmt::format("{},", core);
  }
  const int rank = peers.place().index;
  core::Locality locality{host, place_among_equals(peers.gather(host), rank),
                          place_among_equals(peers.gather(host + cores), rank)};
  find_gpus(peers, locality);
  return locality;
}

void require_timeout(double seconds) {
  constexpr double kLongest = 1e6;
  const bool valid = seconds > 0 && seconds <= kLongest;
  if (!valid) {
    support::fail("the timeout cannot be {} seconds; give more than 0 and at most {}", seconds,
                  kLongest);
  }
}

const ProcessOptions& checked_options(const ProcessOptions& options) {
  require_timeout(options.timeout_seconds);
  return options;
}

core::Locality locality_of(const Processes& processes) {
  return processes.peers() != nullptr ? processes.peers()->locality : core::Locality{};
}

}  // namespace

Processes::Processes(std::shared_ptr<core::Peers> peers) : peers_(std::move(peers)) {
  peers_->locality = find_locality(*peers_);
}

Processes::Processes(ProcessExchange exchange)
    : Processes(std::make_shared<ExchangePeers>(std::move(exchange))) {}

Processes Processes::from_launcher(const ProcessOptions& options) {
  const int launched = launched_processes();
  if (launched < 2) {
    refuse_torchrun();
    checked_options(options);
    return {};
  }
  Processes world = from_mpi(options);
  if (world.size() != launched) {
    support::fail(
        "the launcher started {} processes but MPI sees {}; use the mpirun of the MPI that this "
        "was built with, or srun --mpi=pmix. To run alone inside a Slurm step, unset "
        "SLURM_STEP_NUM_TASKS",
        launched, world.size());
  }
  return world;
}

Processes Processes::from_mpi(const ProcessOptions& options) {
  return Processes(mpi::join(std::nullopt, checked_options(options)));
}

Processes Processes::from_mpi_communicator(int handle, const ProcessOptions& options) {
  return Processes(mpi::join(handle, checked_options(options)));
}

int Processes::cores() const {
  return cpu::usable_cores(locality_of(*this));
}

std::string Processes::default_devices(int count, const WarningHandler& on_warning) const {
  const std::vector<DeviceInfo> gpus = cuda::describe();
  return backend::choose_devices(peers_ ? backend::own_gpus(gpus, peers_->locality) : gpus, count,
                                 on_warning);
}

Devices Processes::open_devices(const std::string& list, const DeviceOptions& options) const {
  const backend::DeviceList parsed = backend::parse_device_list(list);
  require_timeout(options.timeout_seconds);
  const core::Locality locality = locality_of(*this);
  const std::size_t bound = cpu::allowed_cores().size();
  if (size() > 1 && bound < parsed.ordinals.size() && options.on_warning) {
    options.on_warning(fmt::format(
        "a process is bound to fewer cores ({}) than it has devices ({}); start it with mpirun "
        "--bind-to none or --map-by slot:PE={}, or with srun --cpus-per-task={}",
        bound, parsed.ordinals.size(), parsed.ordinals.size(), parsed.ordinals.size()));
  }
  if (parsed.kind == backend::DeviceKind::cpu) {
    return Devices(cpu::open(parsed.ordinals, options, locality), std::clamp(cores() / 4, 1, 32));
  }
  if (locality.gpus_isolated && options.on_warning) {
    options.on_warning(
        "the processes on a host are cut off from each other's GPUs, so NCCL cannot use NVLink "
        "between them and may fail to start; let all see all, as srun --gpus-per-node or "
        "--gpu-bind=none does, and each still takes its own");
  }
  // One thread issues all work. Between processes, NCCL adds a busy one for each GPU.
  const int issuing = 1 + (size() > 1 ? static_cast<int>(parsed.ordinals.size()) : 0);
  return Devices(cuda::open(parsed.ordinals, options), std::max(cores() - issuing, 1));
}

}  // namespace millrace
