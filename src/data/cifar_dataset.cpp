#include <algorithm>
#include <array>
#include <string_view>

#include "data/byte_rows.hpp"
#include "data/class_names.hpp"
#include "data/formats.hpp"
#include "support/file.hpp"
#include "support/text.hpp"

namespace millrace::data {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kCifarSide = 32;
constexpr std::int64_t kCifarPlane = kCifarSide * kCifarSide;
constexpr std::int64_t kMaxNamesBytes = 64 << 10;

struct CifarKind {
  const char* name;
  std::int64_t classes;
  std::int64_t label_bytes;  ///< CIFAR-100 has a coarse label before the fine one.
  std::vector<std::string> train;
  std::string test;
  const char* names;
  const char* folder;  ///< The folder that the archive unpacks to.
  const char* archive;
  const char* pickle_folder;
  const char* pickled_names;

  [[nodiscard]] std::int64_t record_bytes() const { return label_bytes + 3 * kCifarPlane; }
};

std::array<CifarKind, 2> cifar_kinds() {
  return {{{.name = "CIFAR-10",
            .classes = 10,
            .label_bytes = 1,
            .train = {"data_batch_1.bin", "data_batch_2.bin", "data_batch_3.bin",
                      "data_batch_4.bin", "data_batch_5.bin"},
            .test = "test_batch.bin",
            .names = "batches.meta.txt",
            .folder = "cifar-10-batches-bin",
            .archive = "cifar-10-binary.tar.gz",
            .pickle_folder = "cifar-10-batches-py",
            .pickled_names = "batches.meta"},
           {.name = "CIFAR-100",
            .classes = 100,
            .label_bytes = 2,
            .train = {"train.bin"},
            .test = "test.bin",
            .names = "fine_label_names.txt",
            .folder = "cifar-100-binary",
            .archive = "cifar-100-binary.tar.gz",
            .pickle_folder = "cifar-100-python",
            .pickled_names = "meta"}}};
}

bool has_file(const fs::path& folder, const std::string& name) {
  std::error_code absent;
  return fs::is_regular_file(folder / name, absent);
}

bool holds_cifar(const fs::path& folder, const CifarKind& kind) {
  return has_file(folder, kind.test) ||
         std::any_of(kind.train.begin(), kind.train.end(),
                     [&](const std::string& name) { return has_file(folder, name); });
}

void refuse_pickled_cifar(const fs::path& folder, const CifarKind& kind) {
  for (const fs::path& place : {folder, folder / kind.pickle_folder}) {
    if (has_file(place, fs::path(kind.train.front()).stem()) &&
        has_file(place, kind.pickled_names)) {
      support::fail<DataError>(
          "'{}' holds the Python version of {}, which is pickled; download and unpack the binary "
          "version, {}, from https://www.cs.toronto.edu/~kriz/cifar.html",
          place.string(), kind.name, kind.archive);
    }
  }
}

/// The numbered training files. The last ones may be absent, but a gap means a broken copy.
std::vector<std::string> cifar_training_files(const fs::path& folder, const CifarKind& kind) {
  std::vector<std::string> paths;
  for (const std::string& name : kind.train) {
    if (!has_file(folder, name)) {
      continue;
    }
    if (name != kind.train[paths.size()]) {
      support::fail<DataError>("'{}' has {} but lacks {}; unpack {} again", folder.string(), name,
                               kind.train[paths.size()], kind.archive);
    }
    paths.push_back(folder / name);
  }
  return paths;
}

std::int64_t count_records(const std::vector<std::string>& paths, const CifarKind& kind) {
  std::int64_t bytes = 0;
  for (const std::string& path : paths) {
    const std::int64_t size = support::InputFile(path).size();
    if (size > kMaxBytesInMemory - bytes) {
      support::fail<DataError>("'{}' has {}, and the limit of a {} split is {}; check the path",
                               path, support::format_bytes(size), kind.name,
                               support::format_bytes(kMaxBytesInMemory));
    }
    if (size == 0 || size % kind.record_bytes() != 0) {
      support::fail<DataError>(
          "'{}' is truncated or not {}: its {} bytes are not records of {}; unpack {} again", path,
          kind.name, size, kind.record_bytes(), kind.archive);
    }
    bytes += size;
  }
  return bytes / kind.record_bytes();
}

/// A record is its label, then the red, green and blue planes.
ByteRows read_records(const std::vector<std::string>& paths, const CifarKind& kind) {
  const std::int64_t count = count_records(paths, kind);
  ByteRows rows{Tensor(DType::uint8, {count, kCifarSide, kCifarSide, 3}),
                Tensor(DType::uint8, {count})};
  std::uint8_t* pixel = rows.images.values<std::uint8_t>().data();
  std::vector<std::uint8_t> record(kind.record_bytes());
  const std::uint8_t* const planes = record.data() + kind.label_bytes;
  std::int64_t row = 0;
  for (const std::string& path : paths) {
    const support::InputFile file(path);
    for (std::int64_t at = 0; at < file.size() && row < count; at += kind.record_bytes(), ++row) {
      file.read(at, std::as_writable_bytes(std::span(record)));
      const std::uint8_t label = record[kind.label_bytes - 1];
      if (label >= kind.classes) {
        support::fail<DataError>(
            "record {} of '{}' has the label {}, past {}'s {} classes; unpack {} again",
            at / kind.record_bytes(), path, label, kind.name, kind.classes, kind.archive);
      }
      rows.labels.values<std::uint8_t>()[row] = label;
      for (std::int64_t i = 0; i < kCifarPlane; ++i) {
        *pixel++ = planes[i];
        *pixel++ = planes[kCifarPlane + i];
        *pixel++ = planes[2 * kCifarPlane + i];
      }
    }
  }
  return rows;
}

/// One name a line.
std::vector<std::string> read_cifar_names(const std::string& path, const CifarKind& kind) {
  const std::string text = support::InputFile(path).head(kMaxNamesBytes);
  std::string_view rest = text;
  rest.remove_prefix(rest.starts_with("\xEF\xBB\xBF") ? 3 : 0);
  std::vector<std::string> names;
  while (!rest.empty()) {
    const std::string_view line = rest.substr(0, rest.find_first_of("\r\n"));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    if (const std::size_t first = line.find_first_not_of(" \t"); first != std::string_view::npos) {
      names.emplace_back(line.substr(first, line.find_last_not_of(" \t") + 1 - first));
    }
  }
  check_class_names(names, "'" + path + "'");
  if (std::ssize(names) != kind.classes) {
    support::fail<DataError>("'{}' has {} names, and {} has {} classes; write one name a line",
                             path, names.size(), kind.name, kind.classes);
  }
  return names;
}

Splits open_cifar(const fs::path& folder, const CifarKind& kind,
                  const std::vector<std::string>& class_names) {
  ByteSplits splits{.classes = kind.classes, .moments_by_channel = true};
  if (has_file(folder, kind.names)) {
    splits.class_names = read_cifar_names(folder / kind.names, kind);
    if (!class_names.empty()) {
      splits.labels = labels_of(splits.class_names, folder, class_names, kModelClasses);
      splits.class_names = class_names;
      splits.classes = std::ssize(class_names);
    }
  }
  const std::vector<std::string> train = cifar_training_files(folder, kind);
  const std::vector<std::string> test{folder / kind.test};
  splits.train = read_records(train.empty() ? test : train, kind);
  if (!train.empty() && has_file(folder, kind.test)) {
    splits.test = read_records(test, kind);
  }
  return serve_from_memory(std::move(splits));
}

}  // namespace

bool is_cifar_file(const fs::path& path) {
  const std::string name = path.filename();
  const auto kinds = cifar_kinds();
  return std::any_of(kinds.begin(), kinds.end(), [&](const CifarKind& kind) {
    return name == kind.test || std::count(kind.train.begin(), kind.train.end(), name) > 0;
  });
}

std::optional<Splits> open_cifar_folder(const fs::path& folder,
                                        const std::vector<std::string>& class_names) {
  const auto kinds = cifar_kinds();
  std::vector<std::pair<fs::path, const CifarKind*>> found;
  for (const CifarKind& kind : kinds) {
    for (const fs::path& place : {folder, folder / kind.folder}) {
      if (holds_cifar(place, kind)) {
        found.emplace_back(place, &kind);
      }
    }
  }
  if (found.size() > 1) {
    support::fail<DataError>(
        "both {} in '{}' and {} in '{}' could be meant; name a folder with one",
        found[0].second->name, found[0].first.string(), found[1].second->name,
        found[1].first.string());
  }
  if (found.size() == 1) {
    return open_cifar(found[0].first, *found[0].second, class_names);
  }
  for (const CifarKind& kind : kinds) {
    refuse_pickled_cifar(folder, kind);
  }
  return std::nullopt;
}

}  // namespace millrace::data
