#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <thread>
#include <vector>

namespace millrace::runtime {

/// Copies host memory on helper threads, in the order given. One core copies about 10 GB/s, which
/// for a large batch is longer than a GPU's step, and the thread that issues commands has other
/// work. A few megabytes are copied at once by the caller instead. Destroying it waits for all.
class ParallelCopy {
 public:
  struct Part {
    std::byte* to = nullptr;
    const std::byte* from = nullptr;
    std::int64_t bytes = 0;
  };

  ParallelCopy(const std::vector<Part>& parts, int most_threads);

  /// Waits for the next of the parts.
  void await_next();

 private:
  struct Slice {
    explicit Slice(const Part& piece) : part(piece) {}

    Part part;
    std::atomic<bool> done = false;
  };

  void work();

  std::deque<Slice> slices_;
  std::deque<std::size_t> part_ends_;  ///< The slice at which each part not yet awaited ends.
  std::size_t awaited_ = 0;
  std::atomic<std::size_t> claimed_ = 0;
  std::vector<std::jthread> helpers_;  ///< Last, so that they end first.
};

}  // namespace millrace::runtime
