#pragma once

// Images of bytes that are kept in memory: IDX and CIFAR.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <millrace/data.hpp>

namespace millrace::data {

/// The most memory that one split may take.
inline constexpr std::int64_t kMaxBytesInMemory = std::int64_t{16} << 30;

struct ByteRows {
  Tensor images;  ///< uint8: rows, height, width and, unless there is one, channels.
  Tensor labels;  ///< uint8.

  [[nodiscard]] Shape image_shape() const {
    const Shape& shape = images.shape();
    return {shape[1], shape[2], shape.size() == 4 ? shape[3] : 1};
  }
};

struct ByteSplits {
  ByteRows train;
  std::optional<ByteRows> test;
  std::int64_t classes = 0;
  std::vector<std::string> class_names;
  /// What each stored label becomes. Empty if they stay as they are.
  std::vector<std::int64_t> labels;
  /// Whether each channel is normalised by its own moments, and not by those of all.
  bool moments_by_channel = false;
};

/// Both splits are normalised by the moments of the training pixels.
Splits serve_from_memory(ByteSplits splits);

}  // namespace millrace::data
