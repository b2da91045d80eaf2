#include "data/buffer_pool.hpp"

#include <algorithm>
#include <cstdlib>

#include "support/text.hpp"

namespace millrace::data {

BufferPool::BufferPool(std::optional<Devices> devices, std::int64_t bytes, int count)
    : devices_(std::move(devices)), bytes_(std::max<std::int64_t>(bytes, 1)) {
  for (int i = 0; i < count; ++i) {
    grow();
  }
}

std::shared_ptr<std::byte> BufferPool::take() {
  const auto free = std::find_if(entries_.begin(), entries_.end(),
                                 [](const auto& entry) { return !entry->taken; });
  const std::shared_ptr<Entry> entry = free != entries_.end() ? *free : grow();
  entry->taken = true;
  return {entry->memory.get(), [entry](std::byte* /*memory*/) { entry->taken = false; }};
}

const std::shared_ptr<BufferPool::Entry>& BufferPool::grow() {
  auto entry = std::make_shared<Entry>();
  if (devices_) {
    entry->memory = devices_->allocate_pinned(bytes_);
  } else {
    entry->memory.reset(static_cast<std::byte*>(std::calloc(bytes_, 1)),
                        [](std::byte* memory) { std::free(memory); });
  }
  if (!entry->memory) {
    support::fail<OutOfMemory>("the host has no room for a batch of {}; use a smaller batch",
                               support::format_bytes(bytes_));
  }
  return entries_.emplace_back(std::move(entry));
}

}  // namespace millrace::data
