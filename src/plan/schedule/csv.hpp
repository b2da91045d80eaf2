#pragma once

// The cells of a schedule file, however a spreadsheet or an editor saved it.

#include <functional>
#include <string>
#include <string_view>

namespace millrace::planning {

struct CsvCell {
  int row = 0;  ///< This and the next count from 1, as a spreadsheet shows them.
  int column = 0;
  std::string text;  ///< Without quotes and outer spaces.
};

/// Calls `take` for each cell that is not blank. `path` is for messages. Throws DataError.
void for_each_cell(std::string_view bytes, const std::string& path,
                   const std::function<void(const CsvCell&)>& take);

/// Throws a DataError that names the file, the row, the cell and the cause.
[[noreturn]] void refuse_cell(const std::string& path, const CsvCell& cell,
                              const std::string& cause);

}  // namespace millrace::planning
