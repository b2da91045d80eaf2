#pragma once

// Users' text, made safe to show: names and paths may hold any bytes.

#include <string>
#include <string_view>

namespace millrace::support {

/// Valid UTF-8, with U+FFFD for each byte that is not and for each control character.
std::string printable(std::string_view text);

/// The same, but line breaks stay.
std::string printable_lines(std::string_view text);

}  // namespace millrace::support
