#include "core/rig.hpp"

#include <algorithm>
#include <cstring>

namespace millrace::core {

std::optional<StrayWrite> Rig::run(const std::vector<std::span<std::byte>>& operands,
                                   const RigOptions& options,
                                   const std::function<void()>& enqueue) {
  stream_->synchronize();  // A run that threw may have left its upload behind.
  const std::int64_t bytes = lay_out(operands, options);
  const std::unique_ptr<Graph> graph = options.graph ? stream_->capture(enqueue) : nullptr;
  stream_->upload(arena_.get(), before_.get(), bytes);
  graph ? stream_->launch(*graph) : enqueue();
  stream_->download(after_.get(), arena_.get(), bytes);
  stream_->synchronize();

  const auto changed = [&](std::int64_t begin, std::int64_t end) {
    return std::memcmp(before_.get() + begin, after_.get() + begin, end - begin) != 0;
  };
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const auto [first, begin, end, last] = places_[i];
    if (changed(first, begin) || changed(end, last)) {
      return StrayWrite{i, changed(first, begin)};
    }
    std::copy(after_.get() + begin, after_.get() + end, operands[i].data());
  }
  return std::nullopt;
}

std::int64_t Rig::lay_out(const std::vector<std::span<std::byte>>& operands,
                          const RigOptions& options) {
  constexpr std::int64_t kBlockOverrun = 4096;
  places_.clear();
  std::int64_t bytes = 0;
  for (const std::span<std::byte> operand : operands) {
    const std::int64_t size = std::ssize(operand);
    const std::int64_t begin = bytes + kAlignment + (places_.empty() ? options.shift : 0);
    const std::int64_t guard = std::min(std::max(size, kBlockOverrun), options.longest_guard);
    places_.push_back({bytes, begin, begin + size, round_up(begin + size + guard, kAlignment)});
    bytes = places_.back().last;
  }
  if (bytes > capacity_) {
    capacity_ = 0;  // Until all three have been allocated.
    arena_ = device_.allocate(bytes);
    before_ = device_.allocate_pinned(bytes);
    after_ = device_.allocate_pinned(bytes);
    capacity_ = bytes;
  }
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const auto [first, begin, end, last] = places_[i];
    // Each operand's guards have their own value, so that a stray copy of one to another shows.
    const auto value = static_cast<std::uint16_t>((options.nan_guards ? 0xFF81 : 0x3F00) + i % 126);
    auto* const halves = reinterpret_cast<std::uint16_t*>(before_.get());
    std::fill(halves + first / 2, halves + begin / 2, value);
    std::fill(halves + end / 2, halves + last / 2, value);
    std::ranges::copy(operands[i], before_.get() + begin);
  }
  return bytes;
}

}  // namespace millrace::core
