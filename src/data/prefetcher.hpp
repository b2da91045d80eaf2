#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <set>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include <millrace/data.hpp>

#include "core/need.hpp"
#include "data/buffer_pool.hpp"
#include "data/order.hpp"

namespace millrace::data {

/// A Loader's buffers and threads. The workers share each batch by runs of rows, and every row has
/// a fixed place in it, so neither the batches nor the memory depend on how many workers there are.
class Prefetcher {
 public:
  Prefetcher(std::shared_ptr<const Dataset> dataset, const LoaderOptions& options);

  const Batch& next();
  /// The next batch that has rows, or null if the epoch ends first.
  const Batch* next_in_epoch();
  [[nodiscard]] bool ready();
  void seek(const LoaderPosition& position);
  [[nodiscard]] LoaderPosition position() const { return queue_.front()->start; }
  [[nodiscard]] const Order& order() const { return order_; }

 private:
  /// Where a field's rows lie in a buffer.
  struct Column {
    Field field;
    std::int64_t offset = 0;
    std::int64_t row_bytes = 0;
  };

  struct Skip {
    std::int64_t place = 0;  ///< Its index in the batch.
    std::int64_t row = 0;    ///< Its index in the data set.
    std::string cause;
  };

  /// What went wrong in a run of rows, or in all runs of a batch.
  struct Trouble {
    std::vector<Skip> skips;
    std::exception_ptr error;  ///< From the earliest row that failed.
    std::int64_t error_place = 0;
  };

  struct Buffer {
    std::shared_ptr<std::byte> memory;
    LoaderPosition start;
    std::int64_t rows = 0;
    std::int64_t claimed = 0;
    std::int64_t finished = 0;
    Trouble trouble;
  };

  using Destinations = std::span<const std::span<std::byte>>;

  [[nodiscard]] std::vector<Column> lay_out() const;
  [[nodiscard]] Buffer assigned(std::shared_ptr<std::byte> memory,
                                const LoaderPosition& start) const;
  [[nodiscard]] std::unique_ptr<Buffer> advance();
  void report_skips(const std::vector<Skip>& skips);
  void close_gaps(Buffer& buffer) const;

  [[nodiscard]] Buffer* first_with_work() const;
  void work(const std::stop_token& stop);
  [[nodiscard]] Trouble read_run(const Buffer& buffer, std::int64_t first,
                                 std::int64_t count) const;
  void read_row(RowRequest request, std::int64_t place, Destinations destinations,
                std::vector<Skip>& skips) const;

  std::shared_ptr<const Dataset> dataset_;
  LoaderOptions options_;
  Order order_;
  core::Need need_;
  std::int64_t capacity_;  ///< The rows that a buffer holds.
  std::vector<Column> columns_;
  BufferPool pool_;

  Batch batch_;
  std::int64_t batch_rows_ = 0;
  std::set<std::int64_t> reported_;  ///< The skipped rows that were already reported.

  /// Guards the buffers' counters and changes to the queue, which only the caller's thread makes.
  std::mutex mutex_;
  std::deque<std::unique_ptr<Buffer>> queue_;
  std::condition_variable_any work_added_;
  std::condition_variable buffer_finished_;
  std::vector<std::jthread> workers_;  ///< Last, so that they stop before the rest is destroyed.
};

}  // namespace millrace::data
