#include <millrace/data.hpp>

#include "data/prefetcher.hpp"
#include "support/text.hpp"

namespace millrace {

Loader::Loader(std::shared_ptr<const Dataset> dataset, const LoaderOptions& options) {
  if (!dataset) {
    support::fail("a loader was given no data set; check that the split exists");
  }
  prefetcher_ = std::make_unique<data::Prefetcher>(std::move(dataset), options);
}

Loader::Loader(Loader&& other) noexcept = default;
Loader& Loader::operator=(Loader&& other) noexcept = default;
Loader::~Loader() = default;

const Batch& Loader::next() {
  return prefetcher_->next();
}

bool Loader::ready() const {
  return prefetcher_->ready();
}

std::int64_t Loader::batches_per_epoch() const {
  return prefetcher_->order().batches_per_epoch();
}

std::int64_t Loader::dropped_rows() const {
  return prefetcher_->order().dropped_rows();
}

LoaderPosition Loader::position() const {
  return prefetcher_->position();
}

void Loader::seek(const LoaderPosition& position) {
  prefetcher_->seek(position);
}

Loader::Iterator::Iterator(Loader& loader)
    : loader_(&loader), batch_(loader.prefetcher_->next_in_epoch()) {}

Loader::Iterator& Loader::Iterator::operator++() {
  const bool epoch_ended = loader_->position().row == 0;
  batch_ = epoch_ended ? nullptr : loader_->prefetcher_->next_in_epoch();
  return *this;
}

}  // namespace millrace
