#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <mutex>
#include <span>

namespace millrace::cpu {

/// Keeps packed parts of weights, so that a step's later micro-batches need not pack them again.
/// A team's threads may share it.
class PanelCache {
 public:
  /// A matrix, and the numbers that say which part of it is packed, and how.
  using Key = std::pair<const float*, std::array<std::int64_t, 5>>;

  /// Forgets everything, and uses this memory from now on. No kernel may be running.
  void reset(std::span<float> memory) {
    entries_.clear();
    free_ = memory;
  }

  /// Returns `size` floats that `fill` has filled, now or earlier. Null if there is no room.
  template <typename Fill>
  float* find(const Key& key, std::size_t size, Fill fill) {
    std::unique_lock lock(mutex_);
    if (size > free_.size() && !entries_.contains(key)) {
      return nullptr;
    }
    const auto [entry, is_new] = entries_.try_emplace(key);
    Entry& own = entry->second;
    if (is_new) {
      own.data = free_.data();
      free_ = free_.subspan(size);
    }
    lock.unlock();
    std::call_once(own.filled, fill, own.data);
    return own.data;
  }

 private:
  struct Entry {
    float* data = nullptr;
    std::once_flag filled;
  };

  std::mutex mutex_;
  std::map<Key, Entry> entries_;
  std::span<float> free_;
};

}  // namespace millrace::cpu
