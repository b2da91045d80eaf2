#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace millrace::data {

/// Names in the order of their bytes, which for UTF-8 is Python's order.
struct FolderListing {
  std::vector<std::string> folders;  ///< Also links to them.
  std::vector<std::string> files;    ///< All the rest.
};

/// Leaves out hidden entries, and those that archivers and file systems add. Throws DataError.
FolderListing list_folder(const std::filesystem::path& folder);

std::string lower_case(std::string text);

}  // namespace millrace::data
