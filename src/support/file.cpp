#include "support/file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <random>
#include <system_error>
#include <utility>

#include "support/text.hpp"

namespace millrace::support {
namespace {

std::string last_system_error() {
  return std::generic_category().message(errno);
}

std::filesystem::path folder_of(const std::string& path) {
  const std::filesystem::path folder = std::filesystem::path(path).parent_path();
  return folder.empty() ? "." : folder;
}

std::string followed(const std::string& path) {
  std::error_code missing;
  const std::filesystem::path target = std::filesystem::canonical(path, missing);
  return missing ? path : target.string();
}

/// Whether the name still leads to the open file, which its last holder may have removed.
bool is_named(int descriptor, const std::string& path) {
  struct stat opened {};
  struct stat named {};
  return ::fstat(descriptor, &opened) == 0 && ::lstat(path.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

void remove_abandoned_files(const std::filesystem::path& folder) {
  std::error_code failed;
  for (std::filesystem::directory_iterator entry(folder, failed), end; !failed && entry != end;
       entry.increment(failed)) {
    const std::filesystem::path& path = entry->path();
    if (!path.filename().string().starts_with(".millrace-") ||
        (path.extension() != ".partial" && path.extension() != ".lock")) {
      continue;
    }
    const int file = ::open(path.c_str(), O_WRONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (file >= 0) {
      if (::flock(file, LOCK_EX | LOCK_NB) == 0 && is_named(file, path)) {
        ::unlink(path.c_str());
      }
      ::close(file);
    }
  }
}

}  // namespace

HeldFile::HeldFile(std::string path) : path_(std::move(path)) {
  while (descriptor_ < 0) {
    const int file =
        ::open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0666);
    if (file < 0) {
      return;
    }
    // On a file system without locks it is held all the same, and never counts as abandoned.
    const bool taken = ::flock(file, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (!taken && is_named(file, path_)) {
      descriptor_ = file;
      return;
    }
    ::close(file);
    if (taken) {
      errno = EWOULDBLOCK;
      return;
    }
  }
}

HeldFile::~HeldFile() {
  if (descriptor_ >= 0) {
    ::unlink(path_.c_str());
    ::close(descriptor_);
  }
}

bool HeldFile::rename(const std::string& path) {
  if (std::rename(path_.c_str(), path.c_str()) != 0) {
    return false;
  }
  ::close(std::exchange(descriptor_, -1));
  return true;
}

std::unique_ptr<HeldFile> claim(const std::string& path) {
  const std::filesystem::path target = followed(path);
  const std::size_t name = std::hash<std::string>()(target.filename());
  auto lock =
      std::make_unique<HeldFile>(folder_of(target) / fmt::format(".millrace-{:x}.lock", name));
  if (lock->descriptor() < 0 && errno == EWOULDBLOCK) {
    fail<DataError>("another run is writing '{}'; end that run, or name another file", path);
  }
  return lock;
}

InputFile::InputFile(std::string path) : path_(std::move(path)) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  descriptor_ = ::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor_ < 0) {
    fail<DataError>("cannot open '{}': {}; check the path", path_, last_system_error());
  }
  struct stat status {};
  if (::fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    ::close(descriptor_);
    fail<DataError>("'{}' is not a regular file; give the path of a file", path_);
  }
  size_ = status.st_size;
}

InputFile::~InputFile() {
  ::close(descriptor_);
}

void InputFile::read(std::int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::pread(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) {
      continue;
    }
    if (count < 0) {
      fail<DataError>("cannot read '{}': {}; check the disk", path_, last_system_error());
    }
    if (count == 0) {
      fail<DataError>("'{}' is truncated at byte {}; copy it again", path_, offset);
    }
    offset += count;
    bytes = bytes.subspan(count);
  }
}

std::string InputFile::head(std::int64_t count) const {
  std::string text(std::min(count, size_), '\0');
  read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

Replacement::Replacement(std::string path) : path_(std::move(path)), target_(followed(path_)) {
  struct stat old {};
  const bool exists = ::stat(target_.c_str(), &old) == 0;
  if (!exists && errno != ENOENT) {
    fail<DataError>("cannot write '{}': {}; choose another path", path_, last_system_error());
  }
  if (path_.empty() || (exists && !S_ISREG(old.st_mode))) {
    fail<DataError>("cannot write '{}': it is not a regular file; give a file's name", path_);
  }
  remove_abandoned_files(folder_of(target_));
  std::random_device random;
  do {
    temporary_.emplace(folder_of(target_) /
                       fmt::format(".millrace-{:08x}{:08x}.partial", random(), random()));
  } while (temporary_->descriptor() < 0 && errno == EWOULDBLOCK);
  if (temporary_->descriptor() < 0) {
    fail<DataError>("cannot write '{}': {}; choose a folder that exists and is writable", path_,
                    last_system_error());
  }
  if (exists) {
    ::fchmod(temporary_->descriptor(), old.st_mode & 0777U);
  }
}

void Replacement::reserve(std::int64_t bytes) {
  const int error = ::posix_fallocate(temporary_->descriptor(), 0, bytes);
  if (error == ENOSPC || error == EDQUOT || error == EFBIG) {
    fail<DataError>("'{}' will take {}, which does not fit: {}; make room or choose another path",
                    path_, format_bytes(bytes), std::generic_category().message(error));
  }
}

void Replacement::append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(temporary_->descriptor(), bytes.data(), bytes.size());
    if (count >= 0) {
      bytes = bytes.subspan(count);
    } else if (errno != EINTR) {
      fail_to_write();
    }
  }
}

void Replacement::commit() {
  if (::fsync(temporary_->descriptor()) != 0 || !temporary_->rename(target_)) {
    fail_to_write();
  }
  // The new name is an entry of the folder. Some file systems cannot sync one, which is no error.
  const int folder = ::open(folder_of(target_).c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder >= 0) {
    ::fsync(folder);
    ::close(folder);
  }
}

void Replacement::fail_to_write() const {
  fail<Error>(
      "cannot write '{}': {}; any earlier file is unchanged, so make room or choose another path",
      path_, last_system_error());
}

std::string plain_path(const std::string& path) {
  const std::filesystem::path absolute = std::filesystem::absolute(path);
  std::error_code failed;
  const std::filesystem::path plain = std::filesystem::weakly_canonical(absolute, failed);
  return failed ? absolute : plain;
}

bool same_file(const std::string& first, const std::string& second) {
  std::error_code missing;
  return !first.empty() && !second.empty() &&
         (plain_path(first) == plain_path(second) ||
          std::filesystem::equivalent(first, second, missing));
}

bool exists(const std::string& path) {
  std::error_code unreadable;
  return std::filesystem::exists(path, unreadable);
}

void replace_file(const std::string& path, std::string_view contents) {
  Replacement file(path);
  file.append(std::as_bytes(std::span(contents)));
  file.commit();
}

}  // namespace millrace::support
