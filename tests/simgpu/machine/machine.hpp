#pragma once

// The state behind every call, and the checks that the libraries share. One lock guards it all, and
// queued work runs on whichever thread waits.

#include <cuda_runtime_api.h>

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <vector>

#include "simgpu/machine/memory.hpp"
#include "simgpu/machine/profile.hpp"
#include "simgpu/machine/timeline.hpp"
#include "simgpu/simgpu.hpp"

namespace simgpu {

template <typename... Parts>
std::string text(const Parts&... parts) {
  std::string result;
  const auto append = [&](const auto& part) {
    if constexpr (std::is_integral_v<std::remove_reference_t<decltype(part)>>) {
      result += std::to_string(part);
    } else {
      result += part;
    }
  };
  (append(parts), ...);
  return result;
}

constexpr int kNoDevice = -1;

/// What a handle stands for. Handles are numbers that are never reused, so a stale one is noticed.
struct Object {
  Object() = default;
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;
  virtual ~Object() = default;

  void* handle = nullptr;
  int device = kNoDevice;
  std::int64_t bytes = 0;  ///< Of its device's memory.
};

/// A graph's work lies on lanes, one for each stream that was captured. Each keeps its own order.
struct GraphNode {
  std::shared_ptr<const Work> work;
  std::size_t lane = 0;
  std::vector<std::size_t> after;  ///< The nodes that it follows.
};

struct Stream;

struct Capture {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id thread;
  bool invalidated = false;
  std::vector<GraphNode> nodes;
  std::vector<Stream*> branches;  ///< They joined it by waiting for one of its events.
};

struct Stream : Object {
  std::size_t queue = 0;
  std::vector<std::size_t> lane_queues;  ///< For the further lanes of the graphs that it launches.
  int priority = 0;
  std::shared_ptr<Capture> capture;  ///< Shared with the other streams that take part.
  std::size_t lane = 0;
  std::vector<std::size_t> tips;  ///< The captured nodes that its next one follows.
  std::shared_ptr<const Restriction> restriction;
};

struct Device {
  int card = 0;
  int slice = 0;  ///< Counted from 1 under MIG.
  Counters counters;
  std::int64_t object_bytes = 0;
  cudaError_t fault = cudaSuccess;  ///< Permanent.
  std::set<int> enabled_peers;
  std::set<const void*> loaded_kernels;
  std::int64_t kernels_until_fault = 0;
  const Task* last_collective = nullptr;
};

/// The source of an upload, which the host must leave alone until it knows that the copy has run.
struct WatchedSource {
  const Task* upload = nullptr;
  const std::byte* data = nullptr;
  Span span;
  std::size_t hash = 0;
};

struct Machine {
  explicit Machine(const Config& settings);

  [[nodiscard]] int compute_capability() const;
  [[nodiscard]] std::int64_t memory_bytes() const;
  [[nodiscard]] std::int64_t free_bytes(int ordinal);
  /// The whole machine's, or else that device's.
  [[nodiscard]] cudaError_t fault_of(int ordinal);
  /// Those of the host, for kNoDevice.
  [[nodiscard]] Counters& counters(int ordinal);
  [[nodiscard]] Device& device(int ordinal) { return devices[static_cast<std::size_t>(ordinal)]; }

  Config config;
  Profile profile;
  Timeline timeline;
  std::vector<Device> devices;
  Counters host_counters;
  std::unordered_map<const void*, std::unique_ptr<Object>> objects;
  std::map<Address, Allocation> allocations;
  std::vector<Stream*> capturing;
  std::vector<WatchedSource> watched;
  std::vector<HostWait> host_waits;
  std::int64_t half_issued_collectives = 0;
  std::set<std::uint64_t> unused_nccl_ids;
  int open_nccl_groups = 0;
  int blocked_threads = 0;          ///< They wait for a GPU, and all work that can run has run.
  cudaError_t fault = cudaSuccess;  ///< Permanent, after misuse or a deadlock.

  const char* call = "";   ///< The one in progress.
  bool injecting = false;  ///< That call releases something, and will then report a failure.
  std::int64_t calls = 0;
  std::int64_t calls_until_failure = 0;
  std::string failing_function;
  std::int64_t allocations_until_failure = 0;
  std::int64_t convolutions_to_refuse = 0;
  std::int64_t engines_to_spoil = 0;
  std::set<std::string> spoiled_engines;
  Outage outage = Outage::silent;
  std::int64_t collectives_until_outage = 0;
  bool network_down = false;
  bool captures_fail = false;
};

struct ThreadState {
  std::uint64_t generation = 0;  ///< Of the machine that the rest refers to.
  int context = kNoDevice;
  cudaError_t last_error = cudaSuccess;
  /// A thread in the relaxed capture mode only watches. Its calls come at times that no seed fixes,
  /// so they run no work, order nothing, and are neither counted nor made to fail.
  bool watches = false;
};

/// A recursive mutex that its holder can give up for a moment, however often it has locked it.
class MachineMutex {
 public:
  void lock();
  void unlock();
  /// Sleeps for a millisecond, in which other threads can make calls.
  void pause();

 private:
  std::mutex mutex_;
  static thread_local int depth_;
};

[[nodiscard]] std::unique_lock<MachineMutex> lock_machine();
[[nodiscard]] Machine& machine();
[[nodiscard]] ThreadState& thread_state();
/// The innermost NVTX range of this thread, or null.
[[nodiscard]] std::shared_ptr<const std::string> current_range();

// Calls and their failures.

/// Unwinds a call to its entry. `library_status` is 0 if the library has no better code for it.
struct Failure {
  cudaError_t status = cudaErrorUnknown;
  int library_status = 0;
};

enum class Role : std::uint8_t {
  query,    ///< Needs no context.
  work,     ///< Creates the thread's context if it has none, and reports a permanent fault.
  release,  ///< Takes effect even when it is made to fail.
};

std::optional<Failure> attempt(const char* name, Role role, const std::function<void()>& body);
cudaError_t runtime_call(const char* name, Role role, const std::function<void()>& body);

template <typename Status>
Status library_call(const char* name, Role role, Status otherwise,
                    const std::function<void()>& body) {
  const std::optional<Failure> failure = attempt(name, role, body);
  if (!failure) {
    return Status{};
  }
  return failure->library_status != 0 ? static_cast<Status>(failure->library_status) : otherwise;
}

void report(const std::string& violation);
/// Records a violation by the call in progress, spoils this thread's captures, and fails the call.
[[noreturn]] void misuse(Failure failure, const std::string& what);

template <typename Status, typename... Parts>
void require(bool condition, Status status, const Parts&... what) {
  if (condition) {
    return;
  }
  if constexpr (std::is_same_v<Status, cudaError_t>) {
    misuse({status}, text(what...));
  } else {
    misuse({cudaErrorUnknown, static_cast<int>(status)}, text(what...));
  }
}

// Devices and handles.

void create_context(int device);
/// As the runtime does, falls back on device 0 and creates its context.
int current_device();
void require_current(const Object& object, const char* what);

/// Fails if the device lacks the memory for it.
void* add_object(std::unique_ptr<Object> object, int device);
void remove_object(const Object& object);

template <typename T>
T& find(const void* handle, const char* what) {
  const auto found = machine().objects.find(handle);
  T* object = found == machine().objects.end() ? nullptr : dynamic_cast<T*>(found->second.get());
  if (object == nullptr) {
    misuse({cudaErrorInvalidResourceHandle}, text("the ", what, " is invalid or was destroyed"));
  }
  return *object;
}

// Streams.

Stream& find_stream(const void* handle);
/// Adds work to the stream's queue or, giving null, to its capture.
Task* enqueue(Stream& stream, std::shared_ptr<const Work> work, std::size_t lane = 0);
Task* enqueue(Stream& stream, Work work);
/// Likewise for a kernel or a vendor's call, which needs the stream's device to be current.
void enqueue_launch(Stream& stream, Work work);

/// Blocks the host until the tasks have run.
void host_wait(int device, const std::vector<const Task*>& targets);
void require_no_capture();
/// For calls that may block inside the driver, which neither a capture nor NCCL can bear.
void require_may_block();

// Memory.

[[nodiscard]] Allocation* find_allocation(Address address);
/// At the time of a call. The range lies within one allocation of device memory.
const Allocation& require_device_memory(Span span, const char* what);
void require_memory_of(int device, Span span, const char* what);
void watch_source(const Task& upload, const void* data, std::int64_t bytes);
/// Checks the sources of `upload`, or else of all uploads that the host has seen finish.
void check_sources(const Task* upload);

// While a task runs.

/// Does nothing after a permanent fault, and makes a Failure permanent.
void run_on_device(Task& task, const std::function<void()>& body);
[[noreturn]] void device_fault(const Task& task, cudaError_t status, const std::string& what);
/// Checks an access for bounds, declared ranges and races, and gives the bytes.
std::byte* touch(Task& task, Span span, Access access);
/// Likewise for an operand of cuDNN or cuBLAS, which is counted.
std::byte* touch_operand(Task& task, Span span, Access access);
/// A workspace is written, and holds rubbish afterwards.
void spoil_workspace(Task& task, Span span);

}  // namespace simgpu
