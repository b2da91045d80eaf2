// The CUDA runtime: allocations, copies and fills.

#include <algorithm>
#include <cstring>

#include "simgpu/machine/machine.hpp"

namespace simgpu {
namespace {

Allocation& allocate(std::size_t bytes, bool pinned) {
  Machine& state = machine();
  require_may_block();
  require(bytes > 0, cudaErrorInvalidValue, "an empty allocation gives a null pointer");
  const int device = current_device();
  Counters& counters = state.counters(device);
  const auto room = static_cast<std::size_t>(state.free_bytes(device));
  constexpr std::size_t kHostBytes = std::size_t{256} << 30U;
  if ((state.allocations_until_failure > 0 && --state.allocations_until_failure == 0) ||
      bytes > (pinned ? kHostBytes : room)) {
    throw Failure{cudaErrorMemoryAllocation};
  }
  const auto content = state.config.execution >= Execution::no_kernels
                           ? Mapping::Content::zeros
                           : Mapping::Content::not_a_number;
  static const bool plain = number_setting("SIMGPU_PLAIN_POINTERS", 0) != 0;
  // The key is known only once the entry exists.
  auto entry = state.allocations.extract(
      state.allocations.try_emplace(0, bytes, device, pinned, plain, content).first);
  const Allocation& made = entry.mapped();
  if (made.storage.data() == nullptr || made.data() == nullptr ||
      made.page_slots.data() == nullptr) {
    throw Failure{cudaErrorMemoryAllocation};
  }
  entry.key() = made.span.begin;
  ++counters.allocations;
  ++counters.live_handles;
  counters.live_bytes += pinned ? 0 : static_cast<std::int64_t>(bytes);
  return state.allocations.insert(std::move(entry)).position->second;
}

/// Freeing waits for the owner's work, but not for another device's copy that uses the memory.
void deallocate(void* pointer, bool pinned) {
  if (pointer == nullptr) {
    current_device();
    return;
  }
  Machine& state = machine();
  const auto found = state.allocations.find(address_of(pointer));
  require(found != state.allocations.end() && found->second.pinned == pinned, cudaErrorInvalidValue,
          "the pointer is not a live allocation of that kind");
  require_may_block();
  current_device();
  const Allocation& allocation = found->second;
  host_wait(allocation.device, state.timeline.tails(pinned ? kNoDevice : allocation.device));
  if (const Task* user = allocation.history.unseen_by(state.timeline.host_clock())) {
    report(text(state.call, ": races with ", user->describe()));
  }
  Counters& counters = state.counters(allocation.device);
  --counters.live_handles;
  counters.live_bytes -= pinned ? 0 : static_cast<std::int64_t>(allocation.span.size());
  state.allocations.erase(found);
}

void require_pinned(Span span, int device) {
  const Allocation* allocation = find_allocation(span.begin);
  if (allocation == nullptr) {
    misuse({cudaErrorInvalidValue}, "a copy with pageable host memory can block the host");
  }
  require(allocation->pinned, cudaErrorInvalidValue, "the host side is device memory");
  require(span.size() <= allocation->span.end - span.begin, cudaErrorInvalidValue,
          "the host side runs past the end of its allocation");
  require(allocation->portable || allocation->device == device, cudaErrorInvalidValue,
          "the host side is pinned for device ", allocation->device, " alone");
}

struct Copy {
  Span to;
  Span from;
  int to_device = kNoDevice;
  int from_device = kNoDevice;

  [[nodiscard]] Kind kind() const {
    if (to_device == kNoDevice || from_device == kNoDevice) {
      return to_device == kNoDevice ? Kind::download : Kind::upload;
    }
    return to_device == from_device ? Kind::device_copy : Kind::peer_copy;
  }

  void cross_link(std::byte* delivered) const {
    Machine& state = machine();
    const bool direct = state.device(to_device).enabled_peers.contains(from_device) ||
                        state.device(from_device).enabled_peers.contains(to_device);
    const auto bytes = static_cast<std::int64_t>(to.size());
    state.counters(to_device).bytes_peer += bytes;
    state.counters(to_device).bytes_staged += direct ? 0 : bytes;
    if (direct && state.config.peer_access == PeerAccess::corrupting) {
      for (std::size_t at = to.size() / 2; at < to.size(); at += kPageBytes) {
        delivered[at] ^= std::byte{0x40};
      }
    }
  }

  void operator()(Task& task) const {
    const std::byte* source = touch(task, from, Access::read);
    std::byte* destination = touch(task, to, Access::write);
    std::memcpy(destination, source, to.size());
    const std::int64_t bytes = task.work->bytes;
    task.bytes_read = from_device == kNoDevice ? 0 : bytes;
    task.bytes_written = to_device == kNoDevice ? 0 : bytes;
    if (kind() == Kind::upload) {
      machine().counters(task.device).bytes_uploaded += bytes;
      check_sources(&task);
    } else if (kind() == Kind::download) {
      machine().counters(task.device).bytes_downloaded += bytes;
    } else if (kind() == Kind::peer_copy) {
      cross_link(destination);
    }
  }
};

const Task* enqueue_copy(Stream& stream, const Copy& copy) {
  require(stream.device == copy.to_device || stream.device == copy.from_device,
          cudaErrorInvalidValue, "neither side of the copy belongs to device ", stream.device,
          ", the stream's");
  require(!copy.to.overlaps(copy.from), cudaErrorInvalidValue, "source and destination overlap");
  const Task* task = enqueue(stream, {.kind = copy.kind(),
                                      .name = machine().call,
                                      .bytes = static_cast<std::int64_t>(copy.to.size()),
                                      .source = reinterpret_cast<const void*>(copy.from.begin),
                                      .run = copy});
  machine().counters(stream.device).copies += task != nullptr ? 1 : 0;
  return task;
}

int owner_of_side(Span span, bool on_host, const Stream& stream, const char* what) {
  if (on_host) {
    require_pinned(span, stream.device);
    return kNoDevice;
  }
  return require_device_memory(span, what).device;
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** pointer, std::size_t bytes) {
  return runtime_call(__func__, Role::work, [&] { *pointer = allocate(bytes, false).data(); });
}

cudaError_t cudaHostAlloc(void** pointer, std::size_t bytes, unsigned flags) {
  return runtime_call(__func__, Role::work, [&] {
    Allocation& allocation = allocate(bytes, true);
    allocation.portable = (flags & cudaHostAllocPortable) != 0;
    *pointer = allocation.data();
  });
}

cudaError_t cudaFree(void* pointer) {
  return runtime_call(__func__, Role::release, [&] { deallocate(pointer, false); });
}

cudaError_t cudaFreeHost(void* pointer) {
  return runtime_call(__func__, Role::release, [&] { deallocate(pointer, true); });
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return runtime_call(__func__, Role::work, [&] {
    *total = static_cast<std::size_t>(machine().memory_bytes());
    *free = static_cast<std::size_t>(machine().free_bytes(current_device()));
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return runtime_call(__func__, Role::work, [&] {
    current_device();
    *attributes = {.type = cudaMemoryTypeUnregistered, .device = cudaInvalidDeviceId};
    if (const Allocation* allocation = find_allocation(address_of(pointer))) {
      attributes->type = allocation->pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
      attributes->device = allocation->device;
    }
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return runtime_call(__func__, Role::work, [&] {
    Stream& target = find_stream(stream);
    require(kind != cudaMemcpyHostToHost && kind != cudaMemcpyDefault, cudaErrorInvalidValue,
            "the direction must be stated, and involve a device");
    if (count == 0) {
      return;
    }
    const auto bytes = static_cast<std::int64_t>(count);
    Copy copy{Span::of(to, bytes), Span::of(from, bytes)};
    copy.to_device =
        owner_of_side(copy.to, kind == cudaMemcpyDeviceToHost, target, "the destination");
    copy.from_device =
        owner_of_side(copy.from, kind == cudaMemcpyHostToDevice, target, "the source");
    const Task* task = enqueue_copy(target, copy);
    if (kind == cudaMemcpyHostToDevice) {
      watch_source(*task, from, bytes);
    }
  });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                                std::size_t count, cudaStream_t stream) {
  return runtime_call(__func__, Role::work, [&] {
    Stream& target = find_stream(stream);
    require(!target.capture, cudaErrorStreamCaptureUnsupported, "not allowed during a capture");
    if (count == 0) {
      return;
    }
    const auto bytes = static_cast<std::int64_t>(count);
    const Copy copy{Span::of(to, bytes), Span::of(from, bytes), to_device, from_device};
    require_memory_of(to_device, copy.to, "the destination");
    require_memory_of(from_device, copy.from, "the source");
    enqueue_copy(target, copy);
  });
}

cudaError_t cudaMemsetAsync(void* pointer, int value, std::size_t count, cudaStream_t stream) {
  return runtime_call(__func__, Role::work, [&] {
    Stream& target = find_stream(stream);
    if (count == 0) {
      return;
    }
    const auto bytes = static_cast<std::int64_t>(count);
    const Span span = Span::of(pointer, bytes);
    require_current(target, "stream");
    require_memory_of(target.device, span, "the destination");
    const auto run = [span, value](Task& task) {
      fill_mapped(touch(task, span, Access::write), value, span.size());
      task.bytes_written = task.work->bytes;
    };
    if (enqueue(target, {.kind = Kind::fill, .name = machine().call, .bytes = bytes, .run = run})) {
      ++machine().counters(target.device).copies;
    }
  });
}

}  // extern "C"
}  // namespace simgpu
