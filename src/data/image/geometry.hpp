#pragma once

#include <cstdint>

#include <millrace/model.hpp>

namespace millrace::data {

/// A rectangle of an image's pixels.
struct Box {
  int top = 0;
  int left = 0;
  int height = 0;
  int width = 0;
};

/// Rows of interleaved channels, from the top left pixel of some box.
struct PixelView {
  const std::uint8_t* first = nullptr;
  std::int64_t stride = 0;  ///< The bytes from one row to the next.
};

/// How one direction of an image maps to the output: a run of source pixels is resized, and a run
/// of the result is kept.
struct Axis {
  int source_first = 0;
  int source_count = 0;
  std::int64_t resized = 0;
  std::int64_t kept_first = 0;
  int kept_count = 0;
};

struct Framing {
  Axis vertical;
  Axis horizontal;
  bool mirrored = false;  ///< Left to right, after the rest.
};

inline bool same_size(Size2d a, Size2d b) {
  return a.height == b.height && a.width == b.width;
}

}  // namespace millrace::data
