#include "support/json.hpp"

#include <algorithm>

#include "support/text.hpp"

namespace millrace::support {
namespace {

constexpr int kMostDepth = 8;
constexpr std::size_t kLongestCause = 200;

/// How deeply brackets nest in JSON text, valid or not. Checked before parsing, since a few
/// megabytes of brackets become gigabytes of nodes, and the parser's own callback takes quadratic
/// time over a long list of objects.
int json_depth(std::string_view text) {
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

}  // namespace

void read_json(std::string_view text, const std::function<void(const nlohmann::json&)>& read) {
  if (json_depth(text) > kMostDepth) {
    fail<DataError>("its JSON nests more than {} deep", kMostDepth);
  }
  const auto json = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (json.is_discarded()) {
    fail<DataError>("it is not valid JSON");
  }
  try {
    read(json);
  } catch (const nlohmann::json::exception& error) {
    // Such as "[json.exception.out_of_range.403] key 'steps' not found".
    const std::string_view message = error.what();
    fail<DataError>("{}", message.substr(message.find("] ") + 2, kLongestCause));
  }
}

}  // namespace millrace::support
