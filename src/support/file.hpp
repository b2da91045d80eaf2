#pragma once

// Files whose failures become typed errors that name the path.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace millrace::support {

/// A regular file, open for reading. Any number of threads may read it at once.
class InputFile {
 public:
  /// Throws DataError.
  explicit InputFile(std::string path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::int64_t size() const { return size_; }
  /// Fills `bytes`, or throws DataError.
  void read(std::int64_t offset, std::span<std::byte> bytes) const;
  /// The first `count` bytes, or all of a shorter file.
  [[nodiscard]] std::string head(std::int64_t count) const;

 private:
  std::string path_;
  int descriptor_ = -1;
  std::int64_t size_ = 0;
};

/// A hidden file that this object holds locked, and removes. The kernel drops the lock of a process
/// that is killed, so what such a process leaves can be told from what a live one uses.
class HeldFile {
 public:
  /// Opens or creates it. `descriptor` is then -1, with errno EWOULDBLOCK if another holds it.
  explicit HeldFile(std::string path);
  HeldFile(const HeldFile&) = delete;
  HeldFile& operator=(const HeldFile&) = delete;
  ~HeldFile();

  [[nodiscard]] int descriptor() const { return descriptor_; }
  /// Gives it a lasting name. False, with errno set, if that fails.
  bool rename(const std::string& path);

 private:
  std::string path_;
  int descriptor_ = -1;
};

/// Keeps other processes from claiming `path` while the result lives. Throws DataError if one has.
std::unique_ptr<HeldFile> claim(const std::string& path);

/// A temporary file that takes the place of `path` on `commit`, and is removed without it. Those
/// that killed processes left in its folder are removed too.
class Replacement {
 public:
  /// Throws DataError if `path` cannot be replaced.
  explicit Replacement(std::string path);

  /// Takes room on the disk, in a file that will not be committed. Throws DataError.
  void reserve(std::int64_t bytes);
  /// Throws Error, as does `commit`.
  void append(std::span<const std::byte> bytes);
  /// Returns once the new contents are on the disk under the final name.
  void commit();

 private:
  [[noreturn]] void fail_to_write() const;

  std::string path_;
  std::string target_;  ///< `path_` with symbolic links followed, so that a link stays a link.
  std::optional<HeldFile> temporary_;
};

/// Absolute, and with the links followed as far as it exists.
std::string plain_path(const std::string& path);
/// False if one of them is empty. They need not exist.
bool same_file(const std::string& first, const std::string& second);
/// False also if that cannot be found out.
bool exists(const std::string& path);

/// Replaces a file atomically.
void replace_file(const std::string& path, std::string_view contents);

}  // namespace millrace::support
