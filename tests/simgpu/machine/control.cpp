// The functions of simgpu.hpp that only read or set the machine's state.

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

#include "simgpu/machine/machine.hpp"

namespace simgpu {
namespace {

constexpr std::int64_t Counters::*kCounterFields[] = {
    &Counters::contexts,
    &Counters::kernel_launches,
    &Counters::graph_launches,
    &Counters::captures,
    &Counters::copies,
    &Counters::collectives,
    &Counters::convolution_plans,
    &Counters::allocations,
    &Counters::host_waits,
    &Counters::live_handles,
    &Counters::live_bytes,
    &Counters::bytes_uploaded,
    &Counters::bytes_downloaded,
    &Counters::bytes_peer,
    &Counters::bytes_staged,
    &Counters::kernel_bytes_read,
    &Counters::kernel_bytes_written,
    &Counters::kernel_footprint,
    &Counters::vendor_bytes_read,
    &Counters::vendor_bytes_written,
};
static_assert(std::size(kCounterFields) == sizeof(Counters) / sizeof(std::int64_t));

const Task& logged_task(OperationId id) {
  return machine().timeline.tasks().at(static_cast<std::size_t>(id));
}

Operation log_entry(const Task& task) {
  Operation entry{.id = task.id,
                  .kind = task.work->kind,
                  .name = task.name(),
                  .range = task.range ? *task.range : "",
                  .device = task.device,
                  .stream = task.stream,
                  .priority = task.priority,
                  .in_graph = task.in_graph,
                  .bytes = task.work->bytes,
                  .source = task.work->source,
                  .blocks = task.work->blocks,
                  .threads = task.work->threads,
                  .finished = task.finished,
                  .bytes_read = task.bytes_read,
                  .bytes_written = task.bytes_written,
                  .furthest = task.furthest};
  for (const Task* earlier : task.predecessors) {
    entry.predecessors.push_back(earlier->id);
  }
  return entry;
}

std::vector<Span> merged_spans(std::vector<Range> ranges) {
  std::sort(ranges.begin(), ranges.end(), [](const Range& left, const Range& right) {
    return address_of(left.data) < address_of(right.data);
  });
  std::vector<Span> spans;
  for (const Range& range : ranges) {
    const Span span = Span::of(range.data, range.bytes);
    if (!spans.empty() && span.begin <= spans.back().end) {
      spans.back().end = std::max(spans.back().end, span.end);
    } else if (span.size() > 0) {
      spans.push_back(span);
    }
  }
  return spans;
}

/// Not an API call: it is not counted, cannot be made to fail, and needs no context.
void control_stream(const char* name, void* stream, const std::function<void(Stream&)>& body) {
  const auto lock = lock_machine();
  machine().call = name;
  try {
    body(find_stream(stream));
  } catch (const Failure&) {
    return;  // Already recorded as a violation, or the capture had been invalidated.
  }
}

}  // namespace

std::string setting(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

int number_setting(const char* name, int fallback) {
  const std::string value = setting(name, "");
  if (value.size() > 9 || value.find_first_not_of("0123456789") != std::string::npos) {
    throw std::invalid_argument(text(name, " must be a whole number below 10^9, not ", value));
  }
  return value.empty() ? fallback : std::stoi(value);
}

std::optional<int> current_context() {
  const auto lock = lock_machine();
  const int context = thread_state().context;
  return context == kNoDevice ? std::nullopt : std::optional(context);
}

Counters& Counters::operator+=(const Counters& other) {
  for (const auto field : kCounterFields) {
    this->*field += other.*field;
  }
  return *this;
}

Counters Counters::operator-(const Counters& earlier) const {
  Counters difference = *this;
  for (const auto field : kCounterFields) {
    difference.*field -= earlier.*field;
  }
  return difference;
}

Counters counters() {
  const auto lock = lock_machine();
  Counters total = machine().host_counters;
  for (const Device& device : machine().devices) {
    total += device.counters;
  }
  return total;
}

Counters counters(int device) {
  const auto lock = lock_machine();
  return machine().devices.at(static_cast<std::size_t>(device)).counters;
}

OperationId next_operation() {
  const auto lock = lock_machine();
  return static_cast<OperationId>(machine().timeline.tasks().size());
}

std::vector<Operation> operations(OperationId first) {
  const auto lock = lock_machine();
  std::vector<Operation> result;
  for (OperationId id = first; id < next_operation(); ++id) {
    result.push_back(log_entry(logged_task(id)));
  }
  return result;
}

bool ordered(OperationId a, OperationId b) {
  const auto lock = lock_machine();
  return a != b && logged_task(a).seen_by(logged_task(b).clock);
}

double critical_path(const std::function<double(const Operation&)>& cost, OperationId first) {
  std::vector<double> ends;
  double longest = 0;
  for (const Operation& operation : operations(first)) {
    double start = 0;
    for (const OperationId earlier : operation.predecessors) {
      if (earlier >= first) {
        start = std::max(start, ends.at(static_cast<std::size_t>(earlier - first)));
      }
    }
    ends.push_back(start + cost(operation));
    longest = std::max(longest, ends.back());
  }
  return longest;
}

std::vector<HostWait> host_waits() {
  const auto lock = lock_machine();
  return machine().host_waits;
}

std::int64_t api_calls() {
  const auto lock = lock_machine();
  return machine().calls;
}

void fail_call(std::int64_t nth, const std::string& function) {
  const auto lock = lock_machine();
  machine().calls_until_failure = nth;
  machine().failing_function = function;
}

void fail_allocation(std::int64_t nth) {
  const auto lock = lock_machine();
  machine().allocations_until_failure = nth;
}

void set_execution(Execution execution) {
  const auto lock = lock_machine();
  machine().config.execution = execution;
}

void fail_captures(bool fail) {
  const auto lock = lock_machine();
  machine().captures_fail = fail;
}

void refuse_convolutions(std::int64_t count) {
  const auto lock = lock_machine();
  machine().convolutions_to_refuse = count;
}

void spoil_engines(std::int64_t count) {
  const auto lock = lock_machine();
  machine().engines_to_spoil = count;
}

void fail_network(Outage outage, std::int64_t nth) {
  const auto lock = lock_machine();
  machine().outage = outage;
  machine().collectives_until_outage = nth;
}

void fail_kernel(int device, std::int64_t nth) {
  const auto lock = lock_machine();
  machine().devices.at(static_cast<std::size_t>(device)).kernels_until_fault = nth;
}

bool failure_pending() {
  const auto lock = lock_machine();
  const Machine& state = machine();
  return state.calls_until_failure > 0 || state.allocations_until_failure > 0 ||
         std::any_of(state.devices.begin(), state.devices.end(),
                     [](const Device& device) { return device.kernels_until_fault > 0; });
}

void restrict(void* stream, const std::vector<Range>& reads, const std::vector<Range>& writes) {
  std::vector<Range> both = reads;
  both.insert(both.end(), writes.begin(), writes.end());
  control_stream("simgpu::restrict", stream, [&](Stream& target) {
    target.restriction =
        std::make_shared<const Restriction>(Restriction{merged_spans(both), merged_spans(writes)});
  });
}

void unrestrict(void* stream) {
  control_stream("simgpu::unrestrict", stream, [](Stream& target) { target.restriction.reset(); });
}

void poison(void* stream, Range range) {
  const Span span = Span::of(range.data, range.bytes);
  if (span.size() == 0) {
    return;
  }
  control_stream("simgpu::poison", stream, [&](Stream& target) {
    require_device_memory(span, "the range");
    const auto run = [span](Task& task) {
      std::byte* bytes = touch(task, span, Access::write);
      if (machine().config.execution != Execution::no_kernels) {
        std::memset(bytes, kNanByte, span.size());
      }
    };
    enqueue(target, {.kind = Kind::poison, .name = "poison", .bytes = range.bytes, .run = run});
  });
}

}  // namespace simgpu
