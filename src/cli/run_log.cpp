#include "cli/run_log.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <string_view>
#include <system_error>

#include "cli/text.hpp"

namespace millrace::cli {
namespace {

/// Rises when a key is removed or changes its meaning.
constexpr int kLogVersion = 1;

/// Whether an earlier log stops inside a line.
bool ends_inside_line(const std::string& path) {
  std::error_code unreadable;
  if (!std::filesystem::is_regular_file(path, unreadable)) {
    return false;
  }
  std::ifstream file(path, std::ios::binary);
  return file.seekg(-1, std::ios::end) && file.get() != '\n';
}

}  // namespace

RunLog::RunLog(std::string path, Console& console) : path_(std::move(path)), console_(console) {
  if (path_.empty()) {
    return;
  }
  inside_line_ = ends_inside_line(path_);
  // Without O_NONBLOCK, opening a named pipe would wait for a reader.
  descriptor_ = ::open(path_.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666);
  if (descriptor_ < 0) {
    refuse("cannot write '{}': {}; choose a file in a folder that exists and is writable", path_,
           std::generic_category().message(errno));
  }
  ::fcntl(descriptor_, F_SETFL, O_APPEND);
}

RunLog::~RunLog() {
  if (is_open()) {
    ::close(descriptor_);
  }
}

void RunLog::append(std::int64_t step, const Json& values) {
  if (!is_open()) {
    return;
  }
  Json json;
  json["schema_version"] = kLogVersion;
  json["step"] = step;
  json.update(values);
  const std::string line = (inside_line_ ? "\n" : "") + json.dump() + "\n";
  for (std::string_view rest = line; !rest.empty();) {
    const ssize_t count = ::write(descriptor_, rest.data(), rest.size());
    if (count <= 0) {
      if (!warned_) {
        console_.warn(fmt::format("cannot write '{}': {}; training goes on, and the log has gaps",
                                  path_, std::generic_category().message(errno)));
      }
      warned_ = true;
      return;
    }
    inside_line_ = rest[count - 1] != '\n';
    rest.remove_prefix(count);
  }
}

}  // namespace millrace::cli
