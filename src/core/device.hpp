#pragma once

// What the runtime needs from a kind of device. The semantics are CUDA's. One host thread at a time
// calls these objects, and every call leaves that thread's CUDA context as it found it. Failures
// throw DeviceError; one in enqueued work throws from a later `finished` or `synchronize`.
// Destructors never throw. Whatever a Device creates is destroyed before it.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include <millrace/device.hpp>

#include "core/ops.hpp"

namespace millrace::core {

/// Owns an allocation that is aligned to kAlignment and not initialised.
using Memory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

enum class EventKind : std::uint8_t { ordering, timing };

/// Stands for its latest record. Waiting for one that was never recorded is a mistake.
class Event : public Interface {
 public:
  [[nodiscard]] virtual bool finished() = 0;
  /// Blocks without spinning.
  virtual void synchronize() = 0;
  /// Both are finished timing events of one device.
  [[nodiscard]] virtual double seconds_since(Event& earlier) = 0;
  /// Holds later work on a caller's stream, with the caller's device current, until this has ended.
  virtual void hold(CUstream_st* stream);
};

/// Captured kernels. Their arguments are frozen.
class Graph : public Interface {};

/// A queue of work that runs in order. Destroying it waits for that work.
class Stream : public Interface {
 public:
  /// The event belongs to this stream's device.
  virtual void record(Event& event) = 0;
  /// Holds later work until the event's latest record, as of this call, has finished. The event
  /// may belong to another device of the same kind.
  virtual void wait(Event& event) = 0;
  virtual void wait_for_foreign(CUevent_st* event);
  virtual void synchronize() = 0;

  /// The host side is pinned memory, and is read or written when the copy runs.
  virtual void upload(void* destination, const void* host, std::int64_t bytes) = 0;
  virtual void download(void* host, const void* source, std::int64_t bytes) = 0;
  /// Within a device or between two connected ones, of which this stream's is one.
  virtual void copy(Device& to, void* destination, Device& from, const void* source,
                    std::int64_t bytes) = 0;
  /// From a caller's memory on any GPU.
  virtual void copy_from_gpu(void* destination, int gpu, const void* source, std::int64_t bytes);
  virtual void fill_zero(void* destination, std::int64_t bytes) = 0;

  /// Runs a user's pass in this stream's order. A GPU's stream calls it at once, with its device
  /// current, and it enqueues work; the CPU's stream calls it later, on its own thread.
  virtual void run_foreign(std::function<void()> pass);

  /// Captures the Ops calls that `enqueue` makes on this stream, without running them. If that
  /// fails it throws DeviceError and leaves the stream usable. Needs Traits::graphs.
  [[nodiscard]] virtual std::unique_ptr<Graph> capture(const std::function<void()>& enqueue) = 0;
  virtual void launch(Graph& graph) = 0;

  /// Brackets host calls with a named range for the vendor's profiler.
  virtual void begin_range(const char* name) = 0;
  virtual void end_range() = 0;

  /// The cudaStream_t, or null.
  [[nodiscard]] virtual void* native_handle() = 0;
};

/// Each works in place on `count` floats. For the last two, `count` is a multiple of the number of
/// ranks, and rank r's share starts at r * count / ranks.
enum class Exchange : std::uint8_t {
  all_reduce,      ///< All ranks get the same bits of the sum.
  reduce_scatter,  ///< Each rank gets the sum of its share. Its other shares are unspecified.
  all_gather,      ///< Each rank's share is copied to the others, bit for bit.
};

/// Devices that exchange data: those of one stage in every replica, or all those of a job.
class Collective : public Interface {
 public:
  struct Part {
    Stream* stream = nullptr;
    float* data = nullptr;
  };

  /// Enqueues an exchange, given one part for each of this process's ranks, in rank order.
  virtual void run(Exchange exchange, std::span<const Part> parts, std::int64_t count) = 0;

  /// One end of a message between ranks in different processes.
  struct End {
    bool sends = true;
    int own = 0;   ///< Among this process's ranks.
    int peer = 0;  ///< Among all ranks.
    Stream* stream = nullptr;
    std::span<std::byte> data;
  };

  /// Enqueues it. It may keep its stream until the peer's end has run. Messages between two ranks
  /// have no tags, and match in the order in which they were enqueued.
  virtual void pass(const End& end);
};

/// Throws InvalidArgument unless Collective::run got `local_ranks` parts, and a count that suits.
void check_exchange(Exchange exchange, std::size_t parts, std::int64_t count, int local_ranks,
                    int ranks);

class Peers;

enum class StreamRole : std::uint8_t { compute, copy, communication };

struct OpsOptions {
  Precision precision = Precision::fp32;
  /// Device memory that any primitive may overwrite: at least kMinimumWorkspace bytes more than
  /// the largest convolution's weights take in fp32.
  std::span<std::byte> workspace;
  bool autotune = false;
  std::string autotune_cache;
  /// More memory, for what Ops::overlap sets aside. Without it nothing overlaps.
  std::span<std::byte> branch_workspace{};
};

/// This much of the branch's workspace holds weight gradients, which wait there until one launch
/// adds up to kMostWaitingGradients of them. The rest is for the engine that computes one.
constexpr std::int64_t waiting_room(std::int64_t branch_bytes) {
  return branch_bytes / 2 / kAlignment * kAlignment;
}
constexpr int kMostWaitingGradients = 32;

constexpr std::int64_t kMinimumWorkspace = 4 << 20;

struct Traits {
  bool graphs = false;
  /// A kernel's first launch may load code and block, so each must run once before a collective.
  bool needs_warm_up = false;
  /// All devices of this kind allocate from the host's memory.
  bool host_memory = false;
  /// Memory that must stay free, for graphs and for kernels that load at their first launch.
  std::int64_t reserved_bytes = 0;
};

/// One GPU or one CPU device. Several entries of a device list may share it.
class Device : public Interface {
 public:
  [[nodiscard]] virtual const DeviceInfo& info() const = 0;
  [[nodiscard]] virtual Traits traits() const = 0;
  /// What `allocate` can still get. For host memory, that respects the cgroup's limit.
  [[nodiscard]] virtual std::int64_t free_bytes() = 0;

  /// Throws DataError unless a batch's field lies where its view says, and can be read from there.
  virtual void check_residence(const std::string& name, const TensorView& view);

  /// Both throw OutOfMemory.
  [[nodiscard]] virtual Memory allocate(std::int64_t bytes) = 0;
  /// Host memory that every device of this kind can copy from and to.
  [[nodiscard]] virtual Memory allocate_pinned(std::int64_t bytes) = 0;

  [[nodiscard]] virtual std::unique_ptr<Stream> create_stream(StreamRole role) = 0;
  [[nodiscard]] virtual std::unique_ptr<Event> create_event(EventKind kind) = 0;
  /// For a compute stream, which outlives the result and is idle when that is destroyed. Throws
  /// InvalidArgument for a precision that the device lacks.
  [[nodiscard]] virtual std::unique_ptr<Ops> create_ops(Stream& stream,
                                                        const OpsOptions& options) = 0;

  /// Prepares and checks copies in both directions. It may wait, and may be repeated.
  virtual void connect(Device& peer) = 0;
  /// Over two or more devices, of which this is the first. Throws InvalidArgument if they cannot
  /// work together. Collectives that share a device run in the order in which they were enqueued.
  [[nodiscard]] virtual std::unique_ptr<Collective> create_collective(
      std::span<Device* const> ranks) = 0;
  /// The same across processes, which all call it and each bring as many ranks, one or more. Ranks
  /// are numbered process by process. It waits for the others. `peers` outlives the result.
  [[nodiscard]] virtual std::unique_ptr<Collective> join_collective(std::span<Device* const> ranks,
                                                                    Peers& peers);
};

}  // namespace millrace::core
