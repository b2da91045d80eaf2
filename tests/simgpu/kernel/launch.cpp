// A kernel's launch: its limits, and the judgement of the bytes that it touched.

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "simgpu/kernel/grid.hpp"
#include "simgpu/machine/machine.hpp"

namespace simgpu {

constinit PageCache read_pages;
constinit PageCache written_pages;

namespace {

constexpr std::size_t kMostArgumentBytes = 32764;

using PageMarks = std::array<std::uint16_t, kPageBytes / 16>;

struct TouchedPage {
  Address address;
  std::uint32_t* slot;
  PageMarks* marks;
};

struct RunningKernel {
  int device = 0;
  std::vector<TouchedPage> read;
  std::vector<TouchedPage> written;
};

RunningKernel* running_kernel = nullptr;

/// All clear between kernels. Never destroyed, because static objects may still run kernels.
PageMarks& pooled_marks(std::size_t slot) {
  static auto& pool = *new std::deque<PageMarks>;
  if (slot >= pool.size()) {
    pool.resize(slot + 1);
  }
  return pool[slot];
}

/// Why the running kernel may not touch a page; empty if it may.
std::string objection_to(const Allocation* allocation) {
  const int device = running_kernel->device;
  if (allocation == nullptr) {
    return "touches an address that is out of bounds, freed, null or the host's";
  }
  if (allocation->pinned) {
    return "touches host memory, which would hide a transfer";
  }
  if (allocation->device != device &&
      !machine().device(device).enabled_peers.contains(allocation->device)) {
    return text("touches memory of device ", allocation->device, " without peer access");
  }
  return {};
}

void extend(std::vector<Span>& spans, Address begin, Address end) {
  if (!spans.empty() && spans.back().end == begin) {
    spans.back().end = end;
  } else {
    spans.push_back({begin, end});
  }
}

void add_marked_bytes(const TouchedPage& page, std::vector<Span>& spans) {
  std::uint16_t common = 0xFFFF;
  for (const std::uint16_t marks : *page.marks) {
    common &= marks;
  }
  if (common == 0xFFFF) {
    extend(spans, page.address, page.address + kPageBytes);
    return;
  }
  for (std::size_t offset = 0; offset < kPageBytes; offset += 64) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, &(*page.marks)[offset / 16], sizeof(bits));
    while (bits != 0) {
      const int first = std::countr_zero(bits);
      const int end = first + std::countr_one(bits >> first);
      bits = end == 64 ? 0 : bits >> end << end;
      extend(spans, page.address + offset + first, page.address + offset + end);
    }
  }
}

/// Gives the marked bytes as maximal spans, and clears the marks and the cache.
std::vector<Span> collect_spans(PageCache& cache, std::vector<TouchedPage>& pages) {
  std::stable_sort(pages.begin(), pages.end(), [](const TouchedPage& a, const TouchedPage& b) {
    return a.address < b.address;
  });
  std::vector<Span> spans;
  for (const TouchedPage& page : pages) {
    add_marked_bytes(page, spans);
    cache.entry(page.address) = {};
    *page.slot = 0;
    page.marks->fill(0);
  }
  return spans;
}

void run_kernel(Task& task, const Launch& launch) {
  if (machine().config.execution == Execution::no_kernels) {
    return;
  }
  RunningKernel kernel{task.device};
  running_kernel = &kernel;
  const KernelFault fault =
      run_grid(launch, machine().config.seed * 1000003 + static_cast<std::uint64_t>(task.id),
               machine().config.execution == Execution::first_block);
  running_kernel = nullptr;
  const std::vector<Span> reads = collect_spans(read_pages, kernel.read);
  const std::vector<Span> writes = collect_spans(written_pages, kernel.written);
  task.bytes_read = std::exchange(read_pages.bytes, 0);
  task.bytes_written = std::exchange(written_pages.bytes, 0);
  if (fault.status != cudaSuccess) {
    device_fault(task, fault.status, fault.what);
  }
  Counters& counters = machine().counters(task.device);
  counters.kernel_bytes_read += task.bytes_read;
  counters.kernel_bytes_written += task.bytes_written;
  std::map<const Allocation*, Address> ends;
  for (const Access access : {Access::read, Access::write}) {
    for (const Span& span : access == Access::read ? reads : writes) {
      touch(task, span, access);
      counters.kernel_footprint += static_cast<std::int64_t>(span.size());
      Address& end = ends[find_allocation(span.begin)];
      end = std::max(end, span.end);
    }
  }
  for (const auto& entry : ends) {
    task.furthest.push_back(reinterpret_cast<const void*>(entry.second));
  }
}

bool within(dim3 size, unsigned x, unsigned y, unsigned z) {
  return size.x >= 1 && size.y >= 1 && size.z >= 1 && size.x <= x && size.y <= y && size.z <= z;
}

std::int64_t volume(dim3 size) {
  return std::int64_t{size.x} * size.y * size.z;
}

}  // namespace

std::byte* PageCache::miss(std::uintptr_t address, std::size_t size) {
  alignas(kWidestAccess) static std::byte harmless[kPageBytes];
  if (address % size != 0) {
    raise_fault(cudaErrorMisalignedAddress, text("makes a misaligned ", size, "-byte access"));
    return harmless;
  }
  const Address page = address & ~kOffsetMask;
  const Allocation* allocation = find_allocation(page);
  const std::string objection = objection_to(allocation);
  if (!objection.empty()) {
    raise_fault(cudaErrorIllegalAddress, objection);
    return harmless;
  }
  RunningKernel& kernel = *running_kernel;
  const Access access = this == &read_pages ? Access::read : Access::write;
  std::uint32_t& slot = allocation->page_slot(page, access);
  std::byte* storage = allocation->bytes_at(page);
  if (slot == 0) {
    slot = static_cast<std::uint32_t>(kernel.read.size() + kernel.written.size() + 1);
    (access == Access::read ? kernel.read : kernel.written)
        .push_back({page, &slot, &pooled_marks(slot)});
    // Threads come in a scrambled order, which the processor's own prefetching cannot follow.
    for (std::size_t offset = 0; offset < kPageBytes; offset += 64) {
      __builtin_prefetch(storage + offset, 0, 2);
    }
  }
  const Entry& cached = entry(address) = {page, storage, pooled_marks(slot).data()};
  return mark(cached, address, size);
}

cudaError_t launch_kernel(cudaStream_t stream, const Launch& launch) {
  return runtime_call("cudaLaunchKernel", Role::work, [&] {
    const dim3 grid = launch.grid;
    const dim3 block = launch.block;
    require(within(grid, 0x7FFFFFFF, 65535, 65535), cudaErrorInvalidConfiguration, "a grid of ",
            grid.x, " x ", grid.y, " x ", grid.z, " is outside the launch limits");
    require(within(block, 1024, 1024, 64) && volume(block) <= 1024, cudaErrorInvalidConfiguration,
            "a block of ", block.x, " x ", block.y, " x ", block.z,
            " is outside the launch limits");
    require(launch.argument_bytes <= kMostArgumentBytes, cudaErrorInvalidValue,
            "the arguments are larger than the launch limits allow");
    require(machine().compute_capability() >= 75, cudaErrorNoKernelImageForDevice,
            "CUDA 13 has no code for a GPU before sm_75");
    enqueue_launch(find_stream(stream),
                   {.kind = Kind::kernel,
                    .kernel = launch.kernel,
                    .blocks = volume(grid),
                    .threads = volume(block),
                    .run = [launch](Task& task) { run_kernel(task, launch); }});
  });
}

}  // namespace simgpu
