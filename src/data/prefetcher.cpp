#include "data/prefetcher.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/random.hpp"
#include "support/text.hpp"

namespace millrace::data {
namespace {

/// The batches that a Trainer holds at most while their steps run.
constexpr int kBatchesInFlight = 4;
/// A worker claims a run of rows at a time. Short runs balance the load when rows differ in cost,
/// and let a worker stop soon.
constexpr std::int64_t kMostRowsInARun = 16;
constexpr int kMostSubstitutes = 100;
constexpr std::int64_t kColumnAlignment = 256;
/// Draws the substitute for an unreadable row. It lies far above the counters that a data set uses
/// with the same key, so the draws are independent.
constexpr std::uint64_t kSubstituteCounter = std::uint64_t{1} << 48U;

LoaderOptions checked_threads(LoaderOptions options) {
  constexpr int kLimit = 1024;
  if (options.workers == 0) {
    options.workers = options.devices ? std::min(options.devices->spare_cores(), kLimit) : 1;
  }
  if (options.workers < 1 || options.workers > kLimit || options.prefetch < 1 ||
      options.prefetch > kLimit) {
    support::fail("a loader cannot have {} workers and prefetch {} batches; make each from 1 to {}",
                  options.workers, options.prefetch, kLimit);
  }
  return options;
}

int buffers_at_first(const LoaderOptions& options) {
  const bool held = options.devices && options.purpose == Purpose::train;
  return options.prefetch + 1 + (held ? kBatchesInFlight : 0);
}

/// Only reading a row tells whether another takes its place.
core::Need need_for(const Dataset& dataset, const LoaderOptions& options) {
  const core::Need need = core::need_of(dataset, options.shard);
  return need == core::Need::labels && options.skip_unreadable ? core::Need::rows : need;
}

}  // namespace

Prefetcher::Prefetcher(std::shared_ptr<const Dataset> dataset, const LoaderOptions& options)
    : dataset_(std::move(dataset)),
      options_(checked_threads(options)),
      order_(dataset_->rows(), options),
      need_(need_for(*dataset_, options)),
      capacity_(std::max<std::int64_t>(order_.batch_rows({}), 1)),
      columns_(lay_out()),
      pool_(options.devices,
            columns_.empty() ? 1 : columns_.back().offset + capacity_ * columns_.back().row_bytes,
            buffers_at_first(options)) {
  for (const Column& column : columns_) {
    if (!batch_.emplace(column.field.name, TensorView{}).second) {
      support::fail("the data has two fields named '{}'; rename one", column.field.name);
    }
  }
  for (int i = 0; i < options.prefetch; ++i) {
    queue_.push_back(std::make_unique<Buffer>(Buffer{.memory = pool_.take()}));
  }
  seek({});
  for (int i = 0; i < options_.workers; ++i) {
    workers_.emplace_back([this](const std::stop_token& stop) { work(stop); });
  }
}

const Batch& Prefetcher::next() {
  for (auto& entry : batch_) {
    entry.second = {};  // Frees the last batch's buffer, unless the caller holds it.
  }
  const std::unique_ptr<Buffer> buffer = advance();
  if (buffer->trouble.error) {
    std::rethrow_exception(buffer->trouble.error);
  }
  std::vector<Skip>& skips = buffer->trouble.skips;
  std::stable_sort(skips.begin(), skips.end(),
                   [](const Skip& a, const Skip& b) { return a.place < b.place; });
  report_skips(skips);
  if (options_.purpose == Purpose::evaluate && !skips.empty()) {
    close_gaps(*buffer);
  }
  batch_rows_ = buffer->rows;
  for (const Column& column : columns_) {
    Shape shape = column.field.shape;
    shape.insert(shape.begin(), buffer->rows);
    batch_[column.field.name] = {.data = buffer->memory.get() + column.offset,
                                 .dtype = column.field.dtype,
                                 .shape = std::move(shape),
                                 .residence = pool_.residence(),
                                 .owner = buffer->memory};
  }
  return batch_;
}

const Batch* Prefetcher::next_in_epoch() {
  do {
    next();
  } while (batch_rows_ == 0 && position().row != 0);
  return batch_rows_ > 0 ? &batch_ : nullptr;
}

bool Prefetcher::ready() {
  const std::lock_guard lock(mutex_);
  return queue_.front()->finished == queue_.front()->rows;
}

void Prefetcher::seek(const LoaderPosition& position) {
  LoaderPosition start = order_.settle(position);
  std::unique_lock lock(mutex_);
  for (const auto& buffer : queue_) {
    buffer->rows = buffer->claimed;  // Withdraws the runs that no worker has begun.
  }
  buffer_finished_.wait(lock, [this] {
    return std::all_of(queue_.begin(), queue_.end(),
                       [](const auto& buffer) { return buffer->finished == buffer->rows; });
  });
  for (const auto& buffer : queue_) {
    *buffer = assigned(std::move(buffer->memory), start);
    start = order_.after(start);
  }
  work_added_.notify_all();
}

std::vector<Prefetcher::Column> Prefetcher::lay_out() const {
  std::vector<Field> fields = dataset_->fields();
  if (fields.empty()) {
    support::fail("the data has no fields; give it at least one");
  }
  std::erase_if(fields, [&](const Field& field) {
    return need_ == core::Need::nothing || (need_ == core::Need::labels && field.name != "labels");
  });
  std::vector<Column> columns;
  std::int64_t offset = 0;
  for (const Field& field : fields) {
    const std::int64_t row_bytes = element_count(field.shape) * size_of(field.dtype);
    columns.push_back({field, offset, row_bytes});
    offset += (element_count({capacity_, row_bytes}) / kColumnAlignment + 1) * kColumnAlignment;
  }
  return columns;
}

Prefetcher::Buffer Prefetcher::assigned(std::shared_ptr<std::byte> memory,
                                        const LoaderPosition& start) const {
  return {.memory = std::move(memory), .start = start, .rows = order_.batch_rows(start)};
}

/// Queues one more batch, and waits for the first.
std::unique_ptr<Prefetcher::Buffer> Prefetcher::advance() {
  auto last = std::make_unique<Buffer>(assigned(pool_.take(), order_.after(queue_.back()->start)));
  std::unique_lock lock(mutex_);
  queue_.push_back(std::move(last));
  work_added_.notify_all();
  buffer_finished_.wait(lock, [this] { return queue_.front()->finished == queue_.front()->rows; });
  std::unique_ptr<Buffer> first = std::move(queue_.front());
  queue_.pop_front();
  return first;
}

void Prefetcher::report_skips(const std::vector<Skip>& skips) {
  for (const Skip& skip : skips) {
    if (reported_.insert(skip.row).second && options_.on_warning) {
      options_.on_warning(fmt::format("skipped row {}: {}", skip.row, skip.cause));
    }
  }
  if (!skips.empty() && std::ssize(reported_) == dataset_->rows()) {
    support::fail<DataError>("none of the {} rows could be read; the last: {}", dataset_->rows(),
                             skips.back().cause);
  }
}

void Prefetcher::close_gaps(Buffer& buffer) const {
  auto skip = buffer.trouble.skips.begin();
  std::int64_t kept = 0;
  for (std::int64_t place = 0; place < buffer.rows; ++place) {
    if (skip != buffer.trouble.skips.end() && skip->place == place) {
      ++skip;
      continue;
    }
    for (const Column& column : columns_) {
      std::byte* const rows = buffer.memory.get() + column.offset;
      std::memmove(rows + kept * column.row_bytes, rows + place * column.row_bytes,
                   column.row_bytes);
    }
    ++kept;
  }
  buffer.rows = kept;
}

Prefetcher::Buffer* Prefetcher::first_with_work() const {
  for (const auto& buffer : queue_) {
    if (buffer->claimed < buffer->rows) {
      return buffer.get();
    }
  }
  return nullptr;
}

void Prefetcher::work(const std::stop_token& stop) {
  const std::int64_t run_rows = std::min((capacity_ - 1) / options_.workers + 1, kMostRowsInARun);
  std::unique_lock lock(mutex_);
  while (work_added_.wait(lock, stop, [this] { return first_with_work() != nullptr; }) &&
         !stop.stop_requested()) {
    Buffer& buffer = *first_with_work();
    const std::int64_t first = buffer.claimed;
    const std::int64_t count = std::min(run_rows, buffer.rows - first);
    buffer.claimed += count;
    lock.unlock();
    Trouble own = read_run(buffer, first, count);
    lock.lock();
    Trouble& all = buffer.trouble;
    std::move(own.skips.begin(), own.skips.end(), std::back_inserter(all.skips));
    if (own.error && (!all.error || own.error_place < all.error_place)) {
      all.error = std::move(own.error);
      all.error_place = own.error_place;
    }
    buffer.finished += count;
    if (buffer.finished == buffer.rows) {
      buffer_finished_.notify_one();
    }
  }
}

Prefetcher::Trouble Prefetcher::read_run(const Buffer& buffer, std::int64_t first,
                                         std::int64_t count) const {
  Trouble trouble{.error_place = first};
  try {
    std::vector<std::span<std::byte>> destinations(columns_.size());
    for (std::int64_t place = first; place < first + count; ++place) {
      for (std::size_t i = 0; i < columns_.size(); ++i) {
        const Column& column = columns_[i];
        destinations[i] = {buffer.memory.get() + column.offset + place * column.row_bytes,
                           static_cast<std::size_t>(column.row_bytes)};
      }
      read_row(order_.request(buffer.start, place), place, destinations, trouble.skips);
    }
  } catch (...) {
    trouble.error = std::current_exception();
  }
  return trouble;
}

void Prefetcher::read_row(RowRequest request, std::int64_t place, Destinations destinations,
                          std::vector<Skip>& skips) const {
  if (need_ == core::Need::labels) {
    const std::int64_t label = dataset_->label(request.row).value();
    std::memcpy(destinations[0].data(), &label, sizeof(label));
  }
  if (need_ != core::Need::rows) {
    return;
  }
  for (int attempt = 0; attempt <= kMostSubstitutes; ++attempt) {
    try {
      dataset_->read(request, destinations);
      return;
    } catch (const DataError& error) {
      if (!options_.skip_unreadable) {
        throw;
      }
      skips.push_back({place, request.row, error.what()});
    }
    if (options_.purpose == Purpose::evaluate) {
      return;
    }
    request.random_key = core::random_bits(request.random_key, kSubstituteCounter);
    request.row = static_cast<std::int64_t>(request.random_key % dataset_->rows());
  }
  support::fail<DataError>("neither a row nor {} others in its place could be read; the last: {}",
                           kMostSubstitutes, skips.back().cause);
}

}  // namespace millrace::data
