#pragma once

// Which folders of a data set are its splits, and which are its classes.

#include <filesystem>
#include <string>
#include <vector>

namespace millrace::data {

/// The folders that hold the folders of the classes.
struct SplitFolders {
  std::filesystem::path train;
  std::filesystem::path test{};  ///< Empty if there is none.
};

/// `classes` are the names that are known to be classes, if any. Throws DataError if the folders
/// can be read in two ways.
SplitFolders find_splits(const std::filesystem::path& root,
                         const std::vector<std::string>& classes);

}  // namespace millrace::data
