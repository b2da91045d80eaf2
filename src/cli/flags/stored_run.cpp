#include "cli/flags/stored_run.hpp"

#include <algorithm>
#include <filesystem>
#include <set>

#include "cli/report.hpp"
#include "support/json.hpp"

namespace millrace::cli {
namespace {

constexpr const char* kSettingsKey = "millrace.settings";
constexpr int kSettingsVersion = 1;

/// Outputs are never taken from a checkpoint, and these inputs concern only the start of a run.
bool belongs_to_one_start(const std::string& flag) {
  static const std::set<std::string> flags{
      "--checkpoint",   "--class-names", "--json",
      "--log",          "--profile",     "--replace-classifier",
      "--report",       "--resume",      "--save",
      "--save-profile", "--trace",       "--trace-steps",
      "--timeout",      "--weights",     "--save-best"};
  return flags.contains(flag);
}

/// Also those that the weights, the data or a default settled, so that a change can name them.
FlagValues flags_to_store(const Job& job) {
  FlagValues flags = lasting_flags(job.request);
  const Json settings = job_report(job).json.at("settings");
  for (const char* key : {"model", "classes", "channels", "loss", "seed", "batch", "optimizer",
                          "lr", "lr_schedule", "momentum", "weight_decay", "clip_grad_norm"}) {
    std::string flag = std::string("--") + key;
    std::replace(flag.begin(), flag.end(), '_', '-');
    const Json& value = settings.at(key);
    flags[flag] = {value.is_string() ? value.get<std::string>() : value.dump()};
  }
  std::vector<std::string> widths;
  for (const std::int64_t width : job.classifier.description.widths) {
    widths.push_back(std::to_string(width));
  }
  if (!widths.empty()) {
    flags["--widths"] = {joined(widths, ",")};
  }
  if (const std::int64_t size = job.plan.options().micro_batch_size; size > 0) {
    flags.try_emplace("--micro-batch-size", 1, std::to_string(size));
  } else {
    flags.try_emplace("--micro-batches", 1, std::to_string(job.plan.schedule().micro_batches));
  }
  if (!job.request.training.steps && !job.request.training.epochs) {
    flags["--epochs"] = {"1"};
  }
  return flags;
}

}  // namespace

FlagValues lasting_flags(const Request& request) {
  FlagValues flags = request.flags;
  std::erase_if(flags, [](const auto& flag) { return belongs_to_one_start(flag.first); });
  const auto absolute = [](const std::string& path) {
    return std::filesystem::absolute(path).lexically_normal().string();
  };
  if (!request.classifier.data.empty() && request.classifier.data != kSyntheticData) {
    flags["--data"] = {absolute(request.classifier.data)};
  }
  if (support::names_onnx_file(request.classifier.model.name)) {
    flags["--model"] = {absolute(request.classifier.model.name)};
  }
  if (request.plan.custom_schedule) {
    flags["--schedule"] = {absolute(request.plan.schedule)};
  }
  return flags;
}

std::map<std::string, std::string> stored_settings(const Job& job) {
  const PlanOptions& plan = job.plan.options();
  Json json;
  json["version"] = kSettingsVersion;
  json["flags"] = flags_to_store(job);
  json["precision"] = to_string(plan.precision);
  json["threads"] = job.placement.infos().front().threads;
  json["processes"] = job.request.processes().size();
  json["replicas"] = plan.replicas;
  json["stages"] = plan.stages;
  json["batch"] = plan.batch;
  json["micro_batches"] = job.plan.schedule().micro_batches;
  json["micro_batch_size"] = plan.micro_batch_size;
  return {{kSettingsKey, json.dump(-1, ' ', false, Json::error_handler_t::replace)}};
}

StoredRun read_stored_run(const std::string& path) {
  StoredRun run;
  EarlierRun& earlier = run.earlier;
  const std::map<std::string, std::string> metadata = read_checkpoint_info(path).metadata;
  const auto entry = metadata.find(kSettingsKey);
  const auto read = [&](const nlohmann::json& json) {
    if (!json.contains("version")) {
      fail("'{}' was saved by another program and has no flags to reuse; give it to --weights",
           path);
    }
    if (json.at("version") != kSettingsVersion) {
      fail("'{}' has settings of version {}, and this program reads version {}; upgrade millrace",
           path, json.at("version").dump(), kSettingsVersion);
    }
    const auto count = [&](const char* key, std::int64_t least = 1) {
      return static_cast<int>(
          std::clamp(json.at(key).get<std::int64_t>(), least, support::kMaxCount));
    };
    json.at("flags").get_to(run.flags);
    json.at("precision").get_to(earlier.precision);
    earlier.threads = count("threads", 0);
    earlier.processes = count("processes");
    earlier.stages = count("stages");
    earlier.replicas = count("replicas");
    earlier.batch = count("batch");
    earlier.micro_batches = count("micro_batches");
    earlier.micro_batch_size = count("micro_batch_size", 0);
  };
  try {
    support::read_json(entry != metadata.end() ? entry->second : "{}", read);
  } catch (const DataError& error) {
    fail("the settings in '{}' are damaged: {}; give it to --weights", path, error.what());
  }
  std::erase_if(run.flags, [](const auto& flag) {
    return belongs_to_one_start(flag.first) || flag.second.empty();
  });
  return run;
}

}  // namespace millrace::cli
