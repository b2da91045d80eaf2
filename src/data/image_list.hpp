#pragma once

// Which files a folder of images holds, in the order of torchvision's ImageFolder.

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace millrace::data {

/// The paths and labels of images. Each takes 16 bytes plus the length of its file's name.
class ImageList {
 public:
  /// Adds the images in a folder and in all below it, and returns their number. A folder that
  /// several links lead to counts once.
  std::int64_t add_tree(const std::filesystem::path& folder, std::int64_t label);
  /// The same for a folder that is no class's, or adds a file whatever it holds.
  void add_unlabelled(const std::filesystem::path& path);

  [[nodiscard]] std::int64_t size() const { return std::ssize(images_); }
  [[nodiscard]] std::string path(std::int64_t row) const;
  [[nodiscard]] const char* name(std::int64_t row) const { return &names_[images_[row].name]; }
  [[nodiscard]] std::int64_t label(std::int64_t row) const {
    return folders_[images_[row].folder].label;
  }

 private:
  void add_file(const std::string& name);  ///< Of the latest folder.
  /// Leaves out links that lead to the folders of `trail`, or above them.
  void add_images(const std::filesystem::path& folder, std::int64_t label,
                  std::vector<std::filesystem::path> trail);

  struct Folder {
    std::filesystem::path path;
    std::int64_t label = 0;
  };
  struct Image {
    std::size_t folder = 0;
    std::size_t name = 0;  ///< Where it starts in `names_`.
  };

  std::vector<Folder> folders_;
  std::vector<Image> images_;
  std::string names_;  ///< Each ends with a zero.
};

/// Whether the folder itself, and not one below it, holds an image.
bool holds_images(const std::filesystem::path& folder);

}  // namespace millrace::data
