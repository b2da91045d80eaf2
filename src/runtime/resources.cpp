#include "runtime/resources.hpp"

#include <algorithm>
#include <cstring>
#include <set>
#include <tuple>

#include "nn/layers/custom.hpp"
#include "support/text.hpp"

namespace millrace::runtime {
namespace {

constexpr std::size_t kBounceBytes = 4 << 20;

void require_suitable(const planning::Program& program, const LocalPart& local,
                      const Devices& devices) {
  const int needed = local.devices();
  if (devices.size() != needed) {
    support::fail(
        "the plan needs {} devices{} ({} for each of {} replicas) but {} were given; list that "
        "many, repeating a name if stages are to share a device",
        needed, needed < program.device_count() ? " in each process" : "", program.part_width(),
        local.replicas(), devices.size());
  }
  nn::require_runs_on(program.network, devices.info(0));
}

}  // namespace

Resources::Resources(const planning::Program& program, const Devices& devices,
                     const core::OpsOptions& options, std::int64_t host_bytes, Processes processes)
    : program_(program),
      processes_(std::move(processes)),
      local_(program, processes_),
      devices_(devices),
      progress_(spans_processes() ? processes_.peers()->open_channel() : nullptr) {
  require_suitable(program, local_, devices);
  require_memory(host_bytes);
  bounce_ = first_device().allocate_pinned(kBounceBytes);
  create_streams();
  // The vendors' libraries start before the arenas exist. Checking an engine needs the room that
  // those will take, and only afterwards is it known how much the libraries have left.
  std::vector<std::byte*> workspaces;
  if (!first_device().traits().host_memory) {
    for (int index = local_.first_device; index < local_.end_device; ++index) {
      workspaces.push_back(
          arenas_.emplace_back(device(index).allocate(program.workspace_bytes())).get());
    }
    create_ops(options, workspaces);
  }
  rely_on_peers();
  groups_ = std::make_unique<Groups>(program, local_, devices_, processes_);
  arenas_.clear();
  workspaces.clear();
  require_memory(host_bytes);
  arenas_.resize(local_.first_device);
  for (int index = local_.first_device; index < local_.end_device; ++index) {
    arenas_.push_back(device(index).allocate(program.layout_of(index).memory.total()));
    workspaces.push_back(at(index, program.layout_of(index).workspace));
  }
  create_ops(options, workspaces);
}

Resources::~Resources() {
  quiesce();
}

void Resources::require_memory(std::int64_t host_bytes) const {
  const bool on_host = first_device().traits().host_memory;
  for (int index = local_.first_device; index < local_.end_device; ++index) {
    std::int64_t needed = on_host ? host_bytes : 0;
    std::int64_t activations = 0;
    for (int other = local_.first_device; other < local_.end_device; ++other) {
      if (on_host || &device(other) == &device(index)) {
        needed += program_.layout_of(other).memory.total();
        activations += program_.layout_of(other).memory.activations;
      }
    }
    const std::int64_t available = device(index).free_bytes();
    const std::int64_t reserved = device(index).traits().reserved_bytes;
    if (needed + reserved > available) {
      support::fail<OutOfMemory>(
          "the plan needs {} of memory on {} ({} of it for activations) but {} is free{}; use "
          "smaller micro-batches, a smaller batch, recomputation or more devices",
          support::format_bytes(needed), on_host ? "the host" : device(index).info().name,
          support::format_bytes(activations), support::format_bytes(available),
          on_host ? " within any cgroup limit"
                  : fmt::format(", of which {} must stay so for graphs and kernels",
                                support::format_bytes(reserved)));
    }
    if (on_host) {
      return;
    }
  }
}

void Resources::make_room_for_packed_weights() {
  constexpr std::int64_t kMargin = 4;
  if (!first_device().traits().host_memory || program_.rows[0].size() < 2 ||
      program_.options.inference_only || program_.options.recompute) {
    return;
  }
  const auto wanted = [&](int index) { return 2 * program_.layout_of(index).memory.weights; };
  std::int64_t spare = first_device().free_bytes();
  for (int index = 0; index < program_.device_count(); ++index) {  // Others may share the host.
    spare -= program_.layout_of(index).memory.total() + kMargin * wanted(index);
  }
  for (int index = local_.first_device; spare > 0 && index < local_.end_device; ++index) {
    if (wanted(index) > 0) {
      packed_weights_[index] = {device(index).allocate(wanted(index)), wanted(index)};
    }
  }
}

void Resources::announce(planning::SegmentKind segment) const {
  const bool repeats = segment == planning::SegmentKind::forward_backward ||
                       segment == planning::SegmentKind::accumulate;
  for (const auto& [index, room] : packed_weights_) {
    ops(index).keep_weights({room.first.get(), repeats ? room.second : 0});
  }
  if (segment != planning::SegmentKind::evaluate || program_.splits_replicas()) {
    rely_on_peers();
  }
}

void Resources::create_streams() {
  std::set<int> used;
  std::set<std::pair<int, int>> links;
  for (int index = local_.first_device; index < local_.end_device; ++index) {
    used.insert(planning::stream_of(index, planning::Lane::compute));
    if (spans_processes()) {
      used.insert(planning::stream_of(index, planning::Lane::communication));
    }
  }
  for (const planning::Segment& segment : program_.segments) {
    for (const planning::Command& command : segment.commands) {
      if (!local_.owns(command.device())) {
        continue;
      }
      used.insert(command.stream);
      if (command.kind == planning::CommandKind::copy) {
        links.insert(std::minmax(command.reads[0].device, command.writes[0].device));
      }
    }
  }
  for (const auto& [first, second] : links) {
    if (first != planning::kHost && &device(first) != &device(second)) {
      device(first).connect(device(second));
    }
  }
  streams_.resize(static_cast<std::size_t>(local_.end_device) * planning::kLanes);
  for (const int index : used) {
    const auto lane = static_cast<planning::Lane>(index % planning::kLanes);
    const core::StreamRole role = lane == planning::Lane::compute ? core::StreamRole::compute
                                  : lane == planning::Lane::communication
                                      ? core::StreamRole::communication
                                      : core::StreamRole::copy;
    streams_[index] = device(index / planning::kLanes).create_stream(role);
  }
}

void Resources::create_ops(core::OpsOptions options, const std::vector<std::byte*>& workspaces) {
  ops_.clear();
  ops_.resize(local_.first_device);
  for (std::byte* workspace : workspaces) {
    const auto index = static_cast<int>(ops_.size());
    options.workspace = {workspace, static_cast<std::size_t>(program_.options.workspace_bytes)};
    options.branch_workspace = {workspace + options.workspace.size(),
                                static_cast<std::size_t>(program_.branch_bytes)};
    ops_.push_back(device(index).create_ops(compute_stream(index), options));
  }
  for (int index = 0; index < planning::kSegments; ++index) {
    std::set<std::tuple<int, int, planning::Phase, int, int, core::Runs>> seen;
    for (const planning::Command& command : program_.segments[index].commands) {
      if (command.kind == planning::CommandKind::compute && local_.owns(command.device()) &&
          seen.emplace(command.stream, command.stage, command.phase, command.first_instruction,
                       command.end_instruction, command.rows.runs)
              .second) {
        prepare(static_cast<planning::SegmentKind>(index), command);
      }
    }
  }
}

void Resources::prepare(planning::SegmentKind segment, const planning::Command& command) const {
  for (const planning::Instruction& instruction : program_.instructions(segment, command)) {
    if (instruction.kind == planning::InstructionKind::sum) {
      continue;
    }
    const nn::Node& node = program_.network.nodes[instruction.node];
    const auto in_context = [&](const Error& error) {
      return fmt::format("layer '{}' (stage {}, {}, micro-batches of {} rows): {}", node.name,
                         command.stage, device(command.device()).info().name, command.rows.count,
                         error.what());
    };
    try {
      instruction.layer->prepare(
          instruction.pass(),
          {.ops = &ops(command.device()),
           .mode = segment == planning::SegmentKind::evaluate ? Mode::evaluate : Mode::train,
           .rows = command.rows.count,
           .runs = command.rows.runs});
    } catch (const OutOfMemory& error) {
      throw OutOfMemory(in_context(error));
    } catch (const InvalidArgument& error) {
      throw InvalidArgument(in_context(error));
    }
  }
}

void Resources::rely_on_peers() const {
  if (progress_) {
    progress_->announce();
  }
}

void Resources::synchronize() const {
  for (const std::unique_ptr<core::Stream>& stream : streams_) {
    if (stream) {
      stream->synchronize();
    }
  }
}

void Resources::quiesce() const noexcept {
  for (const std::unique_ptr<core::Stream>& stream : streams_) {
    try {
      if (stream) {
        stream->synchronize();
      }
    } catch (const std::exception&) {
      continue;  // A failed stream runs nothing more, and the others still have to be waited for.
    }
  }
}

core::Event& Resources::mark(int stream) const {
  std::unique_ptr<core::Event>& event = marks_[stream];
  if (!event) {
    event = device(stream / planning::kLanes).create_event(core::EventKind::ordering);
  }
  streams_[stream]->record(*event);
  return *event;
}

void Resources::join_streams() const {
  for (int index = 0; index < std::ssize(streams_); ++index) {
    if (streams_[index] && streams_[index].get() != &compute_stream(index / planning::kLanes)) {
      compute_stream(index / planning::kLanes).wait(mark(index));
    }
  }
}

void Resources::hold(CUstream_st* stream) const {
  for (int index = 0; index < std::ssize(streams_); ++index) {
    if (streams_[index]) {
      mark(index).hold(stream);
    }
  }
}

void Resources::wait_for(CUevent_st* event) const {
  for (const std::unique_ptr<core::Stream>& stream : streams_) {
    if (stream) {
      stream->wait_for_foreign(event);
    }
  }
}

void Resources::write(int device, std::int64_t offset, std::span<const std::byte> bytes) const {
  for (std::size_t done = 0; done < bytes.size(); done += kBounceBytes) {
    const std::size_t size = std::min(kBounceBytes, bytes.size() - done);
    std::memcpy(bounce_.get(), &bytes[done], size);
    compute_stream(device).upload(at(device, offset) + done, bounce_.get(), size);
    compute_stream(device).synchronize();
  }
}

void Resources::read(int device, std::int64_t offset, std::span<std::byte> bytes) const {
  for (std::size_t done = 0; done < bytes.size(); done += kBounceBytes) {
    const std::size_t size = std::min(kBounceBytes, bytes.size() - done);
    compute_stream(device).download(bounce_.get(), at(device, offset) + done, size);
    compute_stream(device).synchronize();
    std::memcpy(&bytes[done], bounce_.get(), size);
  }
}

void Resources::zero(int device, std::int64_t offset, std::int64_t bytes) const {
  if (bytes > 0) {
    compute_stream(device).fill_zero(at(device, offset), bytes);
    compute_stream(device).synchronize();
  }
}

// The tensor may lie on a GPU where we have no stream, so it is first copied to our workspace.
Tensor Resources::fetch(const TensorView& view) const {
  if (view.residence != Residence::gpu) {
    return Tensor(view);
  }
  Tensor copy(view.dtype, view.shape);
  const int device = local_.first_device;
  const std::int64_t workspace = program_.layout_of(device).workspace;
  for (std::int64_t done = 0; done < view.bytes(); done += core::kMinimumWorkspace) {
    const std::int64_t size = std::min(core::kMinimumWorkspace, view.bytes() - done);
    compute_stream(device).copy_from_gpu(at(device, workspace), view.gpu,
                                         static_cast<const std::byte*>(view.data) + done, size);
    read(device, workspace, copy.bytes().subspan(done, size));
  }
  return copy;
}

}  // namespace millrace::runtime
