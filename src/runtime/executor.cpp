#include "runtime/executor.hpp"

#include <algorithm>
#include <utility>

#include "support/text.hpp"

namespace millrace::runtime {
namespace {

using planning::Command;
using planning::CommandKind;
using planning::kHost;
using planning::SegmentKind;

int block_count(const planning::Program& program, SegmentKind segment) {
  if (program.segment(segment).commands.empty()) {
    return 0;
  }
  // An evaluation is one micro-batch, so it takes a run for each stage to fill the pipeline.
  return kRunsInFlight + (segment == SegmentKind::evaluate ? program.graph.stages() - 1 : 0);
}

/// What a command takes of its run's block. A process keeps room for its own commands only.
std::int64_t block_bytes(const Command& command, const LocalPart& local) {
  const bool uses_host = command.kind == CommandKind::copy && local.owns(command.device()) &&
                         (command.reads[0].device == kHost || command.writes[0].device == kHost);
  return uses_host ? core::round_up(command.reads[0].bytes(), core::kAlignment) : 0;
}

/// Keeps the profiler's ranges balanced when a call throws.
class NamedRange {
 public:
  NamedRange(core::Stream& stream, const std::string& name) : stream_(stream) {
    stream.begin_range(name.c_str());
  }
  NamedRange(const NamedRange&) = delete;
  NamedRange& operator=(const NamedRange&) = delete;
  ~NamedRange() { stream_.end_range(); }

 private:
  core::Stream& stream_;
};

}  // namespace

std::int64_t Executor::host_bytes(const planning::Program& program, const LocalPart& local) {
  std::int64_t bytes = 0;
  for (int segment = 0; segment < planning::kSegments; ++segment) {
    const int blocks = block_count(program, static_cast<SegmentKind>(segment));
    for (const Command& command : program.segments[segment].commands) {
      bytes += blocks * block_bytes(command, local);
    }
  }
  return bytes;
}

Executor::Executor(const Resources& resources, GraphLauncher launcher)
    : resources_(resources),
      program_(resources.program()),
      launcher_(std::move(launcher)),
      events_(program_.event_count),
      recorded_(program_.event_count, false) {
  for (int segment = 0; segment < planning::kSegments; ++segment) {
    tracks_.push_back(make_track(static_cast<SegmentKind>(segment)));
  }
}

Executor::~Executor() {
  try {
    synchronize();
  } catch (const std::exception&) {
    resources_.quiesce();  // The runs have been told of the failure.
  }
}

Executor::Track Executor::make_track(SegmentKind segment) {
  const std::vector<Command>& commands = program_.segment(segment).commands;
  Track track;
  track.labels.resize(commands.size());
  std::int64_t host_bytes = 0;
  for (std::size_t position = 0; position < commands.size(); ++position) {
    const Command& command = commands[position];
    track.host_offsets.push_back(host_bytes);
    host_bytes += block_bytes(command, resources_.local());
    if (!resources_.local().owns(command.device())) {
      continue;
    }
    if (command.kind == CommandKind::record) {
      events_[command.event] =
          resources_.device(command.device()).create_event(core::EventKind::ordering);
    } else if (command.kind != CommandKind::wait) {
      track.labels[position] = describe(program_, segment, command);
    }
    if (command.kind != CommandKind::copy) {
      continue;
    }
    if (command.reads[0].device == kHost) {
      track.uploads.push_back(position);
    } else if (command.writes[0].device == kHost) {
      track.downloads.push_back(position);
    }
    if ((command.reads[0].device == kHost || command.writes[0].device == kHost) &&
        std::count(track.host_streams.begin(), track.host_streams.end(), command.stream) == 0) {
      track.host_streams.push_back(command.stream);
    }
  }
  list_items(commands, track);
  create_blocks(segment, track, host_bytes);
  return track;
}

void Executor::list_items(std::span<const Command> commands, Track& track) const {
  const auto owned = [&](const Command& part) { return resources_.local().owns(part.device()); };
  for (std::size_t first = 0, count = 0; first < commands.size(); first += count) {
    count = program_.parts_of(commands[first]);
    const std::span<const Command> parts = commands.subspan(first, count);
    if (const std::size_t own = std::ranges::count_if(parts, owned); own > 0) {
      track.items.push_back({first + (std::ranges::find_if(parts, owned) - parts.begin()), own,
                             std::exchange(track.skipped_last, 0)});
    } else if (commands[first].meets()) {
      ++track.skipped_last;
    }
  }
}

void Executor::create_blocks(SegmentKind segment, Track& track, std::int64_t host_bytes) {
  track.blocks.resize(block_count(program_, segment));
  for (Block& block : track.blocks) {
    if (!track.host_streams.empty()) {
      block.memory = resources_.first_device().allocate_pinned(host_bytes);
    }
    if (ResultGather::is_needed(resources_, segment)) {
      block.gather = std::make_unique<ResultGather>(resources_, segment);
    }
    for (const int stream : track.host_streams) {
      block.events.push_back(
          resources_.device(stream / planning::kLanes).create_event(core::EventKind::ordering));
    }
  }
}

template <typename Action>
void Executor::guarded(std::int64_t step, Action action) {
  if (!failure_) {
    try {
      action();
      return;
    } catch (const DeviceError& error) {
      failure_ = std::make_exception_ptr(DeviceError(
          owner_ + (step == 0 ? "" : fmt::format("step {} failed: ", step)) + error.what()));
    } catch (const NumericError& error) {
      failure_ = std::make_exception_ptr(NumericError(owner_ + error.what(), error.step()));
    } catch (...) {
      failure_ = std::current_exception();
    }
  }
  for (; !running_.empty(); running_.pop_front()) {
    const HostIo& io = running_.front().io;
    abandoned_.insert(abandoned_.end(), io.owners.begin(), io.owners.end());
    if (io.done) {
      io.done(failure_);
    }
  }
  std::rethrow_exception(failure_);
}

Executor::Ticket Executor::run(SegmentKind segment, HostIo io) {
  Track& track = tracks_[static_cast<std::size_t>(segment)];
  Block& block = track.blocks.at(track.runs % track.blocks.size());
  // Processes must meet a failure at the same call, or some would issue work that others never do.
  if (!resources_.spans_processes()) {
    poll();
  }
  wait(block.user);
  ++track.runs;
  HostIo& running = running_.emplace_back(Running{segment, &block, std::move(io)}).io;
  block.user = completed_ + std::ssize(running_);
  guarded(running.step, [&] {
    resources_.announce(segment);
    issue(segment, block, running);
    if (block.gather) {
      block.gather->exchange();
    }
    for (std::size_t i = 0; i < block.events.size(); ++i) {
      resources_.stream(track.host_streams[i]).record(*block.events[i]);
    }
  });
  caller_since_ = std::chrono::steady_clock::now();
  return block.user;
}

void Executor::issue(SegmentKind segment, Block& block, const HostIo& io) {
  const std::span<const Command> commands = program_.segment(segment).commands;
  const Track& track = tracks_[static_cast<std::size_t>(segment)];
  if (observer_ != nullptr) {
    const std::chrono::duration<double> away = std::chrono::steady_clock::now() - caller_since_;
    observer_->begin(segment, io.step, away.count());
  }
  ParallelCopy staging(pageable_uploads(segment, block, io), resources_.spare_cores());
  for (const auto& [position, part_count, skipped] : track.items) {
    const Command& command = commands[position];
    resources_.groups().skip(skipped);
    core::Stream& stream = resources_.stream(command.stream);
    if (command.kind == CommandKind::record) {
      stream.record(*events_[command.event]);
      recorded_[command.event] = true;
      continue;
    }
    if (command.kind == CommandKind::wait) {
      if (recorded_[command.event]) {
        stream.wait(*events_[command.event]);
      }
      continue;
    }
    const auto parts = commands.subspan(position, part_count);
    const NamedRange range(stream, track.labels[position]);
    for (std::size_t i = 0; observer_ != nullptr && i < parts.size(); ++i) {
      observer_->before(segment, parts[i]);
    }
    if (command.meets()) {
      communicate(parts);
    } else if (block.gather && ResultGather::is_download(command)) {
      block.gather->deposit(position);
    } else if (command.kind == CommandKind::copy) {
      std::byte* const host = block.memory.get() + track.host_offsets[position];
      command.reads[0].device == kHost ? upload(command, host, io, staging) : copy(command, host);
    } else {
      launcher_.launch(segment, position);
    }
    for (std::size_t i = 0; observer_ != nullptr && i < parts.size(); ++i) {
      observer_->after(segment, parts[i]);
    }
  }
  resources_.groups().skip(track.skipped_last);
}

std::vector<ParallelCopy::Part> Executor::pageable_uploads(SegmentKind segment, const Block& block,
                                                           const HostIo& io) const {
  const Track& track = tracks_[static_cast<std::size_t>(segment)];
  std::vector<ParallelCopy::Part> parts;
  for (const std::size_t position : track.uploads) {
    const Command& command = program_.segment(segment).commands[position];
    if (const Borrowed source = io.borrow ? io.borrow(command) : Borrowed{}; source.pageable) {
      parts.push_back(
          {block.memory.get() + track.host_offsets[position], source.data, source.bytes});
    }
  }
  return parts;
}

void Executor::copy(const Command& command, std::byte* host) const {
  const planning::Range& from = command.reads[0];
  const planning::Range& to = command.writes[0];
  core::Stream& stream = resources_.stream(command.stream);
  if (to.device == kHost) {
    stream.download(host, resources_.at(from.device, from.begin), from.bytes());
  } else {
    stream.copy(resources_.device(to.device), resources_.at(to.device, to.begin),
                resources_.device(from.device), resources_.at(from.device, from.begin),
                from.bytes());
  }
}

void Executor::upload(const Command& command, std::byte* host, const HostIo& io,
                      ParallelCopy& staging) const {
  core::Stream& stream = resources_.stream(command.stream);
  const std::int64_t bytes = command.reads[0].bytes();
  std::byte* destination = resources_.at(command.writes[0].device, command.writes[0].begin);
  Borrowed source = io.borrow ? io.borrow(command) : Borrowed{};
  if (source.pageable) {
    staging.await_next();
    source.data = host;
  } else if (source.data == nullptr) {
    io.fill(command, host);
    source = {host, bytes};
  }
  if (source.bytes > 0 && source.gpu < 0) {
    stream.upload(destination, source.data, source.bytes);
  } else if (source.bytes > 0) {
    stream.copy_from_gpu(destination, source.gpu, source.data, source.bytes);
  }
  if (source.bytes < bytes) {
    stream.fill_zero(destination + source.bytes, bytes - source.bytes);
  }
}

void Executor::communicate(std::span<const Command> parts) {
  const Command& first = parts[0];
  if (first.kind != CommandKind::collective) {
    resources_.groups().whole_job().pass(
        {.sends = first.kind == CommandKind::send,
         .own = first.device() - resources_.local().first_device,
         .peer = program_.seat_of(first.peer),
         .stream = &resources_.stream(first.stream),
         .data = {resources_.at(first.device(), first.buffer().begin),
                  static_cast<std::size_t>(first.buffer().bytes())}});
    return;
  }
  parts_.clear();
  for (const Command& part : parts) {
    parts_.push_back({&resources_.stream(part.stream),
                      resources_.at<float>(part.device(), part.writes[0].begin)});
  }
  resources_.groups()
      .among_replicas(first.device())
      .run(exchange_of(program_, first), parts_, first.buffer().bytes() / size_of(DType::float32));
}

void Executor::complete_oldest() {
  const Running& oldest = running_.front();
  guarded(oldest.io.step, [&] {
    for (const std::unique_ptr<core::Event>& event : oldest.block->events) {
      if (!event->finished()) {
        event->synchronize();
      }
    }
    if (oldest.block->gather) {
      oldest.block->gather->collect(oldest.io.collect);
      return;
    }
    const Track& track = tracks_[static_cast<std::size_t>(oldest.segment)];
    for (const std::size_t position : track.downloads) {
      const Command& command = program_.segment(oldest.segment).commands[position];
      oldest.io.collect(command, oldest.block->memory.get() + track.host_offsets[position]);
    }
  });
  if (oldest.io.done) {
    oldest.io.done(nullptr);
  }
  running_.pop_front();
  ++completed_;
}

void Executor::poll() {
  for (bool ended = true; ended;) {
    guarded(running_.empty() ? 0 : running_.front().io.step, [&] {
      const auto finished = [](const std::unique_ptr<core::Event>& event) {
        return event->finished();
      };
      const Block* block = running_.empty() ? nullptr : running_.front().block;
      ended = block != nullptr &&
              std::all_of(block->events.begin(), block->events.end(), finished) &&
              (!block->gather || block->gather->arrived());
    });
    if (ended) {
      complete_oldest();
    }
  }
}

void Executor::wait(Ticket ticket) {
  guarded(0, [] {});
  const auto start = std::chrono::steady_clock::now();
  while (completed_ < ticket) {
    complete_oldest();
  }
  caller_since_ += std::chrono::steady_clock::now() - start;
}

void Executor::enqueue(const std::function<void()>& work) {
  guarded(0, work);
}

void Executor::after_uploads(Ticket ticket, const std::function<void(core::Event&)>& use) {
  if (ticket <= completed_) {
    return;
  }
  guarded(0, [&] {
    const Running& run = running_.at(ticket - completed_ - 1);
    const std::vector<int>& streams = tracks_[static_cast<std::size_t>(run.segment)].host_streams;
    for (std::size_t i = 0; i < streams.size(); ++i) {
      if (streams[i] % planning::kLanes == static_cast<int>(planning::Lane::upload)) {
        use(*run.block->events[i]);
      }
    }
  });
}

void Executor::synchronize() {
  wait(completed_ + std::ssize(running_));
  guarded(0, [&] { resources_.synchronize(); });
}

}  // namespace millrace::runtime
