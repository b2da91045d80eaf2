#pragma once

// Kinds of flag, and the groups of them that commands share. A flag refers to its target.

#include <string>
#include <vector>

#include "cli/flags/command.hpp"

namespace millrace::cli {

/// Sets the target to `value` if it is given.
Flag switch_flag(const char* name, bool& target, const char* help, bool value = true);
/// Refuses an empty value, which an unset shell variable would give.
Flag text_flag(const char* name, const char* value_name, std::string& target, const char* help);

template <typename T>
Flag count_flag(const char* name, T& target, const char* help, std::int64_t least = 1) {
  return {name, "N", help, [&target, least](const std::string& text) {
            target = static_cast<int>(support::parse_count(text, least));
          }};
}

Flag choice_flag(const char* name, std::string& target, const std::vector<std::string>& choices);
/// "1,2,4".
Flag counts_flag(const char* name, std::vector<std::int64_t>& target, const char* help);

/// A number of seconds, above 0.
Flag seconds_flag(const char* name, double& target, const char* help);

Flag no_predict_flag(Request& request);
Flag trace_flag(Request& request);
Flag trace_steps_flag(Request& request);
Flag report_flag(Request& request);

/// `--steps` and `--warmup` of a command that times steps.
FlagGroup timing_flags(Request& request, const char* steps_help, const char* warmup_help);
FlagGroup model_flags(Request& request);
FlagGroup data_flags(Request& request);
FlagGroup pipeline_flags(Request& request);
/// The memory limit and the profile's files, then the command's own.
FlagGroup planner_flags(Request& request, const std::vector<Flag>& own = {});
/// What describes a machine that is not here.
std::vector<Flag> machine_flags(Request& request);
Flag compare_flag(Request& request);
/// As `--schedule` does.
void store_schedule(Request& request, const std::string& text);
FlagGroup ensemble_flags(Request& request);
FlagGroup process_flags(Request& request);
FlagGroup device_flags(Request& request);
FlagGroup optimizer_flags(Request& request);
/// `--json` after the command's own.
FlagGroup output_flags(Request& request, std::vector<Flag> own = {});

}  // namespace millrace::cli
