#include "data/image_list.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <string_view>

#include "data/file.hpp"
#include "data/folder.hpp"
#include "data/image/decoder.hpp"

namespace millrace::data {
namespace {

namespace fs = std::filesystem;

/// Those that cannot be decoded are listed too, so that they are reported and not lost.
constexpr std::array<std::string_view, 12> kImageExtensions{".jpg",  ".jpeg", ".png",  ".ppm",
                                                            ".bmp",  ".pgm",  ".tif",  ".tiff",
                                                            ".webp", ".gif",  ".heic", ".avif"};
constexpr std::array<std::string_view, 2> kTrainNames{"train", "training"};
/// The first that exists is taken.
constexpr std::array<std::string_view, 5> kTestNames{"val", "validation", "valid", "test",
                                                     "testing"};

/// Opening a million files would take minutes, so only an unusual name is looked into.
bool is_image_file(const fs::path& folder, const std::string& name) {
  const std::string extension = lower_case(name.substr(std::min(name.rfind('.'), name.size())));
  if (std::count(kImageExtensions.begin(), kImageExtensions.end(), extension) > 0) {
    return true;
  }
  try {
    return looks_like_image(InputFile(folder / name));
  } catch (const DataError&) {
    return false;
  }
}

bool is_within(const fs::path& inner, const fs::path& outer) {
  return std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end();
}

/// The files of each folder in a tree. `trail` holds the real paths of the folders that led here:
/// a link to one of them, or to a folder above one, would come round again.
void walk_tree(const fs::path& folder, std::vector<fs::path>& trail,
               std::map<std::string, std::vector<std::string>>& files) {
  const fs::path real = fs::canonical(folder);
  if (std::any_of(trail.begin(), trail.end(),
                  [&](const fs::path& earlier) { return is_within(earlier, real); })) {
    return;
  }
  FolderListing listing = list_folder(folder);
  files[folder.string()] = std::move(listing.files);
  trail.push_back(real);
  for (const std::string& name : listing.folders) {
    walk_tree(folder / name, trail, files);
  }
  trail.pop_back();
}

std::vector<std::string> folders_named(const std::vector<std::string>& folders,
                                       std::span<const std::string_view> names) {
  std::vector<std::string> found;
  for (const std::string_view name : names) {
    std::copy_if(folders.begin(), folders.end(), std::back_inserter(found),
                 [&](const std::string& folder) { return lower_case(folder) == name; });
  }
  return found;
}

bool holds_folders(const fs::path& folder) {
  return !list_folder(folder).folders.empty();
}

}  // namespace

std::int64_t ImageList::add_tree(const fs::path& folder, std::int64_t label) {
  std::vector<fs::path> trail{fs::canonical(folder.parent_path())};
  std::map<std::string, std::vector<std::string>> files;
  walk_tree(folder, trail, files);
  const std::int64_t before = size();
  for (const auto& [path, names] : files) {
    folders_.push_back({path, label});
    for (const std::string& name : names) {
      if (is_image_file(folders_.back().path, name)) {
        images_.push_back({folders_.size() - 1, names_.size()});
        names_.append(name.c_str(), name.size() + 1);
      }
    }
  }
  return size() - before;
}

std::string ImageList::path(std::int64_t row) const {
  const Image& image = images_[row];
  return folders_[image.folder].path.native() + '/' + (names_.c_str() + image.name);
}

bool holds_images(const fs::path& folder) {
  const std::vector<std::string> files = list_folder(folder).files;
  return std::any_of(files.begin(), files.end(),
                     [&](const std::string& name) { return is_image_file(folder, name); });
}

SplitFolders find_splits(const fs::path& root) {
  const std::vector<std::string> folders = list_folder(root).folders;
  const std::vector<std::string> trains = folders_named(folders, kTrainNames);
  const std::vector<std::string> tests = folders_named(folders, kTestNames);
  const bool only_splits = trains.size() + tests.size() == folders.size();
  if (trains.empty()) {
    return {only_splits && !tests.empty() ? root / tests.front() : root};
  }
  // Beside "car" and "ship", a "train" that holds images itself is a class.
  const fs::path train = root / trains.front();
  if (!only_splits && tests.empty() && (holds_images(train) || !holds_folders(train))) {
    return {root};
  }
  for (const std::string& name : tests) {
    // A competition's test images come without classes, and cannot be scored.
    if (holds_folders(root / name) || !lower_case(name).starts_with("test")) {
      return {train, root / name};
    }
  }
  return {train};
}

}  // namespace millrace::data
