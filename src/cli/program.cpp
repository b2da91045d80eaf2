#include "cli/program.hpp"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <new>
#include <system_error>

#include "cli/flags/command.hpp"
#include "cli/interrupt.hpp"
#include "cli/ranks.hpp"
#include "cli/report.hpp"
#include "support/outputs.hpp"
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

std::string json_text(const Command& command, const Report& report, Gpus gpus) {
  Json json{
      {"schema_version", kSchemaVersion}, {"version", MILLRACE_VERSION}, {"command", command.name}};
  json.update(report.json);
  json["hardware"]["simulated"] = gpus == Gpus::simulated;
  // A path need not be UTF-8.
  std::string text = json.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
  for (const std::string& object : report.objects) {
    text.back() =
        ',';  // In place of the brace that ends the one, and of that which starts the other.
    text.append(object, 1);
  }
  return text + "\n";
}

std::vector<support::NamedFile> inputs_of(const Request& request) {
  const ClassifierOptions& classifier = request.classifier;
  std::vector<support::NamedFile> inputs =
      support::member_files({"--weights", classifier.weights}, request.placement.members);
  inputs.insert(
      inputs.end(),
      {{"--weights", classifier.weights},
       {"--model", support::names_onnx_file(classifier.model.name) ? classifier.model.name : ""},
       {"--resume", request.training.resume},
       {"--data", classifier.data == kSyntheticData ? "" : classifier.data},
       {"--class-names", request.class_names_file},
       {"--profile", request.profile.path},
       {"--schedule", request.plan.custom_schedule ? request.plan.schedule : ""}});
  for (const auto* schedules : {&request.sweep.schedules, &request.output.compare}) {
    for (const std::string& name : *schedules) {
      inputs.push_back({"a schedule", support::exists(name) ? name : ""});
    }
  }
  // Any file of weights beside an index may be one of its shards.
  const std::filesystem::path weights = classifier.weights;
  std::error_code no_folder;
  for (const auto& entry : std::filesystem::directory_iterator(
           weights.extension() == ".json" ? std::filesystem::absolute(weights).parent_path()
                                          : weights,
           no_folder)) {
    if (entry.path().extension() == ".safetensors") {
      inputs.push_back({"--weights", entry.path()});
    }
  }
  return inputs;
}

/// Checks all outputs before the work, and claims those that the training loop does not.
std::vector<std::unique_ptr<support::HeldFile>> claim_outputs(const Request& request) {
  if (request.processes().rank() > 0) {
    return {};
  }
  const OutputFlags& output = request.output;
  const std::vector<support::NamedFile> own{{"--save-outputs", output.save_outputs},
                                            {"--save-profile", request.profile.save},
                                            {"--save-schedule", output.save_schedule},
                                            {"--trace", output.trace},
                                            {"--report", output.report},
                                            {"--csv", output.csv},
                                            {"--output", output.onnx}};
  const TrainingOptions& training = request.training;
  std::vector<support::NamedFile> all =
      support::training_outputs(training.save, training.save_best, request.placement.members,
                                training.checkpoint, training.log);
  all.insert(all.end(), own.begin(), own.end());
  support::require_harmless(all, inputs_of(request));
  return support::claim_all(own);
}

/// CUDA and NCCL read these once, and no other thread may be running while they are set.
void set_vendor_variables(const Request& request) {
  // A stage has up to six streams, and streams that share a hardware queue wait for each other.
  ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*replace=*/0);
  if (!request.placement.device_options.peer_access) {
    ::setenv("NCCL_P2P_DISABLE", "1", /*replace=*/1);
  }
}

int run_command(int argc, const char* const* argv, Gpus gpus, Request& request, Console& console) {
  const std::vector<Command> commands{train_command(request),   eval_command(request),
                                      predict_command(request), export_command(request),
                                      bench_command(request),   plan_command(request),
                                      sweep_command(request),   scaling_command(request),
                                      devices_command(request), selftest_command(request)};
  const auto named = std::ranges::find(commands, argc > 1 ? argv[1] : "", &Command::name);
  const Joins rule = named == commands.end() ? Joins::never : named->joins;
  const int rank = launched_rank().value_or(0);
  if (rule == Joins::never && rank > 0) {
    return 0;
  }
  bool joins = rule == Joins::always || (rule == Joins::if_ranked && launched_rank());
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
    print_result(rank == 0 ? parsed.text : "");
    return 0;
  }
  joins = joins && (rule == Joins::always || request.placement.members == 0);
  if (!joins && rank > 0) {
    return 0;
  }
  set_vendor_variables(request);
  if (joins) {
    join_ranks(request, console);
  }
  const bool prints = request.processes().rank() == 0;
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
    print_result(request.output.json ? json_text(*parsed.command, report, gpus)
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
  } catch (const UnreadableImage& error) {
    return stop(error.what() + std::string(", or add --skip-unreadable"), kRefused);
  } catch (const InvalidArgument& error) {
    return stop(error.what(), kRefused);
  } catch (const std::bad_alloc&) {
    return stop("the host is out of memory; use a smaller batch, model or data set", kFailed);
  } catch (const std::exception& error) {
    return stop(error.what(), kFailed);
  }
}

}  // namespace millrace::cli
