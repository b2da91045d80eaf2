#pragma once

// What a kernel that is compiled as C++ calls into.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>

// One kernel runs at a time, so these need not be thread-local.
inline uint3 threadIdx;
inline uint3 blockIdx;
inline dim3 blockDim;
inline dim3 gridDim;

namespace simgpu {

struct Launch {
  const void* kernel = nullptr;
  dim3 grid;
  dim3 block;
  std::size_t argument_bytes = 0;
  std::function<void()> thread;  ///< Calls the kernel with its own copy of the arguments.
};

cudaError_t launch_kernel(cudaStream_t stream, const Launch& launch);

/// `site` tells one barrier from another.
void block_barrier(int site);
/// Gives the value of lane `source`, once all lanes of `mask` have called it.
std::uint64_t warp_exchange(unsigned mask, std::uint64_t value, unsigned source);
inline unsigned current_lane = 0;

/// The pages that the running kernel has lately read, or written. A hit costs one comparison, which
/// also checks alignment, and sets one bit for each byte. The bits are judged when the kernel ends.
struct PageCache {
  static constexpr std::size_t kEntries = 1024;
  static constexpr std::uintptr_t kOffsetMask = 4095;
  static constexpr std::size_t kWidestAccess = 16;

  struct alignas(32) Entry {
    std::uintptr_t page = ~std::uintptr_t{0};
    std::byte* storage = nullptr;
    std::uint16_t* marks = nullptr;
  };

  Entry& entry(std::uintptr_t address) {
    return entries[((address >> 12U) ^ (address >> 20U)) % kEntries];
  }

  [[gnu::always_inline]] std::byte* mark(const Entry& cached, std::uintptr_t address,
                                         std::size_t size) {
    const std::uintptr_t offset = address & kOffsetMask;
    cached.marks[offset / 16] |=
        static_cast<std::uint16_t>(size == 16 ? 0xFFFFU : ((1U << size) - 1) << (offset % 16));
    bytes += static_cast<std::int64_t>(size);
    return cached.storage + offset;
  }

  /// `size` is a power of two up to kWidestAccess.
  [[gnu::always_inline]] std::byte* locate(std::uintptr_t address, std::size_t size) {
    const Entry& cached = entry(address);
    if (cached.page != (address & (~kOffsetMask | (size - 1)))) [[unlikely]] {
      return miss(address, size);
    }
    return mark(cached, address, size);
  }

  /// A type that is larger than its alignment takes several accesses.
  template <typename T>
  [[gnu::always_inline]] std::byte* locate(const T* object) {
    static_assert(sizeof(T) <= kOffsetMask);
    constexpr std::size_t kPiece = alignof(T) < kWidestAccess ? alignof(T) : kWidestAccess;
    const auto address = reinterpret_cast<std::uintptr_t>(object);
    for (std::size_t offset = kPiece; offset < sizeof(T); offset += kPiece) {
      locate(address + offset, kPiece);
    }
    return locate(address, kPiece);
  }

  /// After a fault it gives harmless memory.
  std::byte* miss(std::uintptr_t address, std::size_t size);

  Entry entries[kEntries];
  std::int64_t bytes = 0;
};

extern PageCache read_pages;
extern PageCache written_pages;

}  // namespace simgpu
