#include "data/folder.hpp"

#include <algorithm>

#include "support/text.hpp"

namespace millrace::data {

FolderListing list_folder(const std::filesystem::path& folder) {
  FolderListing listing;
  try {
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
      std::string name = entry.path().filename();
      if (name.starts_with('.') || name == "__MACOSX" || name == "@eaDir" || name == "lost+found") {
        continue;
      }
      std::error_code broken_link;
      (entry.is_directory(broken_link) ? listing.folders : listing.files)
          .push_back(std::move(name));
    }
  } catch (const std::filesystem::filesystem_error& error) {
    support::fail<DataError>("cannot list '{}': {}; check its permissions", folder.string(),
                             error.code().message());
  }
  std::sort(listing.folders.begin(), listing.folders.end());
  std::sort(listing.files.begin(), listing.files.end());
  return listing;
}

std::string lower_case(std::string text) {
  for (char& letter : text) {
    letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  }
  return text;
}

}  // namespace millrace::data
