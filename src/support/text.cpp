#include "support/text.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <iterator>
#include <sstream>
#include <utility>

namespace millrace::support {

std::string format_bytes(std::int64_t bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
  auto amount = static_cast<double>(bytes);
  std::size_t unit = 0;
  while (amount >= 1024 && unit + 1 < kUnits.size()) {
    amount /= 1024;
    ++unit;
  }
  return fmt::format("{:.{}f} {}", amount, unit == 0 ? 0 : 1, kUnits[unit]);
}

std::string counted(std::int64_t count, const std::string& noun) {
  const char* plural = noun.ends_with("ch") ? "es" : "s";
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : plural);
}

std::string joined(const std::vector<std::string>& words, const std::string& separator) {
  std::string text;
  for (std::size_t i = 0; i < words.size(); ++i) {
    text += i == 0 ? words[i] : separator + words[i];
  }
  return text;
}

std::string join(const std::vector<std::string>& words, std::size_t limit) {
  if (words.size() <= limit) {
    return joined(words);
  }
  return fmt::format("{} and {} more", joined({words.data(), words.data() + limit}),
                     words.size() - limit);
}

std::string bullets_text(const std::vector<std::string>& sentences, int columns) {
  std::string text;
  for (const std::string& sentence : sentences) {
    std::string line = "-";
    for (const std::string& word : words_of(sentence)) {
      if (line.size() > 1 && std::ssize(line) + 1 + std::ssize(word) > columns) {
        text += std::exchange(line, " ") + "\n";
      }
      line += " " + word;
    }
    text += line + "\n";
  }
  return text;
}

std::vector<std::string> words_of(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

std::string shell_word(const std::string& text) {
  const auto is_plain = [](char letter) {
    return std::isalnum(static_cast<unsigned char>(letter)) != 0 ||
           std::string_view("+,-./:=_").find(letter) != std::string_view::npos;
  };
  if (!text.empty() && std::all_of(text.begin(), text.end(), is_plain)) {
    return text;
  }
  std::string word = "'";
  for (const char letter : text) {
    word += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  }
  return word + "'";
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace millrace::support
