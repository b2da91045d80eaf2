#include "cli/program.hpp"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <system_error>

#include "cli/command.hpp"
#include "cli/interrupt.hpp"
#include "cli/outputs.hpp"
#include "cli/ranks.hpp"
#include "cli/report.hpp"
#include "cli/text.hpp"
#include "cli/values.hpp"
#include "support/printable.hpp"

namespace millrace::cli {
namespace {

/// Rises when a key is removed or changes its meaning.
constexpr int kSchemaVersion = 1;
constexpr int kFailed = 1;
constexpr int kRefused = 2;

void print_result(const std::string& text) {
  if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot write to standard output");
  }
}

std::string json_text(const Command& command, Report& report, Gpus gpus) {
  // A ledger can be large, and an ordered object copies its values as it grows.
  Json json = Json::object();
  json.get_ref<Json::object_t&>().reserve(report.json.size() + 4);
  json["schema_version"] = kSchemaVersion;
  json["version"] = MILLRACE_VERSION;
  json["command"] = command.name;
  for (auto& [key, value] : report.json.get_ref<Json::object_t&>()) {
    json[key] = std::move(value);
  }
  json["hardware"]["simulated"] = gpus == Gpus::simulated;
  // A path need not be UTF-8.
  return json.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
}

/// CUDA and NCCL read these once, and no other thread may be running while they are set.
void set_vendor_variables(const Request& request) {
  // A stage has up to six streams, and streams that share a hardware queue wait for each other.
  ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*replace=*/0);
  if (request.no_peer_access) {
    ::setenv("NCCL_P2P_DISABLE", "1", /*replace=*/1);
  }
}

int run_command(int argc, const char* const* argv, Gpus gpus, Request& request, Console& console) {
  const std::vector<Command> commands{train_command(request),   eval_command(request),
                                      bench_command(request),   plan_command(request),
                                      sweep_command(request),   scaling_command(request),
                                      devices_command(request), selftest_command(request)};
  const bool joins = std::any_of(commands.begin(), commands.end(), [&](const Command& command) {
    return command.spans_processes && argc > 1 && command.name == argv[1];
  });
  if (!joins && launched_rank() > 0) {
    return 0;
  }
  Parsed parsed;
  try {
    parsed = parse_arguments(argc, argv, commands);
    request.flags = parsed.flags;
  } catch (const InvalidArgument&) {
    if (joins) {
      join_ranks(request, console);  // So that the job reports a wrong flag once.
    }
    throw;
  }
  if (parsed.command == nullptr) {
    print_result(launched_rank() == 0 ? parsed.text : "");
    return 0;
  }
  set_vendor_variables(request);
  if (joins) {
    join_ranks(request, console);
  }
  const bool prints = request.processes.rank() == 0;
  if (gpus == Gpus::simulated) {
    console.warn("the GPUs are simulated; their times say nothing about real ones");
  }
  if (parsed.command->complete != nullptr) {
    request = parsed.command->complete(request, console);
    set_vendor_variables(request);
  }
  const auto claims = claim_outputs(request);
  catch_interrupts();
  Report report = parsed.command->run(request, console);
  stop_if_interrupted();
  if (prints) {
    print_result(request.json ? json_text(*parsed.command, report, gpus)
                              : support::printable_lines(report.text) + report.drawn);
  }
  return report.failed ? kFailed : 0;
}

}  // namespace

int run_program(int argc, const char* const* argv, Gpus gpus) {
  Console console;
  Request request{.simulated_gpus = gpus == Gpus::simulated};
  const auto stop = [&](const std::string& message, int status) {
    report_failure(request, message, status, console);
    return status;
  };
  try {
    return run_command(argc, argv, gpus, request, console);
  } catch (const Interrupted& interrupt) {
    return stop(interrupt.what(), interrupt.exit_status());
  } catch (const InvalidArgument& error) {
    const std::string message = error.what();
    const bool skippable = message.starts_with("the image '");
    return stop(message + (skippable ? ", or add --skip-unreadable" : ""), kRefused);
  } catch (const std::bad_alloc&) {
    return stop("the host is out of memory; use a smaller batch, model or data set", kFailed);
  } catch (const std::exception& error) {
    return stop(error.what(), kFailed);
  }
}

}  // namespace millrace::cli
