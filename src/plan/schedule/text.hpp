#pragma once

// Schedules in PyTorch's CSV format, in UTF-8.

#include <string>
#include <string_view>

#include <millrace/schedule.hpp>

namespace millrace::planning {

/// The valid schedule in a file's bytes. `path` is for messages. Throws DataError.
Schedule parse_schedule(std::string_view bytes, const std::string& path);

/// Throws InvalidArgument for a schedule that cannot run.
std::string format_schedule(const Schedule& schedule);

}  // namespace millrace::planning
