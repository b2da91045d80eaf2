#pragma once

// Reading JSON that comes from a file, and so may be hostile.

#include <functional>
#include <string_view>

#include <nlohmann/json.hpp>

namespace millrace::support {

/// Gives `read` the parsed text. Throws a DataError with the bare cause, such as "it is not valid
/// JSON", if the text is malformed or nested deeply, or if `read` asks for a key or a type that the
/// text lacks. Takes time in proportion to the text's length.
void read_json(std::string_view text, const std::function<void(const nlohmann::json&)>& read);

}  // namespace millrace::support
