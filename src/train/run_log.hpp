#pragma once

#include <string>

#include <nlohmann/json.hpp>

#include <millrace/training.hpp>

namespace millrace::training {

/// Appends JSON lines to a file or a pipe. A failure to write is a warning, and never ends the run.
class RunLog {
 public:
  /// An empty path logs nothing. Throws InvalidArgument if the file cannot be opened.
  RunLog(std::string path, WarningHandler on_warning);
  RunLog(const RunLog&) = delete;
  RunLog& operator=(const RunLog&) = delete;
  ~RunLog();

  /// `results` has one for each member, and `epoch` counts from 1.
  void add_step(const std::vector<StepResult>& results, bool ensemble, std::int64_t epoch,
                double seconds);
  void add_scores(std::int64_t step, const Scores& scores);

 private:
  void append(std::int64_t step, const nlohmann::ordered_json& values);

  std::string path_;
  WarningHandler on_warning_;  ///< Empty once it has been used.
  int descriptor_ = -1;
  bool inside_line_ = false;  ///< The last line was cut short.
};

}  // namespace millrace::training
