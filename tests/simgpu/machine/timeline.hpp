#pragma once

// The streams' queues, what is ordered before what, and the choice of what runs next.

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "simgpu/machine/memory.hpp"
#include "simgpu/simgpu.hpp"

namespace simgpu {

/// A vector clock: for each queue, how many of its tasks are known to have finished.
using Clock = std::vector<std::uint32_t>;

/// What a call asks for, with its arguments frozen. A graph holds these.
struct Work {
  Kind kind = Kind::kernel;
  const char* name = "";
  const void* kernel = nullptr;
  std::int64_t bytes = 0;
  const void* source = nullptr;
  std::int64_t blocks = 0;
  std::int64_t threads = 0;
  double seconds = 0;  ///< On the virtual clock, beside the time that its bytes take.
  std::function<void(Task&)> run;
};

/// Sorted and disjoint.
struct Restriction {
  std::vector<Span> readable;
  std::vector<Span> writable;
};

/// The ranks of one collective. They run as one, once all are at the heads of their queues.
struct Rendezvous {
  std::vector<Task*> parts;  ///< This process's, in rank order; null until that rank is issued.
  /// With ranks in other processes: tells them that these are ready, and whether they are too.
  std::function<bool(const Rendezvous&)> meet;
  bool cut_off = false;  ///< By the network.
  bool aborted = false;
  std::function<void(const Rendezvous&)> run;
};

struct Task {
  OperationId id = 0;
  std::shared_ptr<const Work> work;
  std::shared_ptr<const Restriction> restriction;
  std::shared_ptr<const std::string> range;
  std::shared_ptr<Rendezvous> rendezvous;
  int device = 0;
  void* stream = nullptr;
  int priority = 0;
  bool in_graph = false;

  std::size_t queue = 0;
  std::uint32_t position = 0;  ///< In its queue, from 1.
  Clock clock;                 ///< Itself included.
  std::vector<const Task*> predecessors;

  bool finished = false;
  bool reported = false;  ///< A race or an overrun of its ranges. Each task reports one at most.
  double finish_seconds = 0;
  std::int64_t bytes_read = 0;
  std::int64_t bytes_written = 0;
  std::vector<const void*> furthest;

  [[nodiscard]] bool seen_by(const Clock& other) const {
    return queue < other.size() && other[queue] >= position;
  }
  /// Both may be null, or the same.
  void follow(const Task* earlier);
  [[nodiscard]] std::string name() const;
  [[nodiscard]] std::string describe() const;
};

class Timeline {
 public:
  Timeline(Order order, std::uint64_t seed) : order_(order), random_(seed) {}

  [[nodiscard]] std::size_t open_queue(int device);
  void close_queue(std::size_t queue) { queues_[queue].open = false; }

  /// A new task behind its queue's last one and behind all that the host has waited for.
  Task& append(std::size_t queue, std::shared_ptr<const Work> work);
  [[nodiscard]] const Task* last(std::size_t queue) const { return queues_[queue].last; }
  /// The last task of each queue of a device; of all devices for -1.
  [[nodiscard]] std::vector<const Task*> tails(int device) const;

  /// Runs tasks until the targets have finished. If they never can, it drops all tasks and returns
  /// those that were stuck.
  [[nodiscard]] std::vector<const Task*> run_until(const std::vector<const Task*>& targets);
  /// Makes it known to the host that the targets have finished. Returns what is news to it.
  std::vector<OperationId> observe(const std::vector<const Task*>& targets);

  [[nodiscard]] const std::deque<Task>& tasks() const { return tasks_; }
  [[nodiscard]] const Clock& host_clock() const { return host_clock_; }

 private:
  struct Queue {
    int device = 0;
    bool open = false;
    std::uint32_t length = 0;
    const Task* last = nullptr;
    std::deque<Task*> pending;
    std::deque<const Task*> unobserved;
  };

  Task* choose(const Clock& needed);
  /// Whether some task waits only for what another process or another thread can bring about: its
  /// other ranks or, after a failure, an abort.
  [[nodiscard]] bool awaits_others(bool awaits_abort) const;
  void run(Task& task);
  void finish(Task& task);
  std::vector<const Task*> abandon();

  Order order_;
  std::mt19937_64 random_;
  std::deque<Task> tasks_;
  std::vector<Queue> queues_;
  Clock host_clock_;
  std::vector<const Task*> host_frontier_;  ///< The latest tasks that the host has waited for.
  std::size_t previous_queue_ = 0;
};

}  // namespace simgpu
