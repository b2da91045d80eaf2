#include "data/image_list.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <string_view>

#include <millrace/error.hpp>

#include "data/folder.hpp"
#include "data/image/decoder.hpp"
#include "support/file.hpp"

namespace millrace::data {
namespace {

namespace fs = std::filesystem;

/// Includes formats that cannot be decoded, so that such files are reported instead of ignored.
constexpr std::array<std::string_view, 14> kImageExtensions{
    ".jpg", ".jpeg", ".png",  ".ppm",  ".pgm", ".pbm",  ".pnm",
    ".bmp", ".tif",  ".tiff", ".webp", ".gif", ".heic", ".avif"};

/// Opening a million files would take minutes, so only a file with an unusual name is opened.
bool is_image_file(const fs::path& folder, const std::string& name) {
  const std::string extension = lower_case(name.substr(std::min(name.rfind('.'), name.size())));
  if (std::count(kImageExtensions.begin(), kImageExtensions.end(), extension) > 0) {
    return true;
  }
  try {
    return looks_like_image(support::InputFile(folder / name));
  } catch (const DataError&) {
    return false;
  }
}

bool is_within(const fs::path& inner, const fs::path& outer) {
  return std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end();
}

struct Walk {
  /// The real paths of the folders that led here: a link to one of them, or to a folder above one,
  /// would come round again.
  std::vector<fs::path> trail;
  std::set<fs::path> visited{};
  std::map<std::string, std::vector<std::string>> files{};  ///< The names in each folder.
};

void walk_tree(const fs::path& folder, Walk& walk) {
  const fs::path real = fs::canonical(folder);
  if (!walk.visited.insert(real).second ||
      std::any_of(walk.trail.begin(), walk.trail.end(),
                  [&](const fs::path& earlier) { return is_within(earlier, real); })) {
    return;
  }
  FolderListing listing = list_folder(folder);
  walk.files[folder.string()] = std::move(listing.files);
  walk.trail.push_back(real);
  for (const std::string& name : listing.folders) {
    walk_tree(folder / name, walk);
  }
  walk.trail.pop_back();
}

}  // namespace

std::int64_t ImageList::add_tree(const fs::path& folder, std::int64_t label) {
  const std::int64_t before = size();
  add_images(folder, label, {fs::canonical(folder.parent_path())});
  return size() - before;
}

void ImageList::add_unlabelled(const fs::path& path) {
  if (fs::is_directory(path)) {
    add_images(path, 0, {});
  } else {
    folders_.push_back({path.parent_path()});
    add_file(path.filename());
  }
}

void ImageList::add_file(const std::string& name) {
  images_.push_back({folders_.size() - 1, names_.size()});
  names_.append(name.c_str(), name.size() + 1);
}

void ImageList::add_images(const fs::path& folder, std::int64_t label,
                           std::vector<fs::path> trail) {
  Walk walk{.trail = std::move(trail)};
  walk_tree(folder, walk);
  for (const auto& [path, names] : walk.files) {
    folders_.push_back({path, label});
    for (const std::string& name : names) {
      if (is_image_file(folders_.back().path, name)) {
        add_file(name);
      }
    }
  }
}

std::string ImageList::path(std::int64_t row) const {
  return folders_[images_[row].folder].path / name(row);
}

bool holds_images(const fs::path& folder) {
  const std::vector<std::string> files = list_folder(folder).files;
  return std::any_of(files.begin(), files.end(),
                     [&](const std::string& name) { return is_image_file(folder, name); });
}

}  // namespace millrace::data
