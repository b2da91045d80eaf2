#include "cli/ranks.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <thread>

#include "cli/report.hpp"

namespace millrace::cli {
namespace {

/// At once, and from any thread: the main one may be waiting for a GPU that waits for a dead rank.
[[noreturn]] void end_job(const ProcessFailure& failure) {
  if (failure.status == 0) {  // Otherwise the rank at fault has said why.
    Console().line("millrace: " + failure.message);
  }
  print_last_words();
  std::_Exit(std::max(failure.status, 1));
}

void pass_on_warnings(const Processes& processes, Console& console) {
  const std::vector<std::string> all = processes.all_gather(
      Json(console.warnings()).dump(-1, ' ', false, Json::error_handler_t::replace));
  std::set<std::string> seen;
  for (std::size_t rank = 0; processes.rank() == 0 && rank < all.size(); ++rank) {
    for (const std::string& warning : Json::parse(all[rank]).get<std::vector<std::string>>()) {
      if (seen.insert(warning).second && rank > 0) {
        console.warn(fmt::format("rank {}: {}", rank, warning));
      }
    }
  }
}

}  // namespace

void join_ranks(Request& request, Console& console) {
  request.placement.processes = Processes::from_launcher(
      {.timeout_seconds = request.placement.device_options.timeout_seconds, .on_failure = end_job});
  if (request.processes().rank() > 0) {
    console.set_silent(true);
    OutputFlags& output = request.output;
    request.profile.save = output.trace = output.report = output.csv = output.save_outputs = "";
  }
}

std::optional<int> launched_rank() {
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"}) {
    if (const char* rank = std::getenv(name)) {
      return static_cast<int>(std::strtol(rank, nullptr, 10));
    }
  }
  return std::nullopt;
}

std::vector<std::string> describe_devices(const Job& job) {
  const Processes& processes = job.request.processes();
  Json own = Json::array();
  for (const DeviceInfo& device : job.placement.infos()) {
    own.push_back((processes.size() > 1 ? fmt::format("rank {}, ", processes.rank()) : "") +
                  device.name + ", " + device.description +
                  (device.threads > 0 ? ", " + counted(device.threads, "thread") : ""));
  }
  if (processes.size() == 1) {
    return own;
  }
  const std::vector<std::string> all =
      processes.all_gather(own.dump(-1, ' ', false, Json::error_handler_t::replace));
  std::vector<std::string> names;
  for (const int rank : ranks_of(job.plan, processes)) {
    names.push_back(Json::parse(all[rank]).at(names.size() % own.size()));
  }
  return names;
}

WarningHandler own_warnings(const Request& request, Console& console) {
  const int rank = request.processes().rank();
  if (rank == 0) {
    return console.warning_handler();
  }
  return [rank](const std::string& message) {
    Console().warn(fmt::format("rank {}: {}", rank, message));
  };
}

void compare_ranks(const Request& request, Console& console) {
  const ClassifierOptions& classifier = request.classifier;
  pass_on_warnings(request.processes(), console);
  request.processes().require_same({{"--augment", classifier.augment ? "on" : "off"},
                                    {"--no-flip", classifier.flip ? "none" : "given"},
                                    {"--weights", classifier.weights.empty() ? "none" : "given"}});
}

void report_failure(const Request& request, const std::string& message, int status,
                    Console& console) {
  const int rank = request.processes().rank();
  if (rank > 0) {
    // Most failures meet all ranks alike. Rank 0 then reports it, which ends this process.
    std::this_thread::sleep_for(std::chrono::duration<double>(
        std::min(request.placement.device_options.timeout_seconds / 2, 2.0)));
    console.set_silent(false);
  }
  console.line(rank > 0 ? fmt::format("millrace: rank {}: {}", rank, message)
                        : "millrace: " + message);
  print_last_words();
  request.placement.processes.abandon(message, status);
}

}  // namespace millrace::cli
