#pragma once

// Pieces of messages.

#include <cstdint>
#include <string>
#include <vector>

#include <fmt/core.h>

#include <millrace/error.hpp>

namespace millrace::support {

/// Throws `E` with a formatted message.
template <typename E = InvalidArgument, typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw E(fmt::format(format, std::forward<Args>(args)...));
}

/// Gives a formatted message to a handler of warnings or notes, unless that is empty.
template <typename... Args>
void tell(const WarningHandler& handler, fmt::format_string<Args...> format, Args&&... args) {
  if (handler) {
    handler(fmt::format(format, std::forward<Args>(args)...));
  }
}

/// "1 stage" or "2 stages".
std::string counted(std::int64_t count, const std::string& noun);

/// "1.5 GiB".
std::string format_bytes(std::int64_t bytes);

/// "a, b, c", or "a, b and 7 more" past `limit` entries.
std::string join(const std::vector<std::string>& words, std::size_t limit = 12);

/// All the words, with the separator between them.
std::string joined(const std::vector<std::string>& words, const std::string& separator = ", ");

/// Each sentence after a dash, broken between words to fit the width.
std::string bullets_text(const std::vector<std::string>& sentences, int columns);

/// The words of a text that white space separates.
std::vector<std::string> words_of(const std::string& text);

/// The text as one word of a shell's command, in quotes if it needs them.
std::string shell_word(const std::string& text);

/// The value of an environment variable; empty if it is not set.
std::string environment(const char* name);

}  // namespace millrace::support
