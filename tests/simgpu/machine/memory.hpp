#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "simgpu/simgpu.hpp"

namespace simgpu {

constexpr std::size_t kPageBytes = 4096;
/// NaN in every floating-point type.
constexpr int kNanByte = 0xFF;

using Address = std::uintptr_t;

inline Address address_of(const void* pointer) {
  return reinterpret_cast<Address>(pointer);
}

enum class Access : std::uint8_t { read, write };

struct Span {
  Address begin = 0;
  Address end = 0;

  static Span of(const void* data, std::int64_t bytes) {
    return {address_of(data), address_of(data) + static_cast<Address>(bytes)};
  }
  [[nodiscard]] std::size_t size() const { return end - begin; }
  [[nodiscard]] bool overlaps(const Span& other) const {
    return size() > 0 && other.size() > 0 && begin < other.end && other.begin < end;
  }
};

struct Task;

/// For each byte of an allocation, its last write and each stream's last read since. Its size
/// follows the number of distinct range boundaries, not the length of the run.
class History {
 public:
  /// Records an access, and returns an earlier one that conflicts and is not ordered before it.
  const Task* record(const Task& task, Span span, Access access);
  /// An access that the clock has not seen.
  [[nodiscard]] const Task* unseen_by(const std::vector<std::uint32_t>& clock) const;

 private:
  struct Segment {
    const Task* writer = nullptr;
    std::vector<const Task*> readers;
  };
  using Segments = std::map<Address, Segment>;

  Segments::iterator split(Address at);

  Segments segments_{{0, {}}};  ///< Each reaches to the next key.
};

/// Pages of the process, between two guard zones that fault.
class Mapping {
 public:
  enum class Content : std::uint8_t { forbidden, zeros, not_a_number };

  Mapping(std::size_t bytes, Content content);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  /// Null if the process has no room for it.
  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  std::size_t reserved_;
  std::byte* data_ = nullptr;
};

/// memset within a Mapping. A long run of zeros takes no host memory until it is written again.
void fill_mapped(std::byte* data, int value, std::size_t bytes);

/// A device pointer is an address that faults, so neither the host nor a kernel can reach the bytes
/// unseen. They live in `storage`. For pinned memory, and with
/// SIMGPU_PLAIN_POINTERS, the two are the same.
struct Allocation {
  Allocation(std::size_t bytes, int owner, bool is_pinned, bool is_plain, Mapping::Content content)
      : device(owner),
        pinned(is_pinned),
        plain(is_pinned || is_plain),
        storage(bytes, content),
        addresses(plain ? 0 : bytes, Mapping::Content::forbidden),
        page_slots(2 * (bytes / kPageBytes + 1) * sizeof(std::uint32_t), Mapping::Content::zeros),
        span(Span::of(data(), static_cast<std::int64_t>(bytes))) {}

  [[nodiscard]] std::byte* data() const { return plain ? storage.data() : addresses.data(); }
  [[nodiscard]] std::byte* bytes_at(Address address) const {
    return storage.data() + (address - span.begin);
  }

  /// Where the running kernel keeps its marks for a page. 0 between kernels.
  [[nodiscard]] std::uint32_t& page_slot(Address page, Access access) const {
    auto* slots = reinterpret_cast<std::uint32_t*>(page_slots.data());
    return slots[(page - span.begin) / kPageBytes * 2 + (access == Access::write ? 1 : 0)];
  }

  int device;
  bool pinned;
  bool plain;
  bool portable = false;
  Mapping storage;
  Mapping addresses;
  Mapping page_slots;
  Span span;
  History history;
};

}  // namespace simgpu
