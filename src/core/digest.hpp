#pragma once

// Short text by which processes and checkpoints tell whether they have the same thing.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include <millrace/data.hpp>

namespace millrace::core {

/// A hash that reveals an accidental difference. It is not cryptographic.
class Digest {
 public:
  void add(std::span<const std::byte> bytes);
  void add(std::string_view text) { add(std::as_bytes(std::span(text))); }
  /// Evenly spaced rows, of about that many bytes in all.
  void add_rows(const Dataset& data, std::int64_t bytes);
  /// Adds every label that `Dataset::label` gives.
  void add_labels(const Dataset& data);
  [[nodiscard]] std::string text() const;

 private:
  std::uint64_t state_ = 0;
};

}  // namespace millrace::core
