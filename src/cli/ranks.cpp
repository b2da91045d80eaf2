#include "cli/ranks.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <thread>

#include "cli/flags.hpp"
#include "cli/report.hpp"
#include "cli/text.hpp"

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

FlagGroup process_flags(Request& request) {
  const auto store_timeout = [&request](const std::string& text) {
    const double seconds = parse_real(text);
    if (seconds <= 0) {
      refuse("'{}' is no time; give the seconds, above 0", text);
    }
    request.timeout = seconds;
  };
  return {
      "Failures",
      {{"--timeout", "SECONDS",
        "End the job when a rank is dead or missing, or NCCL is stuck, for this long (default 60)",
        store_timeout}}};
}

void join_ranks(Request& request, Console& console) {
  request.processes =
      Processes::from_launcher({.timeout_seconds = request.timeout, .on_failure = end_job});
  if (request.processes.rank() > 0) {
    console.set_silent(true);
    request.save = request.save_profile = request.trace = request.report = request.log = "";
  }
}

int launched_rank() {
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"}) {
    if (const char* rank = std::getenv(name)) {
      return static_cast<int>(std::strtol(rank, nullptr, 10));
    }
  }
  return 0;
}

WarningHandler own_warnings(const Request& request, Console& console) {
  const int rank = request.processes.rank();
  if (rank == 0) {
    return console.warning_handler();
  }
  return [rank](const std::string& message) {
    Console().warn(fmt::format("rank {}: {}", rank, message));
  };
}

void lead_ranks(const Job& job) {
  Json choices;
  if (job.tuning) {
    const PlanOptions& chosen = job.plan.options();
    choices = {{"split_before", chosen.split_before},
               {"micro_batches", chosen.micro_batches},
               {"micro_batch_size", chosen.micro_batch_size},
               {"schedule", chosen.schedule},
               {"chunks", chosen.chunks},
               {"recompute", chosen.recompute}};
  }
  static_cast<void>(job.request.processes.all_gather(choices.dump()));
}

Job follow_rank_zero(const Setup& setup) {
  const Json choices = Json::parse(setup.request.processes.all_gather("").front());
  PlanOptions options = plan_options(setup);
  if (!choices.is_null()) {
    choices["split_before"].get_to(options.split_before);
    choices["micro_batches"].get_to(options.micro_batches);
    choices["micro_batch_size"].get_to(options.micro_batch_size);
    choices["schedule"].get_to(options.schedule);
    choices["chunks"].get_to(options.chunks);
    choices["recompute"].get_to(options.recompute);
  }
  Job job{setup, plan(setup.model, options)};
  job.workload.data.test.reset();  // Rank 0 scores it.
  return job;
}

void compare_ranks(const Job& job, std::int64_t steps, Console& console) {
  const Request& request = job.request;
  if (request.processes.size() == 1) {
    return;
  }
  pass_on_warnings(request.processes, console);
  request.processes.require_same_data(*job.workload.data.train);
  request.processes.require_same({{"the steps", std::to_string(steps)},
                                  {"--checkpoint", request.checkpoint.empty() ? "none" : "given"},
                                  {"--checkpoint-every", std::to_string(request.checkpoint_every)},
                                  {"--eval-every", std::to_string(request.eval_every)},
                                  {"--resume", request.resumed ? "found" : "none"},
                                  {"shuffling", request.no_shuffle ? "off" : "on"},
                                  {"--augment", request.augment ? "on" : "off"},
                                  {"--no-flip", request.no_flip ? "given" : "none"},
                                  {"--skip-unreadable", request.skip_unreadable ? "on" : "off"},
                                  {"--weights", job.workload.weights ? "given" : "none"}});
}

void report_failure(const Request& request, const std::string& message, int status,
                    Console& console) {
  const int rank = request.processes.rank();
  if (rank > 0) {
    // Most failures meet all ranks alike. Rank 0 then reports it, which ends this process.
    std::this_thread::sleep_for(std::chrono::duration<double>(std::min(request.timeout / 2, 2.0)));
    console.set_silent(false);
  }
  console.line(rank > 0 ? fmt::format("millrace: rank {}: {}", rank, message)
                        : "millrace: " + message);
  print_last_words();
  request.processes.abandon(message, status);
}

}  // namespace millrace::cli
