#include "simgpu/machine/timeline.hpp"

#include <algorithm>
#include <chrono>

#include "simgpu/machine/machine.hpp"
#include "simgpu/machine/symbols.hpp"

namespace simgpu {
namespace {

// Round figures that give timing events something to measure. They predict nothing.
constexpr double kLatencySeconds = 2e-6;
constexpr double kMemoryBytesPerSecond = 1e12;
constexpr double kLinkBytesPerSecond = 2e10;

/// A collective that can never end and that nobody aborts within this time is a deadlock.
constexpr std::chrono::seconds kAbortPatience(20);

void merge_clock(Clock& into, const Clock& from) {
  into.resize(std::max(into.size(), from.size()));
  for (std::size_t queue = 0; queue < from.size(); ++queue) {
    into[queue] = std::max(into[queue], from[queue]);
  }
}

bool crosses_a_link(Kind kind) {
  return kind == Kind::upload || kind == Kind::download || kind == Kind::peer_copy;
}

double virtual_seconds(const Task& task) {
  const Work& work = *task.work;
  if (work.kind == Kind::record || work.kind == Kind::wait || work.kind == Kind::poison) {
    return 0;
  }
  if (crosses_a_link(work.kind) || work.kind == Kind::collective) {
    return kLatencySeconds + static_cast<double>(work.bytes) / kLinkBytesPerSecond;
  }
  return kLatencySeconds + work.seconds +
         static_cast<double>(task.bytes_read + task.bytes_written) / kMemoryBytesPerSecond;
}

bool all_finished(const std::vector<const Task*>& tasks) {
  return std::all_of(tasks.begin(), tasks.end(), [](const Task* task) { return task->finished; });
}

bool is_dead(const Task* task) {
  return task != nullptr && machine().device(task->device).fault != cudaSuccess;
}

bool meets_other_ranks(const Task& task) {
  return task.rendezvous && !task.rendezvous->aborted && !is_dead(&task);
}

bool is_doomed(const Task& task) {
  return meets_other_ranks(task) &&
         (task.rendezvous->cut_off ||
          std::any_of(task.rendezvous->parts.begin(), task.rendezvous->parts.end(), is_dead));
}

bool is_ready_here(const Task& task) {
  if (!meets_other_ranks(task)) {
    return all_finished(task.predecessors);
  }
  const std::vector<Task*>& parts = task.rendezvous->parts;
  return std::all_of(parts.begin(), parts.end(), [](const Task* part) {
    return part != nullptr && all_finished(part->predecessors);
  });
}

bool can_run(const Task& task) {
  return is_ready_here(task) && !is_doomed(task) &&
         (!meets_other_ranks(task) || !task.rendezvous->meet ||
          task.rendezvous->meet(*task.rendezvous));
}

}  // namespace

void Task::follow(const Task* earlier) {
  if (earlier != nullptr &&
      std::find(predecessors.begin(), predecessors.end(), earlier) == predecessors.end()) {
    predecessors.push_back(earlier);
    merge_clock(clock, earlier->clock);
  }
}

std::string Task::name() const {
  return work->kernel != nullptr ? function_name(work->kernel) : work->name;
}

std::string Task::describe() const {
  return text(name(), " (operation ", id, ", device ", device, ", stream ", queue,
              range ? ", in " + *range : "", ")");
}

std::size_t Timeline::open_queue(int device) {
  // A queue that the host has seen drain can serve again, which keeps the clocks short.
  auto spare = std::find_if(queues_.begin(), queues_.end(), [](const Queue& queue) {
    return !queue.open && queue.unobserved.empty();
  });
  if (spare == queues_.end()) {
    spare = queues_.emplace(spare);
  }
  spare->device = device;
  spare->open = true;
  spare->last = nullptr;
  return static_cast<std::size_t>(spare - queues_.begin());
}

Task& Timeline::append(std::size_t queue, std::shared_ptr<const Work> work) {
  Queue& target = queues_[queue];
  Task& task = tasks_.emplace_back();
  task.id = static_cast<OperationId>(tasks_.size()) - 1;
  task.work = std::move(work);
  task.device = target.device;
  task.queue = queue;
  task.position = ++target.length;
  task.clock.resize(queues_.size());
  task.follow(target.last);
  for (const Task* awaited : host_frontier_) {
    if (!awaited->seen_by(task.clock)) {
      task.follow(awaited);
    }
  }
  task.clock[queue] = task.position;
  target.last = &task;
  target.pending.push_back(&task);
  target.unobserved.push_back(&task);
  return task;
}

std::vector<const Task*> Timeline::tails(int device) const {
  std::vector<const Task*> result;
  for (const Queue& queue : queues_) {
    if (queue.last != nullptr && (device < 0 || queue.device == device)) {
      result.push_back(queue.last);
    }
  }
  return result;
}

Task* Timeline::choose(const Clock& needed) {
  const auto rank = [&](const Task& task) -> std::int64_t {
    const Kind kind = task.work->kind;
    if (order_ == Order::late_copies && (crosses_a_link(kind) || kind == Kind::device_copy)) {
      return task.seen_by(needed) ? 1 : 2;
    }
    return order_ == Order::serial ? task.id : 0;
  };
  // Staying with a queue lets one stream get far ahead, as a uniform choice rarely would.
  const bool stay = random_() % 4 != 0;
  Task* chosen = nullptr;
  std::pair<std::int64_t, std::uint64_t> best;
  for (const Queue& queue : queues_) {
    if (queue.pending.empty() || !can_run(*queue.pending.front())) {
      continue;
    }
    Task* head = queue.pending.front();
    const std::pair<std::int64_t, std::uint64_t> key(
        rank(*head), stay && head->queue == previous_queue_ ? 0 : random_());
    if (chosen == nullptr || key < best) {
      chosen = head;
      best = key;
    }
  }
  return chosen;
}

bool Timeline::awaits_others(bool awaits_abort) const {
  return std::any_of(queues_.begin(), queues_.end(), [&](const Queue& queue) {
    return !queue.pending.empty() && is_ready_here(*queue.pending.front()) &&
           (awaits_abort || !is_doomed(*queue.pending.front()));
  });
}

void Timeline::finish(Task& task) {
  for (const Task* earlier : task.predecessors) {
    task.finish_seconds = std::max(task.finish_seconds, earlier->finish_seconds);
  }
  const double noise = machine().config.timing_noise;
  const double slowdown = noise > 0 ? std::uniform_real_distribution(1.0, 1 + noise)(random_) : 1;
  task.finish_seconds += slowdown * virtual_seconds(task);
  task.finished = true;
  task.restriction.reset();
  queues_[task.queue].pending.pop_front();
}

void Timeline::run(Task& task) {
  previous_queue_ = task.queue;
  if (meets_other_ranks(task)) {
    run_on_device(task, [&] { task.rendezvous->run(*task.rendezvous); });
    for (Task* part : task.rendezvous->parts) {
      finish(*part);
    }
    return;
  }
  if (task.work->run) {
    run_on_device(task, [&] { task.work->run(task); });
  }
  finish(task);
}

std::vector<const Task*> Timeline::abandon() {
  std::vector<const Task*> stuck;
  for (Queue& queue : queues_) {
    if (!queue.pending.empty()) {
      stuck.push_back(queue.pending.front());
    }
    while (!queue.pending.empty()) {
      finish(*queue.pending.front());
    }
  }
  return stuck;
}

std::vector<const Task*> Timeline::run_until(const std::vector<const Task*>& targets) {
  Clock needed;
  for (const Task* target : targets) {
    merge_clock(needed, target->clock);
  }
  const auto start = std::chrono::steady_clock::now();
  while (!all_finished(targets)) {
    Task* task = choose(needed);
    if (task != nullptr) {
      run(*task);
    } else if (awaits_others(std::chrono::steady_clock::now() - start < kAbortPatience)) {
      ++machine().blocked_threads;
      lock_machine().mutex()->pause();
      --machine().blocked_threads;
    } else {
      return abandon();
    }
  }
  return {};
}

std::vector<OperationId> Timeline::observe(const std::vector<const Task*>& targets) {
  for (const Task* target : targets) {
    if (!target->seen_by(host_clock_)) {
      merge_clock(host_clock_, target->clock);
      std::erase_if(host_frontier_, [&](const Task* old) { return old->seen_by(target->clock); });
      host_frontier_.push_back(target);
    }
  }
  std::vector<OperationId> news;
  for (Queue& queue : queues_) {
    while (!queue.unobserved.empty() && queue.unobserved.front()->seen_by(host_clock_)) {
      news.push_back(queue.unobserved.front()->id);
      queue.unobserved.pop_front();
    }
  }
  std::sort(news.begin(), news.end());
  return news;
}

}  // namespace simgpu
