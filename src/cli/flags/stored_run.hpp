#pragma once

// The settings that `train` keeps in a checkpoint's metadata.

#include <map>
#include <string>

#include "cli/job.hpp"

namespace millrace::cli {

struct StoredRun {
  EarlierRun earlier;
  FlagValues flags;
};

/// The request's flags that outlast one start, with paths that hold from any folder.
FlagValues lasting_flags(const Request& request);

std::map<std::string, std::string> stored_settings(const Job& job);
/// Throws InvalidArgument.
StoredRun read_stored_run(const std::string& path);

}  // namespace millrace::cli
