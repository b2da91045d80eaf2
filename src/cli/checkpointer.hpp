#pragma once

#include <functional>
#include <optional>
#include <string>

#include "cli/job.hpp"

namespace millrace::cli {

/// Writes the file of `--checkpoint`. One that is there already and is not being resumed may be
/// days of work and a forgotten `--resume`, so it is kept under another name.
class Checkpointer {
 public:
  using Save = std::function<void(const std::string&, const CheckpointOptions&)>;

  Checkpointer(const Job& job, Save save, Console& console);
  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;
  ~Checkpointer();

  /// Joint. Does nothing without a path, or if that step is saved. Throws Error.
  void save(std::int64_t step, const LoaderPosition& position);
  /// Joint. Only warns of a file that cannot be written, because a later save may succeed.
  void try_to_save(std::int64_t step, const LoaderPosition& position);

 private:
  std::string path_;
  Save save_;
  Console& console_;
  std::map<std::string, std::string> metadata_;
  std::string spare_name_;  ///< Of the earlier file, if there is one.
  std::optional<std::int64_t> saved_step_;
};

}  // namespace millrace::cli
