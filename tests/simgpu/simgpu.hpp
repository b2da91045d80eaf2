#pragma once

// How tests configure and observe the simulated GPU. See docs/internals/simulated-gpu.md.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace simgpu {

enum class PeerAccess : std::uint8_t {
  available,
  none,
  /// Advertised, but it delivers wrong bytes: to copies while it is enabled, and to NCCL unless
  /// NCCL_P2P_DISABLE is 1.
  corrupting,
};

/// Which of the legal orders the streams run in, once the host waits.
enum class Order : std::uint8_t {
  random,       ///< Drawn from the seed.
  serial,       ///< The order in which the host enqueued.
  late_copies,  ///< A copy runs only when the wait cannot end without it.
};

enum class Execution : std::uint8_t {
  everything,
  own_kernels,  ///< Convolutions and matrix products give zeros. For byte counts.
  /// Only copies, fills and collectives run, and fresh memory is zero. For launches and order.
  no_kernels,
  /// Kernels run the first block of their grid, and fresh memory is zero. For huge tensors.
  first_block,
};

/// The value of an environment variable, or `fallback`.
[[nodiscard]] std::string setting(const char* name, const char* fallback);
[[nodiscard]] int number_setting(const char* name, int fallback);

struct Config {
  int devices = number_setting("SIMGPU_DEVICES", 4);
  /// Which of the host's cards the process sees, such as "2,3", in place of the first `devices`.
  /// "0.1" is a MIG slice of card 0.
  std::string cards = setting("SIMGPU_CARDS", "");
  /// t4, a100, rtx4090, h100 or b200.
  std::string profile = setting("SIMGPU_PROFILE", "h100");
  std::int64_t memory_bytes = 0;  ///< Per device. 0: the profile's.
  int driver_version = 13000;     ///< As cudaDriverGetVersion gives it. 0: no driver.
  int compute_capability = 0;     ///< 70 for sm_70. 0: the profile's.
  PeerAccess peer_access = number_setting("SIMGPU_CORRUPT_LINKS", 0) != 0 ? PeerAccess::corrupting
                                                                          : PeerAccess::available;
  std::uint64_t seed = static_cast<std::uint64_t>(number_setting("SIMGPU_SEED", 1));
  Order order = Order::random;
  Execution execution = Execution::everything;
  bool print_violations = true;  ///< To stderr, as they happen.
  double timing_noise = 0;       ///< A kernel's virtual time grows by a random share up to this.
};

// The device memory that the driver and the libraries take for themselves. Invented figures.
constexpr std::int64_t kContextBytes = 512 << 20;
constexpr std::int64_t kLibraryHandleBytes = 64 << 20;
constexpr std::int64_t kCommunicatorBytes = 512 << 20;
constexpr std::int64_t kGraphNodeBytes = 8 << 10;

/// Replaces the machine with a new one: all memory, handles, contexts, counters, log entries and
/// injected failures go. Violations that were not taken stay.
void reset(const Config& config = {});

/// Changes Config::execution for the work that has yet to run, such as after a costly set-up.
void set_execution(Execution execution);

/// Takes the misuse recorded so far. Any that is never taken fails the process when it exits.
[[nodiscard]] std::vector<std::string> violations();

/// The device whose context is current on this thread, if any.
[[nodiscard]] std::optional<int> current_context();

// Counters. Those of bytes grow when the work runs, the others when the host calls.

struct Counters {
  std::int64_t contexts = 0;
  std::int64_t kernel_launches = 0;  ///< Own kernels and vendor calls, outside captures.
  std::int64_t graph_launches = 0;
  std::int64_t captures = 0;
  std::int64_t copies = 0;  ///< And fills.
  std::int64_t collectives = 0;
  std::int64_t convolution_plans = 0;
  std::int64_t allocations = 0;  ///< Device and pinned.
  std::int64_t host_waits = 0;
  std::int64_t live_handles = 0;  ///< Allocations, streams, events, graphs and library objects.
  std::int64_t live_bytes = 0;    ///< Of device memory.
  std::int64_t bytes_uploaded = 0;
  std::int64_t bytes_downloaded = 0;
  std::int64_t bytes_peer = 0;            ///< Received from other devices, by either route.
  std::int64_t bytes_staged = 0;          ///< The part of bytes_peer that went through the host.
  std::int64_t kernel_bytes_read = 0;     ///< Every access of an own kernel.
  std::int64_t kernel_bytes_written = 0;  ///< Likewise.
  std::int64_t kernel_footprint = 0;      ///< Per launch, distinct bytes read plus those written.
  std::int64_t vendor_bytes_read = 0;     ///< Each operand of cuDNN and cuBLAS once.
  std::int64_t vendor_bytes_written = 0;

  Counters& operator+=(const Counters& other);
  [[nodiscard]] Counters operator-(const Counters& earlier) const;
};

[[nodiscard]] Counters counters();
[[nodiscard]] Counters counters(int device);

// The log. An operation's id is its position in it, which is the order of the host's calls.

using OperationId = std::int64_t;

enum class Kind : std::uint8_t {
  kernel,
  convolution,
  gemm,
  collective,  ///< One rank's part.
  upload,
  download,
  device_copy,
  peer_copy,
  fill,
  poison,
  record,
  wait,
};

struct Operation {
  OperationId id = 0;
  Kind kind = Kind::kernel;
  std::string name;   ///< The kernel's, with its template arguments, or the call's.
  std::string range;  ///< The innermost NVTX range around the call.
  int device = 0;
  void* stream = nullptr;        ///< The cudaStream_t.
  int priority = 0;              ///< That stream's. A lower number goes first.
  bool in_graph = false;         ///< A graph's launch enqueues one operation for each node.
  std::int64_t bytes = 0;        ///< The size of a copy, fill or collective.
  const void* source = nullptr;  ///< Of a copy.
  std::int64_t blocks = 0;       ///< In a kernel's grid.
  std::int64_t threads = 0;      ///< In each of its blocks.
  bool finished = false;         ///< It has run, and the next two are known.
  std::int64_t bytes_read = 0;   ///< Of device memory.
  std::int64_t bytes_written = 0;
  /// Of a kernel: for each allocation that it touched, the address after its last byte there.
  std::vector<const void*> furthest;
  /// Through its stream, an event, a collective's other ranks, or an earlier wait of the host.
  std::vector<OperationId> predecessors;
};

/// The id that the next operation will get.
[[nodiscard]] OperationId next_operation();
[[nodiscard]] std::vector<Operation> operations(OperationId first = 0);

/// Whether the API calls make `a` finish before `b` starts.
[[nodiscard]] bool ordered(OperationId a, OperationId b);
[[nodiscard]] inline bool concurrent(OperationId a, OperationId b) {
  return a != b && !ordered(a, b) && !ordered(b, a);
}

/// The cost of the dearest chain among the operations from `first` on.
[[nodiscard]] double critical_path(const std::function<double(const Operation&)>& cost,
                                   OperationId first = 0);

struct HostWait {
  std::string call;
  OperationId next_operation = 0;  ///< At the time of the call.
  /// What it had to wait for: all that it is ordered after and no earlier wait was. Ascending.
  std::vector<OperationId> awaited;
};

[[nodiscard]] std::vector<HostWait> host_waits();

// Injected failures. They are not violations. `nth` counts from 1, starting now.

/// How many calls that can be made to fail there have been: all but those that only fetch an
/// error or save and restore the context.
[[nodiscard]] std::int64_t api_calls();
/// Fails one call, counting only those of `function` if that is given. A call that releases
/// something reports the failure and releases it all the same.
void fail_call(std::int64_t nth, const std::string& function = {});
/// One device or pinned allocation runs out of memory.
void fail_allocation(std::int64_t nth);
/// While set, every capture ends as invalidated.
void fail_captures(bool fail = true);
/// cuDNN answers that the next `count` plans that it is asked to execute are not supported.
void refuse_convolutions(std::int64_t count);
/// The engine that cuDNN is next asked to execute is faulty from now on, and so are the `count` - 1
/// other engines that follow it. A faulty engine gets one element of its result wrong.
void spoil_engines(std::int64_t count);
/// The nth kernel to run on the device hits an illegal address. All later calls for that device
/// fail. The others live on, and wait in their next collective with it until that is aborted.
void fail_kernel(int device, std::int64_t nth = 1);

enum class Outage : std::uint8_t {
  silent,    ///< Packets vanish.
  reported,  ///< ncclCommGetAsyncError tells of it.
};

/// The nth collective, and all after it, never end unless they are aborted.
void fail_network(Outage outage, std::int64_t nth = 1);
/// Whether a failure that was asked for by its number has yet to happen.
[[nodiscard]] bool failure_pending();

// The checking mode, which finds overruns within one arena. `stream` is a cudaStream_t.

struct Range {
  const void* data = nullptr;
  std::int64_t bytes = 0;
};

/// Until the next call for this stream, what is enqueued on it may write only `writes`, and read
/// only `reads` and `writes`.
void restrict(void* stream, const std::vector<Range>& reads, const std::vector<Range>& writes);
void unrestrict(void* stream);
/// Fills dead memory with NaN, in stream order. It races like any other write.
void poison(void* stream, Range range);

}  // namespace simgpu
