#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace millrace {

enum class ActionKind : std::uint8_t {
  forward,
  backward,  ///< Both gradients.
  input_gradient,
  weight_gradient,
};

struct Action {
  int stage = 0;
  ActionKind kind = ActionKind::forward;
  int micro_batch = 0;

  bool operator==(const Action&) const = default;
};

/// "2F7", as in PyTorch's schedule files.
[[nodiscard]] std::string to_string(const Action& action);

/// What each device of a replica does, in order.
struct Schedule {
  int stages = 0;
  int micro_batches = 0;
  std::vector<std::vector<Action>> devices{};

  /// For each stage, the device on whose list it appears.
  [[nodiscard]] std::vector<int> placement() const;

  bool operator==(const Schedule&) const = default;
};

struct ScheduleInfo {
  std::string name;
  int chunks = 1;             ///< The stages on each device, by default.
  bool takes_chunks = false;  ///< Whether the caller may ask for another number.
};

[[nodiscard]] std::vector<ScheduleInfo> built_in_schedules();
/// The names of the built-in schedules, in the same order.
[[nodiscard]] std::vector<std::string> schedule_names();

/// Reads PyTorch's CSV format, in UTF-8. Throws a DataError that names the row, the cell and the
/// cause, or shows the cycle of a deadlock.
[[nodiscard]] Schedule read_schedule(const std::string& path);
void write_schedule(const std::string& path, const Schedule& schedule);

}  // namespace millrace
