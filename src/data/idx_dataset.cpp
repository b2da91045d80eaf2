#include <algorithm>
#include <string_view>
#include <vector>

#include "data/byte_rows.hpp"
#include "data/folder.hpp"
#include "data/formats.hpp"
#include "data/idx_file.hpp"
#include "support/text.hpp"

namespace millrace::data {
namespace {

namespace fs = std::filesystem;

struct IdxPaths {
  std::string images;
  std::string labels;

  [[nodiscard]] bool empty() const { return images.empty() && labels.empty(); }
};

struct IdxFolder {
  fs::path path;
  IdxPaths train;
  IdxPaths test;

  [[nodiscard]] bool empty() const { return train.empty() && test.empty(); }
};

/// Where a name such as "train-images-idx3-ubyte.gz" or "t10k-labels.idx1-ubyte" belongs, or null.
std::string* role_of(std::string name, IdxFolder& folder) {
  if (name.ends_with(".gz")) {
    name.resize(name.size() - 3);
  }
  std::replace_if(
      name.begin(), name.end(), [](char c) { return c == '.' || c == '_'; }, '-');
  const auto has = [&](std::string_view word) { return name.find(word) != std::string::npos; };
  if (!name.ends_with("-ubyte")) {
    return nullptr;
  }
  for (const std::string split : {"train", "t10k", "test"}) {
    IdxPaths& paths = split == "train" ? folder.train : folder.test;
    if (has(split + "-images-idx")) {
      return &paths.images;
    }
    if (has(split + "-labels-idx")) {
      return &paths.labels;
    }
  }
  return nullptr;
}

IdxFolder scan_idx_folder(const fs::path& path) {
  IdxFolder folder{path};
  std::error_code absent;
  if (!fs::is_directory(path, absent)) {
    return folder;
  }
  for (const std::string& name : list_folder(path).files) {
    const fs::path entry = path / name;
    std::string* const role = role_of(name, folder);
    // torchvision keeps each archive beside the file that it unpacked.
    if (role == nullptr || entry.string() == *role + ".gz") {
      continue;
    }
    if (!role->empty()) {
      support::fail<DataError>("both '{}' and '{}' could be meant; keep one data set in a folder",
                               *role, entry.string());
    }
    *role = entry;
  }
  return folder;
}

IdxFolder find_idx_folder(const fs::path& path) {
  for (const fs::path& candidate : {path, path / "raw"}) {
    if (IdxFolder folder = scan_idx_folder(candidate); !folder.empty()) {
      return folder;
    }
  }
  IdxFolder found;
  for (const std::string& child : list_folder(path).folders) {
    const IdxFolder folder = scan_idx_folder(path / child / "raw");
    if (folder.empty()) {
      continue;
    }
    if (!found.empty()) {
      support::fail<DataError>("both '{}' and '{}' hold a data set; name one of them",
                               found.path.string(), folder.path.string());
    }
    found = folder;
  }
  return found;
}

ByteRows read_idx_split(const fs::path& folder, const IdxPaths& paths, std::string_view split) {
  if (paths.images.empty() || paths.labels.empty()) {
    support::fail<DataError>("'{}' lacks {}-{}-ubyte; add that file, gzipped or not",
                             folder.string(), split,
                             paths.images.empty() ? "images-idx3" : "labels-idx1");
  }
  ByteRows rows{read_idx(paths.images), read_idx(paths.labels)};
  const Shape& images = rows.images.shape();
  const Shape& labels = rows.labels.shape();
  if (images.size() < 3 || labels != Shape{images[0]}) {
    support::fail<DataError>(
        "the images {} of '{}' do not match the labels {} of '{}'; they must be [rows, height, "
        "width] and [rows], so take both from one data set",
        to_string(images), paths.images, to_string(labels), paths.labels);
  }
  return rows;
}

std::int64_t classes_in(const ByteRows& rows) {
  const auto labels = rows.labels.values<std::uint8_t>();
  return *std::max_element(labels.begin(), labels.end()) + 1;
}

}  // namespace

std::optional<Splits> open_idx_folder(const fs::path& folder) {
  const IdxFolder found = find_idx_folder(folder);
  if (found.empty()) {
    return std::nullopt;
  }
  ByteSplits splits{.train = read_idx_split(found.path, found.train, "train")};
  splits.classes = classes_in(splits.train);
  if (!found.test.empty()) {
    const ByteRows& test = splits.test.emplace(read_idx_split(found.path, found.test, "t10k"));
    if (test.image_shape() != splits.train.image_shape()) {
      support::fail<DataError>(
          "the images of '{}' are {} but those of '{}' are {}; take both from one data set",
          found.test.images, to_string(test.image_shape()), found.train.images,
          to_string(splits.train.image_shape()));
    }
    splits.classes = std::max(splits.classes, classes_in(test));
  }
  return serve_from_memory(std::move(splits));
}

}  // namespace millrace::data
