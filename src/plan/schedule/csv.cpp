#include "plan/schedule/csv.hpp"

#include <algorithm>

#include "support/text.hpp"

namespace millrace::planning {
namespace {

/// Actions are ASCII, so any other character need only stay wrong.
std::string from_utf16(std::string_view bytes, bool big_endian) {
  std::string text;
  for (std::size_t at = 0; at + 1 < bytes.size(); at += 2) {
    const unsigned first = static_cast<unsigned char>(bytes[at]);
    const unsigned second = static_cast<unsigned char>(bytes[at + 1]);
    const unsigned unit = big_endian ? first << 8U | second : second << 8U | first;
    if (unit != 0xFEFF) {
      text += unit < 0x80 || unit == 0xA0 ? static_cast<char>(unit) : '?';
    }
  }
  return text;
}

/// Drops byte-order marks, and makes all line ends '\n' and no-break spaces plain.
std::string plain_text(std::string_view bytes) {
  const bool big_endian = bytes.starts_with("\xFE\xFF") || bytes.starts_with('\0');
  const bool wide =
      big_endian || bytes.starts_with("\xFF\xFE") || (bytes.size() > 1 && bytes[1] == '\0');
  const std::string narrow = wide ? from_utf16(bytes, big_endian) : std::string(bytes);
  std::string text;
  for (std::string_view rest = narrow; !rest.empty(); rest.remove_prefix(1)) {
    if (rest.starts_with("\xEF\xBB\xBF")) {
      rest.remove_prefix(2);
    } else if (!rest.starts_with("\r\n") && !rest.starts_with("\xC2\xA0")) {
      text += rest[0] == '\r' ? '\n' : rest[0] == '\xA0' ? ' ' : rest[0];
    }
  }
  return text;
}

/// The semicolon within an overlapped cell's parentheses separates nothing, quoted or not.
bool in_parentheses(bool before, char character) {
  return character == '(' || (before && character != ')' && character != '\n');
}

char find_separator(std::string_view text) {
  for (const char candidate : {',', ';', '\t', '|'}) {
    bool enclosed = false;
    for (const char character : text) {
      enclosed = in_parentheses(enclosed, character);
      if (character == candidate && !enclosed) {
        return candidate;
      }
    }
  }
  return ',';
}

void trim_blanks(std::string& text) {
  constexpr const char* kBlanks = " \t\n";
  text.erase(text.find_last_not_of(kBlanks) + 1);
  text.erase(0, text.find_first_not_of(kBlanks));
}

}  // namespace

void for_each_cell(std::string_view bytes, const std::string& path,
                   const std::function<void(const CsvCell&)>& take) {
  if (bytes.starts_with("PK\x03\x04") || bytes.starts_with("\xD0\xCF\x11\xE0")) {
    support::fail<DataError>("'{}' is a workbook or an archive, not text; save it as CSV", path);
  }
  std::string text = plain_text(bytes) + '\n';
  const char separator = find_separator(text);
  if (text.starts_with("sep=")) {  // Excel's way to name the separator.
    text.erase(0, text.find('\n'));
  }
  CsvCell cell{.row = 1, .column = 1};
  bool quoted = false;
  bool enclosed = false;
  for (const char character : text) {
    enclosed = in_parentheses(enclosed, character);
    // A spreadsheet that expects semicolons pads even a file of commas with them.
    const bool ends_cell =
        character == ';' ? !enclosed : character == separator || character == '\n';
    if (character == '"') {
      quoted = !quoted;
    } else if (quoted || !ends_cell) {
      cell.text += character;
    } else {
      trim_blanks(cell.text);
      if (!cell.text.empty()) {
        take(cell);
      }
      cell = character == '\n' ? CsvCell{cell.row + 1, 1} : CsvCell{cell.row, cell.column + 1};
    }
  }
  if (quoted) {
    trim_blanks(cell.text);
    refuse_cell(path, cell, "a quote is never closed; close or remove it");
  }
}

void refuse_cell(const std::string& path, const CsvCell& cell, const std::string& cause) {
  constexpr std::size_t kMostShown = 40;
  std::string shown;
  for (const char character : std::string_view(cell.text).substr(0, kMostShown)) {
    const bool printable = character >= ' ' && character <= '~';
    shown += printable ? std::string(1, character)
                       : fmt::format("\\x{:02X}", static_cast<unsigned char>(character));
  }
  support::fail<DataError>("'{}', row {}, cell {} ('{}{}'): {}", path, cell.row, cell.column, shown,
                           cell.text.size() > kMostShown ? "..." : "", cause);
}

}  // namespace millrace::planning
