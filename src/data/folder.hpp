#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace millrace::data {

/// Names in the order of their bytes, which for UTF-8 is Python's order.
struct FolderListing {
  std::vector<std::string> folders;  ///< Includes links to folders.
  std::vector<std::string> files;    ///< Every entry that is not a folder.
};

/// Leaves out hidden entries, and those that archivers and file systems add. Throws DataError.
FolderListing list_folder(const std::filesystem::path& folder);

std::string lower_case(std::string text);

}  // namespace millrace::data
