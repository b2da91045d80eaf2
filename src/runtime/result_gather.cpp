#include "runtime/result_gather.hpp"

#include <algorithm>

namespace millrace::runtime {

using planning::Command;
using planning::Lane;
using planning::SegmentKind;

bool ResultGather::is_needed(const Resources& resources, SegmentKind segment) {
  if (resources.program().splits_replicas()) {
    return segment != SegmentKind::reduce && segment != SegmentKind::evaluate;
  }
  // Unless the optimizer is sharded, every replica sees all of the same gradients.
  return resources.spans_processes() &&
         (segment == SegmentKind::forward_backward || segment == SegmentKind::accumulate ||
          (segment == SegmentKind::update && resources.program().sharded()));
}

bool ResultGather::is_download(const Command& command) {
  return command.kind == planning::CommandKind::copy && command.writes[0].device == planning::kHost;
}

ResultGather::ResultGather(const Resources& resources, SegmentKind segment)
    : resources_(resources),
      commands_(resources.program().segment(segment).commands),
      width_(resources.program().splits_replicas() ? 1 : resources.program().devices_per_replica()),
      shares_(resources.program().device_count() / width_) {
  std::vector<std::int64_t> used(resources.program().device_count(), 0);
  for (std::size_t position = 0; position < commands_.size(); ++position) {
    const Command& command = commands_[position];
    if (is_download(command)) {
      std::int64_t& end = used[command.device()];
      offsets_[position] = end;
      end += core::round_up(command.reads[0].bytes(), sizeof(double));
      std::int64_t& share = routes_[command.device() % width_].share_bytes;
      share = std::max(share, end);
    }
  }
  const LocalPart& local = resources.local();
  for (auto& [place, route] : routes_) {
    const std::int64_t bytes = route.share_bytes * shares_;
    for (int index = local.first_device + place; index < local.end_device; index += width_) {
      core::Device& device = resources.device(index);
      route.buffers.push_back(
          {index, device.allocate(bytes), device.create_event(core::EventKind::ordering)});
      // The padding travels too.
      resources.compute_stream(index).fill_zero(route.buffers.back().memory.get(), bytes);
      resources.compute_stream(index).synchronize();
    }
    core::Device& first = resources.device(route.buffers.front().device);
    route.host = first.allocate_pinned(bytes);
    route.arrived = first.create_event(core::EventKind::ordering);
  }
}

std::int64_t ResultGather::offset_of(std::size_t position) const {
  const int device = commands_[position].device();
  return resources_.program().seat_of(device) / width_ * routes_.at(device % width_).share_bytes +
         offsets_.at(position);
}

void ResultGather::deposit(std::size_t position) const {
  const Command& command = commands_[position];
  const int index = command.device();
  const Buffer& buffer =
      routes_.at(index % width_).buffers[(index - resources_.local().first_device) / width_];
  core::Device& device = resources_.device(index);
  resources_.stream(command.stream)
      .copy(device, buffer.memory.get() + offset_of(position), device,
            resources_.at(index, command.reads[0].begin), command.reads[0].bytes());
}

void ResultGather::exchange() const {
  std::vector<core::Collective::Part> parts;
  for (const auto& [place, route] : routes_) {
    parts.clear();
    for (const Buffer& buffer : route.buffers) {
      core::Stream& stream =
          resources_.stream(planning::stream_of(buffer.device, Lane::communication));
      resources_.stream(planning::stream_of(buffer.device, Lane::download)).record(*buffer.filled);
      stream.wait(*buffer.filled);
      parts.push_back({&stream, reinterpret_cast<float*>(buffer.memory.get())});
    }
    const std::int64_t bytes = route.share_bytes * shares_;
    const Groups& groups = resources_.groups();
    (resources_.program().splits_replicas() ? groups.whole_job()
                                            : groups.among_replicas(route.buffers[0].device))
        .run(core::Exchange::all_gather, parts, bytes / size_of(DType::float32));
    parts.front().stream->download(route.host.get(), parts.front().data, bytes);
    // The host fills the buffers again once it has seen `arrived`, so that must follow all parts.
    for (std::size_t other = 1; other < parts.size(); ++other) {
      parts[other].stream->record(*route.buffers[other].filled);
      parts.front().stream->wait(*route.buffers[other].filled);
    }
    parts.front().stream->record(*route.arrived);
  }
}

bool ResultGather::arrived() const {
  return std::all_of(routes_.begin(), routes_.end(),
                     [](const auto& entry) { return entry.second.arrived->finished(); });
}

void ResultGather::collect(
    const std::function<void(const Command&, const std::byte*)>& read) const {
  for (const auto& entry : routes_) {
    entry.second.arrived->synchronize();
  }
  for (const auto& entry : offsets_) {
    const Command& command = commands_[entry.first];
    read(command, routes_.at(command.device() % width_).host.get() + offset_of(entry.first));
  }
}

}  // namespace millrace::runtime
