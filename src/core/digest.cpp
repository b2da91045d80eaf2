#include "core/digest.hpp"

#include <cstring>

#include "core/random.hpp"
#include "support/text.hpp"

namespace millrace {
namespace core {

void Digest::add(std::span<const std::byte> bytes) {
  std::uint64_t word = 0;
  state_ = random_bits(state_, bytes.size());
  for (; bytes.size() >= sizeof(word); bytes = bytes.subspan(sizeof(word))) {
    std::memcpy(&word, bytes.data(), sizeof(word));
    state_ = random_bits(state_, word);
  }
  for (const std::byte rest : bytes) {
    state_ = random_bits(state_, std::to_integer<std::uint64_t>(rest));
  }
}

void Digest::add_rows(const Dataset& data, std::int64_t bytes) {
  std::vector<Tensor> row;
  std::vector<std::span<std::byte>> destinations;
  std::int64_t row_bytes = 1;
  for (const Field& field : data.fields()) {
    row.emplace_back(field.dtype, field.shape);
  }
  for (Tensor& values : row) {
    row_bytes += std::ssize(destinations.emplace_back(values.bytes()));
  }
  const std::int64_t stride = data.rows() / (bytes / row_bytes + 1) + 1;
  for (std::int64_t index = 0; index < data.rows(); index += stride) {
    try {
      data.read({.row = index}, destinations);
    } catch (const DataError&) {
      continue;  // The loader reports or skips it.
    }
    for (const std::span<std::byte> values : destinations) {
      add(values);
    }
  }
}

void Digest::add_labels(const Dataset& data) {
  for (std::int64_t row = 0; row < data.rows(); ++row) {
    const std::optional<std::int64_t> label = data.label(row);
    if (!label) {
      return;
    }
    state_ = random_bits(state_, *label);
  }
}

std::string Digest::text() const {
  return fmt::format("digest {:016x}", state_);
}

}  // namespace core

std::string Dataset::fingerprint() const {
  core::Digest digest;
  digest.add_labels(*this);
  digest.add_rows(*this, 4 << 20);
  return digest.text();
}

}  // namespace millrace
