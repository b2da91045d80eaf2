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

/// "1.5 GiB".
std::string format_bytes(std::int64_t bytes);

/// "a, b, c", or "a, b and 7 more" past `limit` entries.
std::string join(const std::vector<std::string>& words, std::size_t limit = 12);

/// The words of a text that white space separates.
std::vector<std::string> words_of(const std::string& text);

/// The text as one word of a shell's command, in quotes if it needs them.
std::string shell_word(const std::string& text);

/// The value of an environment variable; empty if it is not set.
std::string environment(const char* name);

}  // namespace millrace::support
