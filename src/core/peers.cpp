#include "core/peers.hpp"

#include <algorithm>
#include <cstring>

namespace millrace::core {
namespace {

std::vector<std::uint64_t> gather_lengths(Peers& peers, std::uint64_t own) {
  std::vector<std::uint64_t> lengths(peers.place().count);
  peers.all_gather(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(lengths)));
  return lengths;
}

class SubChannel final : public Channel {
 public:
  SubChannel(std::unique_ptr<Channel> whole, int size, std::vector<int> ranks)
      : whole_(std::move(whole)), ranks_(std::move(ranks)), to_(size), from_(size) {}

  void announce() override { whole_->announce(); }

  void all_to_all(std::span<const std::span<const std::byte>> to,
                  std::span<const std::span<std::byte>> from) override {
    for (std::size_t member = 0; member < ranks_.size(); ++member) {
      to_[ranks_[member]] = to[member];
      from_[ranks_[member]] = from[member];
    }
    whole_->all_to_all(to_, from_);
  }

 private:
  std::unique_ptr<Channel> whole_;
  std::vector<int> ranks_;
  std::vector<std::span<const std::byte>> to_;
  std::vector<std::span<std::byte>> from_;
};

class Subgroup final : public Peers {
 public:
  Subgroup(Peers& job, std::vector<int> ranks) : job_(job), ranks_(std::move(ranks)) {
    locality = job.locality;
    arrivals = job.arrivals;
  }

  [[nodiscard]] Place place() const override {
    return {static_cast<int>(std::ranges::find(ranks_, job_.place().index) - ranks_.begin()),
            static_cast<int>(ranks_.size())};
  }

  void all_gather(std::span<const std::byte> own, std::span<std::byte> all) override {
    const std::vector<std::string> parts =
        job_.gather({reinterpret_cast<const char*>(own.data()), own.size()});
    for (std::size_t member = 0; member < ranks_.size(); ++member) {
      std::memcpy(&all[member * own.size()], parts[ranks_[member]].data(), own.size());
    }
  }

  std::unique_ptr<Channel> open_channel() override {
    std::unique_ptr<Channel> whole = job_.open_channel();
    return whole ? std::make_unique<SubChannel>(std::move(whole), job_.place().count, ranks_)
                 : nullptr;
  }

  void require_alive() override { job_.require_alive(); }

 private:
  Peers& job_;
  std::vector<int> ranks_;
};

}  // namespace

std::unique_ptr<Peers> make_subgroup(Peers& job, std::vector<int> ranks) {
  return std::make_unique<Subgroup>(job, std::move(ranks));
}

std::vector<std::string> Peers::gather(std::string_view own) {
  const std::vector<std::uint64_t> lengths = gather_lengths(*this, own.size());
  std::string padded(own);
  padded.resize(std::ranges::max(lengths));
  std::string all(padded.size() * lengths.size(), '\0');
  if (!all.empty()) {
    all_gather(std::as_bytes(std::span(padded)), std::as_writable_bytes(std::span(all)));
  }
  std::vector<std::string> parts;
  for (std::size_t rank = 0; rank < lengths.size(); ++rank) {
    parts.push_back(all.substr(rank * padded.size(), lengths[rank]));
  }
  return parts;
}

std::vector<std::string> Peers::collect(std::string_view own) {
  const auto [rank, size] = place();
  Channel* const channel = host_channel();
  if (channel == nullptr) {
    std::vector<std::string> parts = gather(own);
    parts.resize(rank == 0 ? size : 0);
    return parts;
  }
  const std::vector<std::uint64_t> lengths = gather_lengths(*this, own.size());
  std::vector<std::string> parts(rank == 0 ? size : 0);
  std::vector<std::span<const std::byte>> to(size);
  std::vector<std::span<std::byte>> from(size);
  to[0] = std::as_bytes(std::span(own));
  for (std::size_t other = 0; other < parts.size(); ++other) {
    parts[other] = other == 0 ? std::string(own) : std::string(lengths[other], '\0');
    from[other] = std::as_writable_bytes(std::span(parts[other]));
  }
  channel->all_to_all(to, from);
  return parts;
}

std::int64_t Arrivals::expect() {
  const std::lock_guard lock(mutex_);
  missing_.insert(next_);
  return next_++;
}

void Arrivals::skip(std::int64_t count) {
  const std::lock_guard lock(mutex_);
  next_ += count;
}

void Arrivals::arrive(std::int64_t collective) {
  const std::lock_guard lock(mutex_);
  missing_.erase(collective);
}

std::int64_t Arrivals::first_missing() const {
  const std::lock_guard lock(mutex_);
  return missing_.empty() ? next_ : *missing_.begin();
}

void Arrivals::set_first_missing_anywhere(std::int64_t collective) {
  const std::lock_guard lock(mutex_);
  first_missing_anywhere_ = collective;
}

bool Arrivals::all_arrived(std::int64_t collective) const {
  const std::lock_guard lock(mutex_);
  return collective < first_missing_anywhere_;
}

}  // namespace millrace::core
