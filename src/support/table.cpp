#include "support/table.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "support/printable.hpp"

namespace millrace::support {

std::string seconds_text(double seconds) {
  if (seconds == 0) {
    return "0";
  }
  if (std::abs(seconds) >= 0.99995) {
    return fmt::format("{:.{}g} s", seconds, seconds < 9999 ? 4 : 7);
  }
  return std::abs(seconds) >= 0.9995e-3 ? fmt::format("{:.4g} ms", seconds * 1e3)
                                        : fmt::format("{:.3g} us", seconds * 1e6);
}

std::string percent_text(double share) {
  return fmt::format("{:.1f}%", 100 * std::max(share, 0.0));
}

std::string table_text(std::vector<std::vector<std::string>> rows, int name_columns) {
  const auto characters_in = [](const std::string& utf8) -> std::size_t {
    return std::count_if(utf8.begin(), utf8.end(), [](char byte) { return (byte & 0xc0) != 0x80; });
  };
  std::vector<std::size_t> widths;
  for (std::vector<std::string>& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t column = 0; column < row.size(); ++column) {
      row[column] = printable(row[column]);
      widths[column] = std::max(widths[column], characters_in(row[column]));
    }
  }
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    for (int column = 0; column < std::ssize(row); ++column) {
      const std::string padding(widths[column] - characters_in(row[column]), ' ');
      text += (column < name_columns ? row[column] + padding : padding + row[column]) + "  ";
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

std::string csv_text(const std::string& text) {
  std::string cell = printable(text);
  if (const std::size_t sign = text.find_first_of("=+-@\t\r");
      sign != std::string::npos && sign == text.find_first_not_of(' ')) {
    cell.insert(0, "'");
  }
  if (cell.find_first_of(",;\"") == std::string::npos) {  // Some locales split at semicolons.
    return cell;
  }
  std::string quoted = "\"";
  for (const char byte : cell) {
    quoted.append(byte == '"' ? 2 : 1, byte);
  }
  return quoted + '"';
}

}  // namespace millrace::support
