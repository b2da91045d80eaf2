#pragma once

// Plain-text tables, and the figures in their cells.

#include <limits>
#include <string>
#include <vector>

namespace millrace::support {

/// "12.3 ms", in the unit that suits the size.
std::string seconds_text(double seconds);

/// "12.3%" for 0.123. A negative share counts as 0.
std::string percent_text(double share);

/// A line for each row, with the columns two spaces apart. The first `name_columns` are flush left
/// and the others flush right. Rows may differ in length, and cells pass through `printable`.
std::string table_text(std::vector<std::vector<std::string>> rows,
                       int name_columns = std::numeric_limits<int>::max());

/// Any text as a cell of a CSV file that a spreadsheet reads as text: printable, quoted if it needs
/// to be, and behind a `'` if it would start a formula.
std::string csv_text(const std::string& text);

}  // namespace millrace::support
