#pragma once

#include <algorithm>
#include <string_view>

namespace millrace::data {

/// How deeply brackets nest in JSON text, valid or not. Checked before parsing, since a few
/// megabytes of brackets become gigabytes of nodes, and the parser's own callback takes quadratic
/// time over a long list of objects.
inline int json_depth(std::string_view text) {
  int depth = 0;
  int deepest = 0;
  bool quoted = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char character = text[at];
    if (character == '"') {
      quoted = !quoted;
    } else if (quoted) {
      at += character == '\\' ? 1 : 0;
    } else if (character == '[' || character == '{') {
      deepest = std::max(deepest, ++depth);
    } else if (character == ']' || character == '}') {
      --depth;
    }
  }
  return deepest;
}

}  // namespace millrace::data
