#include <algorithm>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include "cli/flags/command.hpp"

namespace millrace::cli {
namespace {

constexpr std::size_t kFlagColumnWidth = 28;

/// The value's name alone, without CLI11's marks for a flag that may repeat.
class HelpFormatter : public CLI::Formatter {
 public:
  HelpFormatter() {
    column_width(kFlagColumnWidth);
    label("SUBCOMMAND", "COMMAND");
  }

  std::string make_option_opts(const CLI::Option* option) const override {
    return option->get_items_expected_max() == 0 ? "" : " " + option->get_type_name();
  }
};

CLI::Option* add_one_flag(CLI::App& app, const Flag& flag) {
  if (flag.value_name.empty()) {
    return app.add_flag_callback(
        flag.name, [&flag] { flag.store(""); }, flag.help);
  }
  const CLI::callback_t store_all = [&flag](const CLI::results_t& values) {
    try {
      std::for_each(values.begin(), values.end(), flag.store);
    } catch (const InvalidArgument& error) {
      fail("{}: {}", flag.name, error.what());
    }
    return true;
  };
  return app.add_option(flag.name, store_all, flag.help)->type_name(flag.value_name)->take_all();
}

void add_command(CLI::App& program, const Command& command) {
  CLI::App& app = *program.add_subcommand(command.name, command.summary)->group("Commands");
  app.footer("Examples:\n  " + joined(command.examples, "\n  "));
  for (const FlagGroup& group : command.groups) {
    for (const Flag& flag : group.flags) {
      add_one_flag(app, flag)->group(group.title);
    }
  }
}

FlagValues given_flags(const CLI::App& app, const Command& command) {
  FlagValues given;
  for (const FlagGroup& group : command.groups) {
    for (const Flag& flag : group.flags) {
      const CLI::Option& option = *app.get_option(flag.name);
      if (option.count() > 0 && flag.value_name.empty()) {
        given[flag.name] = {option.as<bool>() ? "true" : "false"};
      } else if (option.count() > 0) {
        given[flag.name] = option.results();
      }
    }
  }
  return given;
}

}  // namespace

Parsed parse_arguments(int argc, const char* const* argv, const std::vector<Command>& commands) {
  CLI::App program("Trains neural networks across GPUs, or on the CPU.", "millrace");
  program.formatter(std::make_shared<HelpFormatter>());
  program.set_version_flag("--version", "millrace " MILLRACE_VERSION, "Print the version and exit");
  program.require_subcommand(0, 1);
  std::vector<std::string> names;
  std::string footer = "Examples:\n";
  for (const Command& command : commands) {
    add_command(program, command);
    names.push_back(command.name);
    footer += "  " + command.examples.front() + "\n";
  }
  program.footer(footer + "\n`millrace COMMAND --help` lists a command's flags.");

  try {
    program.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    return {.text = program.help()};
  } catch (const CLI::CallForVersion& version) {
    return {.text = version.what() + std::string("\n")};
  } catch (const CLI::ParseError& error) {
    if (program.get_subcommands().empty()) {
      fail("'{}' is not a command; start with one of {}", argv[1], joined(names));
    }
    const CLI::App& command = *program.get_subcommands()[0];
    fail("{}; see `millrace {} --help`",
         dynamic_cast<const CLI::ExtrasError*>(&error) !=
                 nullptr  // Its own message lists them backwards.
             ? "not expected: " + joined(program.remaining(/*recurse=*/true), " ")
             : error.what(),
         command.get_name());
  }
  for (const Command& command : commands) {
    if (program.got_subcommand(command.name)) {
      return {.command = &command,
              .flags = given_flags(*program.get_subcommand(command.name), command)};
    }
  }
  fail("no command was given; start with one of {}, or see `millrace --help`", joined(names));
}

}  // namespace millrace::cli
