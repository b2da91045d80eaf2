#include "runtime/parallel_copy.hpp"

#include <algorithm>
#include <cstring>

namespace millrace::runtime {
namespace {

constexpr std::int64_t kSliceBytes = 1 << 20;
/// Copying this much takes several times as long as starting a thread.
constexpr std::int64_t kBytesForAHelper = 4 << 20;
/// More would only compete for the memory's bandwidth.
constexpr int kMostHelpers = 8;

}  // namespace

ParallelCopy::ParallelCopy(const std::vector<Part>& parts, int most_threads) {
  std::int64_t bytes = 0;
  for (const Part& part : parts) {
    for (std::int64_t done = 0; done < part.bytes; done += kSliceBytes) {
      slices_.emplace_back(
          Part{part.to + done, part.from + done, std::min(kSliceBytes, part.bytes - done)});
    }
    part_ends_.push_back(slices_.size());
    bytes += part.bytes;
  }
  const auto helpers =
      std::min<std::int64_t>(bytes / kBytesForAHelper, std::min(most_threads, kMostHelpers));
  while (std::ssize(helpers_) < helpers) {
    helpers_.emplace_back([this] { work(); });
  }
  if (helpers_.empty()) {
    work();
  }
}

void ParallelCopy::work() {
  for (std::size_t next = claimed_++; next < slices_.size(); next = claimed_++) {
    Slice& slice = slices_[next];
    std::memcpy(slice.part.to, slice.part.from, slice.part.bytes);
    slice.done = true;
    slice.done.notify_one();
  }
}

void ParallelCopy::await_next() {
  for (; awaited_ < part_ends_.front(); ++awaited_) {
    slices_[awaited_].done.wait(false);
  }
  part_ends_.pop_front();
}

}  // namespace millrace::runtime
