#pragma once

#include <string>

#include "cli/report.hpp"

namespace millrace::cli {

/// The file of `--log`. Each line is one unbuffered write, so a reader sees it at once and a killed
/// run loses none. With an empty path it does nothing.
class RunLog {
 public:
  /// Throws InvalidArgument if the file cannot be opened, or holds something else than a log.
  RunLog(std::string path, Console& console);
  RunLog(const RunLog&) = delete;
  RunLog& operator=(const RunLog&) = delete;
  ~RunLog();

  [[nodiscard]] bool is_open() const { return descriptor_ >= 0; }
  /// A failure is only a warning: it is not worth the run.
  void append(std::int64_t step, const Json& values);

 private:
  std::string path_;
  Console& console_;
  int descriptor_ = -1;
  bool inside_line_ = false;  ///< A full disk has cut the last line short.
  bool warned_ = false;
};

}  // namespace millrace::cli
