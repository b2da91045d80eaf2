#include "simgpu/api/vendor.hpp"

#include <algorithm>

namespace simgpu {
namespace {

constexpr double kFlopsPerSecond = 1e14;

/// Skips the gaps between the lines of a matrix with a larger leading dimension.
std::byte* touch_lines(Task& task, const Operand& operand, Access access) {
  const Layout& layout = operand.layout;
  if (layout.count() != layout.sizes[2] * layout.sizes[3] || layout.strides[3] != 1 ||
      layout.strides[2] <= layout.sizes[3]) {
    return touch_operand(task, operand.span(), access);
  }
  std::byte* first = nullptr;
  for (std::int64_t line = layout.sizes[2]; line-- > 0;) {
    const auto* start = static_cast<const std::byte*>(operand.data) +
                        line * layout.strides[2] * layout.element_bytes();
    first = touch_operand(task, Span::of(start, layout.sizes[3] * layout.element_bytes()), access);
  }
  return first;
}

void run_vendor_call(Task& task, const VendorCall& call) {
  const std::byte* first = touch_lines(task, call.first, Access::read);
  const std::byte* second = touch_lines(task, call.second, Access::read);
  std::vector<const std::byte*> addends;
  for (const Operand& addend : call.addends) {
    addends.push_back(touch_lines(task, addend, Access::read));
  }
  if (call.beta != 0) {
    touch_lines(task, call.result, Access::read);
  }
  std::byte* result = touch_lines(task, call.result, Access::write);
  spoil_workspace(task, call.workspace);
  const Config& config = machine().config;
  const std::int64_t count = call.result.layout.count();
  if (config.execution == Execution::no_kernels || count == 0) {
    return;
  }
  float* sums = scratch(Scratch::result, count);
  std::fill_n(sums, count, 0.0F);
  if (config.execution == Execution::everything) {
    call.compute(gather(call.first.layout, first, call.tf32, Scratch::first),
                 gather(call.second.layout, second, call.tf32, Scratch::second), sums);
  }
  for (std::size_t index = 0; index < addends.size(); ++index) {
    const Layout& layout = call.addends[index].layout;
    const float* values = gather(layout, addends[index], false, Scratch::first);
    for (std::int64_t i = 0, period = layout.count(); i < count; ++i) {
      sums[i] += values[i % period];
    }
  }
  if (call.relu) {
    std::for_each(sums, sums + count, [&](float& sum) {
      sum = (call.relu == Relu::keeps_nan ? sum < 0 : !(sum > 0)) ? 0 : sum;
    });
  }
  if (!call.deterministic) {
    // Atomic additions land in another order each time, which moves the last bit.
    std::minstd_rand random(config.seed * 7919 + static_cast<std::uint64_t>(task.id));
    std::for_each(sums, sums + count,
                  [&](float& sum) { sum *= random() % 2 == 0 ? 1.0F : 1.0F + 0x1p-23F; });
  }
  if (call.spoiled) {
    sums[count / 3] +=
        *std::max_element(sums, sums + count) - *std::min_element(sums, sums + count) + 1;
  }
  scatter(call.result.layout, sums, call.alpha, call.beta, result);
}

}  // namespace

void enqueue_vendor_call(const LibraryHandle& handle, const VendorCall& call) {
  require_current(handle, "handle");
  Stream& stream = find_stream(handle.stream);
  if (call.workspace.size() > 0) {
    require_memory_of(handle.device, call.workspace, "the workspace");
  }
  std::vector operands{&call.first, &call.second, &call.result};
  for (const Operand& addend : call.addends) {
    operands.push_back(&addend);
  }
  for (const Operand* operand : operands) {
    const Span span = operand->span();
    if (span.size() == 0) {
      continue;
    }
    require_memory_of(handle.device, span, operand->name);
    require(span.begin % static_cast<Address>(operand->alignment) == 0, cudaErrorInvalidValue,
            operand->name, " is misaligned: it needs ", operand->alignment, " bytes");
    require(!span.overlaps(call.workspace), cudaErrorInvalidValue, operand->name,
            " overlaps the workspace");
    require(operand == &call.result || !span.overlaps(call.result.span()), cudaErrorInvalidValue,
            operand->name, " overlaps the result");
  }
  enqueue_launch(stream, {.kind = call.kind,
                          .name = call.name,
                          .seconds = call.flops / kFlopsPerSecond,
                          .run = [call](Task& task) { run_vendor_call(task, call); }});
}

void* create_library_handle(std::unique_ptr<LibraryHandle> handle) {
  require_may_block();
  handle->bytes = kLibraryHandleBytes;
  return add_object(std::move(handle), current_device());
}

void destroy_library_handle(const LibraryHandle& handle) {
  require_current(handle, "handle");
  require_may_block();
  host_wait(handle.device, machine().timeline.tails(handle.device));
  remove_object(handle);
}

void set_library_stream(LibraryHandle& handle, cudaStream_t stream) {
  require_current(handle, "handle");
  require_current(find_stream(stream), "stream");
  handle.stream = stream;
}

}  // namespace simgpu
