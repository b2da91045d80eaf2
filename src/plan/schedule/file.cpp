// Joins the schedule format to the file system, which the planner does not touch.

#include <millrace/schedule.hpp>

#include "plan/schedule/text.hpp"
#include "support/file.hpp"
#include "support/text.hpp"

namespace millrace {

Schedule read_schedule(const std::string& path) {
  // The largest schedule, lowered, quoted and in UTF-16, takes about 12 MiB.
  constexpr std::int64_t kMostBytes = 16 << 20;
  const support::InputFile file(path);
  if (file.size() > kMostBytes) {
    support::fail<DataError>("'{}' has {}, but a schedule has at most {}; check the path", path,
                             support::format_bytes(file.size()), support::format_bytes(kMostBytes));
  }
  return planning::parse_schedule(file.head(kMostBytes), path);
}

void write_schedule(const std::string& path, const Schedule& schedule) {
  const std::string text = planning::format_schedule(schedule);
  support::replace_file(path, text);
}

}  // namespace millrace
