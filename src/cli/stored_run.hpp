#pragma once

// The settings that `train` keeps in a checkpoint's metadata.

#include <map>
#include <string>

#include "cli/job.hpp"

namespace millrace::cli {

struct StoredRun {
  Resumption resumption;
  FlagValues flags;
  int processes = 1;
  int stages = 1;
};

/// The request's flags that outlast one start, with paths that hold from any folder.
FlagValues lasting_flags(const Request& request);

/// That of the weights, and the settings.
std::map<std::string, std::string> checkpoint_metadata(const Job& job,
                                                       std::optional<double> lowest_loss);
/// Throws InvalidArgument.
StoredRun read_stored_run(const std::string& path);

}  // namespace millrace::cli
