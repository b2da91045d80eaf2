#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <millrace/data.hpp>
#include <millrace/device.hpp>

namespace millrace {

namespace core {
class Peers;
}

class Plan;

/// Why a job of several processes cannot go on.
struct ProcessFailure {
  std::string message{};  ///< Names the rank at fault, where one is known.
  int status = 0;         ///< What that rank gave to `abandon`. 0 if it did not call that.
};

struct ProcessOptions {
  /// A process that does not start, or that shows no sign of life, for this long fails the job.
  /// One that is merely busy does not.
  double timeout_seconds = 60;
  /// Called once, on any thread, when the job fails. It may end the process. Otherwise calls that
  /// wait for the other processes throw DeviceError, and MPI must not be used again.
  std::function<void(const ProcessFailure&)> on_failure{};
};

/// An embedding program's own way to reach its processes. It carries NCCL's ids and other small
/// messages, so it serves GPUs only. The program watches over its processes itself.
struct ProcessExchange {
  int rank = 0;
  int size = 1;
  /// Fills `all` with every process's `own`, in rank order. They have one size. It is called in the
  /// same order in all processes, on the thread that called the library.
  std::function<void(std::span<const std::byte> own, std::span<std::byte> all)> all_gather{};
};

/// The processes that train one model together. Copies share the group, and the last one leaves it,
/// which waits for the other processes. One thread at a time may use it. A call that is marked as
/// joint is made by all processes, in the same order, and waits for them.
class Processes {
 public:
  /// This process alone.
  Processes() = default;
  /// Joint.
  explicit Processes(ProcessExchange exchange);

  /// Joint. MPI's world if mpirun or srun started several processes. Otherwise this process alone,
  /// and MPI is not touched. Throws InvalidArgument under torchrun, whose processes would each
  /// train alone.
  [[nodiscard]] static Processes from_launcher(const ProcessOptions& options = {});
  /// Joint. MPI's world. The group initialises and finalises MPI, unless the program has
  /// initialised it, which must be with MPI_THREAD_MULTIPLE.
  [[nodiscard]] static Processes from_mpi(const ProcessOptions& options = {});
  /// Joint. A duplicate of the program's own communicator, given as MPI_Comm_c2f(communicator).
  [[nodiscard]] static Processes from_mpi_communicator(int handle,
                                                       const ProcessOptions& options = {});

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  /// Among the processes on this host.
  [[nodiscard]] int local_rank() const;
  [[nodiscard]] int local_size() const;
  /// This process's part of the cores that it shares with others: at least 1.
  [[nodiscard]] int cores() const;

  /// As the functions of the same names, on this process's part of the host's GPUs and cores.
  [[nodiscard]] std::string default_devices(int count = 0,
                                            const WarningHandler& on_warning = {}) const;
  [[nodiscard]] Devices open_devices(const std::string& list,
                                     const DeviceOptions& options = {}) const;

  /// Joint. Every process's bytes, in rank order.
  [[nodiscard]] std::vector<std::string> all_gather(const std::string& bytes) const;
  /// Joint. Unless all give the same, each throws an InvalidArgument that names the differences.
  void require_same(const std::map<std::string, std::string>& facts) const;
  /// Joint. The same for the data's size, its fields, its fingerprint and up to 64 MiB of its rows.
  /// A process whose `shard` needs no row to be read compares only the labels that it knows.
  void require_same_data(const Dataset& data, const Shard& shard = {}) const;

  /// Fails the job in the other processes, for one that cannot go on. `status` is above 0.
  void abandon(const std::string& reason, int status = 1) const;

  /// For the library's own use. Null for a process alone.
  [[nodiscard]] core::Peers* peers() const { return peers_.get(); }

 private:
  explicit Processes(std::shared_ptr<core::Peers> peers);

  std::shared_ptr<core::Peers> peers_;
};

/// The rows of each batch that this process's replicas train on, and the fields that its stages
/// read. Throws InvalidArgument unless the plan's devices divide among the processes as it says.
[[nodiscard]] Shard shard_of(const Plan& plan, const Processes& processes);

/// For each of the plan's devices, the rank that holds it. It throws likewise.
[[nodiscard]] std::vector<int> ranks_of(const Plan& plan, const Processes& processes);

}  // namespace millrace
