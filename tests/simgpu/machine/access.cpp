// The checks on memory: when a call names it, and when a task touches it.

#include <algorithm>
#include <cstring>
#include <string_view>

#include "simgpu/machine/machine.hpp"

namespace simgpu {
namespace {

constexpr std::size_t kSpoiledBytes = 256 << 10;

std::size_t hash_of(const WatchedSource& source) {
  return std::hash<std::string_view>{}(
      {reinterpret_cast<const char*>(source.data), source.span.size()});
}

std::string describe_access(const Allocation& allocation, Span span, Access access) {
  return text(access == Access::write ? "writes" : "reads", " bytes ",
              span.begin - allocation.span.begin, " to ", span.end - allocation.span.begin,
              " of a ", allocation.span.size(), "-byte allocation");
}

/// The start of `span` that the sorted ranges leave uncovered, as an empty span if there is none.
Span undeclared_part(const std::vector<Span>& ranges, Span span) {
  auto next = std::upper_bound(ranges.begin(), ranges.end(), span.begin,
                               [](Address at, const Span& range) { return at < range.end; });
  if (next != ranges.end() && next->begin <= span.begin) {
    span.begin = std::min(span.end, (next++)->end);
  }
  return {span.begin, next == ranges.end() ? span.end : std::min(span.end, next->begin)};
}

void report_once(Task& task, const std::string& what) {
  if (!task.reported) {
    report(text(task.describe(), " ", what));
  }
  task.reported = true;
}

}  // namespace

Allocation* find_allocation(Address address) {
  auto& allocations = machine().allocations;
  const auto next = allocations.upper_bound(address);
  if (next == allocations.begin()) {
    return nullptr;
  }
  Allocation& allocation = std::prev(next)->second;
  return address < allocation.span.end ? &allocation : nullptr;
}

const Allocation& require_device_memory(Span span, const char* what) {
  const Allocation* allocation = find_allocation(span.begin);
  if (allocation == nullptr || allocation->pinned) {
    misuse({cudaErrorInvalidValue}, text(what, " is not device memory"));
  }
  require(span.size() <= allocation->span.end - span.begin, cudaErrorInvalidValue, what,
          " runs past the end of its allocation");
  return *allocation;
}

void require_memory_of(int device, Span span, const char* what) {
  const int owner = require_device_memory(span, what).device;
  require(owner == device, cudaErrorInvalidValue, what, " belongs to device ", owner,
          ", not to device ", device);
}

void watch_source(const Task& upload, const void* data, std::int64_t bytes) {
  WatchedSource source{&upload, static_cast<const std::byte*>(data), Span::of(data, bytes)};
  source.hash = hash_of(source);
  machine().watched.push_back(source);
}

void check_sources(const Task* upload) {
  const Clock& seen = machine().timeline.host_clock();
  std::erase_if(machine().watched, [&](const WatchedSource& source) {
    if (upload != nullptr ? source.upload != upload : !source.upload->seen_by(seen)) {
      return false;
    }
    const bool changed = hash_of(source) != source.hash;
    if (changed) {
      report(text("the host changed the pinned source of ", source.upload->describe(),
                  " before it knew that the copy had finished"));
    }
    return changed || upload == nullptr;
  });
}

void run_on_device(Task& task, const std::function<void()>& body) {
  Machine& state = machine();
  const Kind kind = task.work->kind;
  std::int64_t& countdown = state.device(task.device).kernels_until_fault;
  if ((kind == Kind::kernel || kind == Kind::convolution || kind == Kind::gemm) && countdown > 0 &&
      --countdown == 0) {
    state.device(task.device).fault = cudaErrorIllegalAddress;
  }
  if (state.fault_of(task.device) != cudaSuccess) {
    return;
  }
  try {
    body();
  } catch (const Failure& failure) {
    state.fault = failure.status;
  }
}

void device_fault(const Task& task, cudaError_t status, const std::string& what) {
  report(text(task.describe(), " ", what));
  throw Failure{status};
}

std::byte* touch(Task& task, Span span, Access access) {
  if (span.size() == 0) {
    return nullptr;
  }
  Allocation* allocation = find_allocation(span.begin);
  if (allocation == nullptr) {
    device_fault(task, cudaErrorIllegalAddress, "touches memory that is out of bounds or freed");
  }
  if (span.end > allocation->span.end) {
    device_fault(task, cudaErrorIllegalAddress,
                 text("is out of bounds: it ", describe_access(*allocation, span, access)));
  }
  if (task.restriction && !allocation->pinned) {
    const Span extra = undeclared_part(
        access == Access::write ? task.restriction->writable : task.restriction->readable, span);
    if (extra.size() > 0) {
      report_once(task, text("leaves its declared ranges: it ",
                             describe_access(*allocation, extra, access)));
    }
  }
  if (const Task* other = allocation->history.record(task, span, access)) {
    report_once(task, text("races with ", other->describe(), ": it ",
                           describe_access(*allocation, span, access)));
  }
  if (allocation->pinned && access == Access::write) {
    // The device, not the host, is changing these sources; the history has judged its order.
    std::erase_if(machine().watched,
                  [&](const WatchedSource& source) { return source.span.overlaps(span); });
  }
  return allocation->bytes_at(span.begin);
}

std::byte* touch_operand(Task& task, Span span, Access access) {
  Counters& counters = machine().counters(task.device);
  const auto bytes = static_cast<std::int64_t>(span.size());
  (access == Access::write ? counters.vendor_bytes_written : counters.vendor_bytes_read) += bytes;
  (access == Access::write ? task.bytes_written : task.bytes_read) += bytes;
  return touch(task, span, access);
}

void spoil_workspace(Task& task, Span span) {
  std::byte* bytes = touch(task, span, Access::write);
  if (bytes != nullptr && machine().config.execution == Execution::everything) {
    // Only both ends: all of a large workspace would take longer than the arithmetic.
    const std::size_t end = std::min(span.size(), kSpoiledBytes);
    std::memset(bytes, kNanByte, end);
    std::memset(bytes + span.size() - end, kNanByte, end);
  }
}

}  // namespace simgpu
