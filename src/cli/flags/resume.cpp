#include "cli/flags/resume.hpp"

#include <algorithm>
#include <set>

#include "cli/flags/command.hpp"
#include "cli/flags/stored_run.hpp"
#include "support/file.hpp"

namespace millrace::cli {
namespace {

bool shapes_the_state(const std::string& flag) {
  static const std::set<std::string> flags{"--channels", "--classes",   "--ensemble",
                                           "--model",    "--optimizer", "--widths"};
  return flags.contains(flag);
}

/// Sets the stored flags in `request`. Throws InvalidArgument.
void apply_flags(FlagValues flags, const std::string& path, Request& request) {
  const Command command = train_command(request);
  for (const FlagGroup& group : command.groups) {
    for (const Flag& flag : group.flags) {
      const auto stored = flags.extract(flag.name);
      if (!stored || (flag.value_name.empty() && stored.mapped().back() != "true")) {
        continue;
      }
      try {
        std::for_each(stored.mapped().begin(), stored.mapped().end(), flag.store);
      } catch (const InvalidArgument& error) {
        fail("the {} that '{}' stores: {}", flag.name, path, error.what());
      }
      request.flags[flag.name] = stored.mapped();
    }
  }
  if (!flags.empty()) {
    fail("'{}' was trained with {}, which this program lacks; upgrade millrace", path,
         flags.begin()->first);
  }
}

std::string values_text(const std::vector<std::string>& values) {
  return joined(values, ",");
}

bool same_values(const std::vector<std::string>& first, const std::vector<std::string>& second) {
  if (values_text(first) == values_text(second)) {
    return true;
  }
  try {
    return support::parse_real(first.back()) == support::parse_real(second.back());
  } catch (const InvalidArgument&) {
    return false;
  }
}

/// The stored flags that the typed ones contradict, although they have other names.
std::set<std::string> displaced_flags(const Request& typed, const StoredRun& stored) {
  const FlagValues given = lasting_flags(typed);
  const auto changes = [&](const char* flag) {
    return given.contains(flag) &&
           (!stored.flags.contains(flag) || !same_values(given.at(flag), stored.flags.at(flag)));
  };
  const std::vector<std::string> names = schedule_names();
  const std::string schedule =
      stored.flags.contains("--schedule") ? stored.flags.at("--schedule").back() : kAuto;
  const bool from_file = schedule != kAuto && std::count(names.begin(), names.end(), schedule) == 0;

  bool recut = changes("--stages") || changes("--split-before") ||
               (typed.plan.custom_schedule && changes("--schedule"));
  std::set<std::string> displaced;
  if (recut || changes("--replicas") || typed.processes().size() != stored.earlier.processes) {
    displaced.insert("--devices");
  }
  if (changes("--devices") || typed.processes().size() != stored.earlier.processes) {
    displaced.insert("--replicas");
  }
  if (changes("--devices")) {
    const int width = stored.earlier.stages;
    const auto devices = static_cast<int>(support::split_list(typed.placement.devices).size());
    const bool spans = width % devices == 0 && devices * typed.processes().size() % width == 0;
    recut = recut || (devices % width != 0 && !spans) ||
            (devices >= width && typed.placement.replicas > 0 &&
             typed.placement.replicas * width != devices);
  }
  if (recut) {
    displaced.insert({"--stages", "--split-before"});
  }
  if (from_file && (recut || changes("--micro-batches") || changes("--micro-batch-size"))) {
    displaced.insert("--schedule");
  }
  if (changes("--schedule")) {
    displaced.insert("--chunks");
  }
  if (changes("--steps") || changes("--epochs")) {
    displaced.insert({"--steps", "--epochs"});
  }
  return displaced;
}

void name_overrides(const Request& typed, const FlagValues& stored, Console& console) {
  for (const auto& [flag, values] : lasting_flags(typed)) {
    const auto earlier = stored.find(flag);
    if (earlier == stored.end()) {
      if (values.back() != "false") {
        console.line(
            fmt::format("{} {} overrides the checkpoint's default", flag, values_text(values)));
      }
    } else if (!same_values(values, earlier->second)) {
      // An ONNX file may have moved. Its checksum decides whether it is the same.
      if (shapes_the_state(flag) && !(support::names_onnx_file(values.back()) &&
                                      support::names_onnx_file(earlier->second.back()))) {
        fail(
            "'{}' was trained with {} {}, which a resumed run cannot change to {}; leave it out, "
            "or start a new run with --weights",
            typed.training.resume, flag, values_text(earlier->second), values_text(values));
      }
      console.line(fmt::format("{} {} overrides the checkpoint's {}", flag, values_text(values),
                               values_text(earlier->second)));
    }
  }
}

}  // namespace

Request with_resumed_settings(const Request& typed, Console& console) {
  const std::string& path = typed.training.resume;
  // One command may serve a job's first start, when there is no checkpoint yet, and every restart.
  if (path.empty() ||
      (support::same_file(path, typed.training.checkpoint) && !support::exists(path))) {
    return typed;
  }
  StoredRun stored = read_stored_run(typed.training.resume);
  name_overrides(typed, stored.flags, console);
  if (!typed.classifier.weights.empty()) {
    console.line(
        fmt::format("the checkpoint's weights take the place of '{}'", typed.classifier.weights));
  }
  for (const std::string& flag : displaced_flags(typed, stored)) {
    if (stored.flags.contains(flag) && !typed.flags.contains(flag)) {
      console.line(fmt::format("the checkpoint's {} {} gives way to the new settings", flag,
                               values_text(stored.flags.at(flag))));
      stored.flags.erase(flag);
    }
  }
  // The planner's choice is kept too: another profile might lead to another.
  const bool chosen_before = stored.flags["--micro-batches"] == std::vector<std::string>{kAuto};
  stored.earlier.keeps_micro_batches = typed.plan.micro_batches == 0 &&
                                       typed.plan.micro_batch_size == 0 &&
                                       (!typed.tune.choose_micro_batches || chosen_before);
  std::erase_if(stored.flags, [&](const auto& flag) {
    return typed.flags.contains(flag.first) || flag.first.starts_with("--micro-batch");
  });

  Request request = typed;
  apply_flags(stored.flags, typed.training.resume, request);
  request.resumed = stored.earlier;
  request.classifier.resume = path;
  if (stored.earlier.batch == request.plan.batch) {
    request.placement.allowed_replicas = stored.earlier.replicas;
  }
  for (const Precision precision : {Precision::fp32, Precision::tf32}) {
    if (stored.earlier.precision == to_string(precision)) {
      request.placement.preferred_precision = precision;
    }
  }
  request.tune.choose_micro_batches = typed.tune.choose_micro_batches && !chosen_before;
  request.classifier.weights.clear();
  request.classifier.replace_classifier = false;
  if (request.training.checkpoint.empty() && typed.training.checkpoint_every == 0) {
    request.training.checkpoint_every = 0;
  }
  return request;
}

void keep_micro_batches(const Request& request, PlanOptions& options) {
  if (!request.resumed || !request.resumed->keeps_micro_batches || request.plan.custom_schedule) {
    return;
  }
  const EarlierRun& earlier = *request.resumed;
  const std::int64_t run = std::max<std::int64_t>(options.norm_rows, 1);
  if (earlier.micro_batch_size > 0 && earlier.micro_batch_size % run == 0) {
    options.micro_batch_size = earlier.micro_batch_size;
    return;
  }
  // Small replicas shared their statistics, so to batch norm they were one micro-batch.
  const bool shared =
      earlier.micro_batches == 1 && earlier.batch / earlier.replicas < kBatchNormRows;
  const double parts = shared ? 1 : static_cast<double>(earlier.replicas) * earlier.micro_batches;
  const std::int64_t most = (options.batch + run - 1) / run / options.replicas;
  // Rounding down, so that they never get smaller.
  options.micro_batches = static_cast<int>(
      std::clamp<double>(static_cast<double>(options.batch) * parts /
                             (static_cast<double>(earlier.batch) * options.replicas),
                         1, static_cast<double>(std::max<std::int64_t>(most, 1))));
}

void announce_changes(const Job& job, Console& console) {
  const Request& request = job.request;
  const EarlierRun& earlier = request.resumed.value();
  const PlanOptions& plan = job.plan.options();
  if (to_string(plan.precision) != earlier.precision && !request.placement.precision) {
    console.warn(fmt::format("the precision is {} on these devices, and was {}",
                             to_string(plan.precision), earlier.precision));
  }
  const int threads = job.placement.infos().front().threads;
  if (request.placement.device_options.threads == 0 && std::min(threads, earlier.threads) > 0 &&
      threads != earlier.threads) {
    console.line(
        fmt::format("a CPU device has {0} and had {1}, so sums may round otherwise; --threads {1} "
                    "keeps the bits",
                    counted(threads, "thread"), earlier.threads));
  }
  const int micro_batches = job.plan.schedule().micro_batches;
  if (plan.replicas != earlier.replicas || micro_batches != earlier.micro_batches) {
    console.line(fmt::format("replicas x micro-batches is {} x {}, and was {} x {}", plan.replicas,
                             micro_batches, earlier.replicas, earlier.micro_batches));
  }
  if (earlier.keeps_micro_batches && micro_batches < plan.stages) {
    console.line(fmt::format(
        "keeping {} keeps the results, but leaves stages idle; --micro-batches auto may be faster",
        counted(micro_batches, "micro-batch")));
  }
  if (request.training.checkpoint.empty()) {
    console.line(fmt::format("no later step is saved to {0}; add --checkpoint {0} for that",
                             request.training.resume));
  }
}

}  // namespace millrace::cli
