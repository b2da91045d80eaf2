#pragma once

// Commands and flags as data. Only parser.cpp knows the library that parses them.

#include <functional>
#include <string>
#include <vector>

#include "cli/flags/request.hpp"

namespace millrace::cli {

class Console;
struct Report;

struct Flag {
  std::string name;
  std::string value_name;  ///< Empty for a switch.
  std::string help;
  /// Called for each time the flag is given. Throws InvalidArgument.
  std::function<void(const std::string&)> store;
};

struct FlagGroup {
  std::string title;
  std::vector<Flag> flags;
};

/// Whether a command's processes work together under a launcher. If not, rank 0 runs it alone.
enum class Joins : std::uint8_t {
  never,
  /// Only for one model, and if an MPI launcher gave the process a rank. So it also runs in a shell
  /// that has merely inherited Slurm's variables.
  if_ranked,
  always,
};

struct Command {
  std::string name;
  std::string summary;
  std::vector<FlagGroup> groups;
  std::vector<std::string> examples;
  Report (*run)(const Request& request, Console& console);
  Joins joins = Joins::never;
  /// Fills in what the flags leave to a file, before the outputs are checked. May be null.
  Request (*complete)(const Request& typed, Console& console) = nullptr;
};

// Each command's flags store into `request`.
Command train_command(Request& request);
Command eval_command(Request& request);
Command predict_command(Request& request);
Command export_command(Request& request);
Command bench_command(Request& request);
Command plan_command(Request& request);
Command sweep_command(Request& request);
Command scaling_command(Request& request);
Command devices_command(Request& request);
Command selftest_command(Request& request);

struct Parsed {
  const Command* command = nullptr;  ///< Null if only `text` was asked for.
  std::string text;                  ///< The help or the version.
  FlagValues flags;
};

/// Stores the flags of the command that the arguments name. Throws InvalidArgument.
Parsed parse_arguments(int argc, const char* const* argv, const std::vector<Command>& commands);

}  // namespace millrace::cli
