#pragma once

#include <chrono>
#include <deque>
#include <exception>
#include <functional>

#include "runtime/graph_launcher.hpp"
#include "runtime/parallel_copy.hpp"
#include "runtime/result_gather.hpp"

namespace millrace::runtime {

/// One run executes, one waits behind it, and the host fills a third.
constexpr int kRunsInFlight = 3;

/// A caller's memory that an upload reads. If it is shorter than the upload, zeros follow it.
struct Borrowed {
  const std::byte* data = nullptr;
  std::int64_t bytes = 0;
  int gpu = -1;
  bool pageable = false;  ///< Then it is copied to pinned memory while the run is issued.
};

/// The host's side of one run of a segment.
struct HostIo {
  std::int64_t step = 0;  ///< For messages. 0 if it is no part of a training step.
  /// Writes an upload's bytes. Called while the run is issued.
  std::function<void(const planning::Command&, std::byte*)> fill;
  /// Optional: memory that keeps an upload's bytes until the run has ended or, if it is pageable,
  /// has been issued. Where its data is null, `fill` is called.
  std::function<Borrowed(const planning::Command&)> borrow;
  std::vector<std::shared_ptr<const void>> owners;  ///< They keep the borrowed memory alive.
  /// Reads a download's bytes, once the run has ended. What it throws becomes the failure.
  std::function<void(const planning::Command&, const std::byte*)> collect;
  /// Called last, and once, with the executor's failure if it has one.
  std::function<void(const std::exception_ptr&)> done;
};

/// Sees a run being issued. A collective is reported part by part.
class Observer : public core::Interface {
 public:
  /// `caller_seconds` have passed since the run before was issued, apart from waits for devices.
  virtual void begin(planning::SegmentKind /*segment*/, std::int64_t /*step*/,
                     double /*caller_seconds*/) {}
  virtual void before(planning::SegmentKind segment, const planning::Command& command) = 0;
  virtual void after(planning::SegmentKind segment, const planning::Command& command) = 0;
};

/// Issues a program's segments, a bounded number of runs ahead of the devices. After a failure it
/// stays failed: each call but the destructor throws that failure again.
class Executor {
 public:
  /// Names a run, for waiting on it. Runs are numbered from 1.
  using Ticket = std::int64_t;

  /// The pinned memory that an executor of this program allocates.
  static std::int64_t host_bytes(const planning::Program& program, const LocalPart& local);

  Executor(const Resources& resources, GraphLauncher launcher);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor();

  Ticket run(planning::SegmentKind segment, HostIo io);
  /// Completes the runs that have ended, without waiting.
  void poll();
  /// Completes the runs up to this one.
  void wait(Ticket ticket);
  /// Completes all runs, and waits for every stream.
  void synchronize();

  /// Enqueues what is no part of a segment. If that fails, so does the executor.
  void enqueue(const std::function<void()>& work);
  /// Calls `use` with the events that mark the end of a run's uploads, unless it is complete.
  void after_uploads(Ticket ticket, const std::function<void(core::Event&)>& use);

  [[nodiscard]] const Resources& resources() const { return resources_; }
  void set_observer(Observer* observer) { observer_ = observer; }
  /// Starts the messages of failures: "member 2: ".
  void set_owner(std::string owner) { owner_ = std::move(owner); }

 private:
  /// The pinned memory of one run, and the events after which the host may touch it again.
  struct Block {
    core::Memory memory;
    std::vector<std::unique_ptr<core::Event>> events;
    std::unique_ptr<ResultGather> gather;  ///< Takes the downloads, if all processes need them.
    Ticket user = 0;
  };

  /// One of this process's commands, or its parts of a collective.
  struct Item {
    std::size_t position = 0;
    std::size_t parts = 1;
    std::int64_t skipped = 0;  ///< The other processes' collectives and messages since the last.
  };

  /// What the executor keeps for one segment.
  struct Track {
    std::vector<Item> items;
    std::int64_t skipped_last = 0;    ///< After the last item.
    std::vector<std::string> labels;  ///< By command, as are the offsets.
    std::vector<std::int64_t> host_offsets;
    std::vector<int> host_streams;
    std::vector<std::size_t> uploads;
    std::vector<std::size_t> downloads;
    std::vector<Block> blocks;
    std::size_t runs = 0;
  };

  struct Running {
    planning::SegmentKind segment;
    Block* block;
    HostIo io;
  };

  Track make_track(planning::SegmentKind segment);
  void list_items(std::span<const planning::Command> commands, Track& track) const;
  void issue(planning::SegmentKind segment, Block& block, const HostIo& io);
  [[nodiscard]] std::vector<ParallelCopy::Part> pageable_uploads(planning::SegmentKind segment,
                                                                 const Block& block,
                                                                 const HostIo& io) const;
  void copy(const planning::Command& command, std::byte* host) const;
  void upload(const planning::Command& command, std::byte* host, const HostIo& io,
              ParallelCopy& staging) const;
  void create_blocks(planning::SegmentKind segment, Track& track, std::int64_t host_bytes);
  void communicate(std::span<const planning::Command> parts);
  void complete_oldest();
  template <typename Action>
  void guarded(std::int64_t step, Action action);

  const Resources& resources_;
  const planning::Program& program_;
  GraphLauncher launcher_;
  std::vector<std::unique_ptr<core::Event>> events_;
  std::vector<bool> recorded_;
  std::vector<Track> tracks_;  ///< By segment.
  std::vector<core::Collective::Part> parts_;
  std::deque<Running> running_;
  /// The borrowed memory of the runs that a failure ended. The devices may still be reading it.
  std::vector<std::shared_ptr<const void>> abandoned_;
  Ticket completed_ = 0;
  std::exception_ptr failure_;
  std::string owner_;
  Observer* observer_ = nullptr;
  /// When the latest run was issued, moved on by the length of each wait since.
  std::chrono::steady_clock::time_point caller_since_ = std::chrono::steady_clock::now();
};

}  // namespace millrace::runtime
