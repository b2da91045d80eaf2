#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include <millrace/processes.hpp>

#include "runtime/groups.hpp"

namespace millrace::runtime {

/// The arenas, streams and communicators that a program needs on this process's devices. `device`
/// always counts entries of the whole program's device list, and must be one of this process's.
class Resources {
 public:
  /// `host_bytes` is the pinned memory that the caller will allocate. Throws InvalidArgument if the
  /// devices do not suit the program, and OutOfMemory before it allocates an arena.
  Resources(const planning::Program& program, const Devices& devices,
            const core::OpsOptions& options, std::int64_t host_bytes, Processes processes);
  Resources(const Resources&) = delete;
  Resources& operator=(const Resources&) = delete;
  ~Resources();

  [[nodiscard]] const planning::Program& program() const { return program_; }
  [[nodiscard]] const LocalPart& local() const { return local_; }
  [[nodiscard]] const Processes& processes() const { return processes_; }
  [[nodiscard]] bool spans_processes() const { return processes_.size() > 1; }
  [[nodiscard]] int spare_cores() const { return devices_.spare_cores(); }
  /// Call this before any work that needs the other processes. Throws if the job has failed.
  void rely_on_peers() const;

  [[nodiscard]] core::Device& device(int device) const {
    return *devices_.entries()[device - local_.first_device];
  }
  [[nodiscard]] core::Device& first_device() const { return device(local_.first_device); }
  [[nodiscard]] core::Stream& stream(int stream) const { return *streams_[stream]; }
  [[nodiscard]] core::Stream& compute_stream(int device) const {
    return stream(planning::stream_of(device, planning::Lane::compute));
  }
  [[nodiscard]] core::Ops& ops(int device) const { return *ops_[device]; }
  [[nodiscard]] const Groups& groups() const { return *groups_; }

  /// Lets each layer of a command choose how to run. The constructor does so for the program's own
  /// commands. An error names the layer.
  void prepare(planning::SegmentKind segment, const planning::Command& command) const;

  /// Null for an offset of kNone.
  template <typename T = std::byte>
  [[nodiscard]] T* at(int device, std::int64_t offset) const {
    return offset == planning::kNone ? nullptr
                                     : reinterpret_cast<T*>(arenas_[device].get() + offset);
  }

  /// Waits for every stream.
  void synchronize() const;
  /// The same for destructors, which have nobody to report a failure to.
  void quiesce() const noexcept;

  /// Holds later work on each compute stream until its device's other streams have got this far.
  void join_streams() const;
  /// Holds later work on a caller's stream until all of these streams have got this far.
  void hold(CUstream_st* stream) const;
  /// Holds later work on all streams until a caller's event.
  void wait_for(CUevent_st* event) const;

  // These wait, and are for when nothing else is enqueued.
  void write(int device, std::int64_t offset, std::span<const std::byte> bytes) const;
  void read(int device, std::int64_t offset, std::span<std::byte> bytes) const;
  void zero(int device, std::int64_t offset, std::int64_t bytes) const;
  /// A copy of a caller's tensor, which may lie on any GPU.
  [[nodiscard]] Tensor fetch(const TensorView& view) const;

  /// Lets CPU devices that run several micro-batches pack their weights once a step, which takes
  /// twice the weights' memory beyond the plan. It does nothing unless the host has much more free.
  void make_room_for_packed_weights();
  /// Comes before each run of a segment.
  void announce(planning::SegmentKind segment) const;

 private:
  void require_memory(std::int64_t host_bytes) const;
  void create_streams();
  /// `workspaces` has an entry for each of this process's devices.
  void create_ops(core::OpsOptions options, const std::vector<std::byte*>& workspaces);
  /// An event that has just been recorded on that stream.
  [[nodiscard]] core::Event& mark(int stream) const;

  const planning::Program& program_;
  Processes processes_;
  LocalPart local_;
  Devices devices_;
  std::vector<core::Memory> arenas_;
  std::map<int, std::pair<core::Memory, std::size_t>> packed_weights_;  ///< By device, with sizes.
  core::Memory bounce_;                                 ///< Pinned, for `read` and `write`.
  std::vector<std::unique_ptr<core::Stream>> streams_;  ///< Null where the program uses none.
  mutable std::map<int, std::unique_ptr<core::Event>> marks_;  ///< By stream, from their first use.
  std::vector<std::unique_ptr<core::Ops>> ops_;
  std::unique_ptr<Groups> groups_;
  /// Last, so that the other processes hear of the end before anything waits for them.
  std::unique_ptr<core::Channel> progress_;
};

}  // namespace millrace::runtime
