#include "cli/resume.hpp"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <set>

#include "cli/command.hpp"
#include "cli/stored_run.hpp"
#include "cli/text.hpp"
#include "cli/values.hpp"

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
        refuse("the {} that '{}' stores: {}", flag.name, path, error.what());
      }
      request.flags[flag.name] = stored.mapped();
    }
  }
  if (!flags.empty()) {
    refuse("'{}' was trained with {}, which this program lacks; upgrade millrace", path,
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
    return parse_real(first.back()) == parse_real(second.back());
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
               (typed.custom_schedule && changes("--schedule"));
  std::set<std::string> displaced;
  if (recut || changes("--replicas") || typed.processes.size() != stored.processes) {
    displaced.insert("--devices");
  }
  if (changes("--devices") || typed.processes.size() != stored.processes) {
    displaced.insert("--replicas");
  }
  if (changes("--devices")) {
    const int width = stored.stages;
    const auto devices = static_cast<int>(split_list(typed.devices).size());
    recut =
        recut || devices % width != 0 || (typed.replicas > 0 && typed.replicas * width != devices);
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
      if (shapes_the_state(flag)) {
        refuse(
            "'{}' was trained with {} {}, which a resumed run cannot change to {}; leave it out, "
            "or start a new run with --weights",
            typed.resume, flag, values_text(earlier->second), values_text(values));
      }
      console.line(fmt::format("{} {} overrides the checkpoint's {}", flag, values_text(values),
                               values_text(earlier->second)));
    }
  }
}

/// The same command then serves the first start of a job and every restart.
bool is_first_start(const Request& typed) {
  std::error_code unreadable;
  return same_file(typed.resume, typed.checkpoint) &&
         !std::filesystem::exists(typed.resume, unreadable);
}

}  // namespace

Request with_resumed_settings(const Request& typed, Console& console) {
  if (typed.checkpoint_every > 0 && typed.checkpoint.empty()) {
    refuse("--checkpoint-every has no file to write; add --checkpoint");
  }
  if (typed.resume.empty()) {
    return typed;
  }
  if (is_first_start(typed)) {
    console.line(fmt::format("{} does not exist yet, so training starts anew", typed.resume));
    return typed;
  }
  StoredRun stored = read_stored_run(typed.resume);
  name_overrides(typed, stored.flags, console);
  if (!typed.weights.empty()) {
    console.line(fmt::format("the checkpoint's weights take the place of '{}'", typed.weights));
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
  stored.resumption.keeps_micro_batches = typed.micro_batches == 0 && typed.micro_batch_size == 0 &&
                                          (!typed.choose_micro_batches || chosen_before);
  std::erase_if(stored.flags, [&](const auto& flag) {
    return typed.flags.contains(flag.first) || flag.first.starts_with("--micro-batch");
  });

  Request request = typed;
  apply_flags(stored.flags, typed.resume, request);
  request.resumed = std::move(stored.resumption);
  request.choose_micro_batches = typed.choose_micro_batches && !chosen_before;
  request.weights.clear();
  request.replace_classifier = false;
  if (request.checkpoint.empty()) {
    request.checkpoint_every = 0;
  }
  return request;
}

void keep_micro_batches(const Request& request, PlanOptions& options) {
  if (!request.resumed || !request.resumed->keeps_micro_batches || request.custom_schedule) {
    return;
  }
  const Resumption& earlier = *request.resumed;
  if (earlier.micro_batch_size > 0) {
    options.micro_batch_size = earlier.micro_batch_size;
    return;
  }
  // Rounding down, so that they never get smaller.
  options.micro_batches = static_cast<int>(std::clamp<double>(
      static_cast<double>(options.batch) * earlier.replicas * earlier.micro_batches /
          (static_cast<double>(earlier.batch) * options.replicas),
      1, static_cast<double>(std::max<std::int64_t>(options.batch / options.replicas, 1))));
}

bool resumes_same_data(const Job& job) {
  const std::optional<Resumption>& earlier = job.request.resumed;
  return earlier && earlier->data_rows == job.workload.data.train->rows() &&
         (earlier->data_fingerprint.empty() ||
          earlier->data_fingerprint == job.workload.fingerprint);
}

LoaderPosition starting_position(const Job& job) {
  if (!job.request.resumed) {
    return {};
  }
  const LoaderPosition& position = job.request.resumed->checkpoint.position;
  return resumes_same_data(job) ? position : LoaderPosition{.epoch = position.epoch};
}

void announce_resumption(const Job& job, std::int64_t steps, Console& console) {
  const Request& request = job.request;
  const Resumption& earlier = request.resumed.value();
  const PlanOptions& plan = job.plan.options();
  console.line(fmt::format("resuming {} after step {} of {}", request.resume,
                           earlier.checkpoint.steps, steps));
  if (const std::int64_t rows = job.workload.data.train->rows(); rows != earlier.data_rows) {
    console.warn(fmt::format("the data has {} and had {}, so the epoch starts again",
                             counted(rows, "row"), earlier.data_rows));
  } else if (!resumes_same_data(job)) {
    console.warn("the data has as many rows as before, but other ones, so the epoch starts again");
  }
  if (to_string(plan.precision) != earlier.precision && !request.precision) {
    console.warn(fmt::format("the precision is {} on these devices, and was {}",
                             to_string(plan.precision), earlier.precision));
  }
  const int threads = infos_of(job.placement).front().threads;
  if (request.threads == 0 && std::min(threads, earlier.threads) > 0 &&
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
  const auto* cosine = std::get_if<CosineRate>(&earlier.checkpoint.rate_schedule);
  if (cosine != nullptr && request.lr_schedule == "cosine" && cosine->steps != steps) {
    console.line(fmt::format("the cosine now ends at step {}, not {}", steps, cosine->steps));
  }
  if (request.checkpoint.empty() && steps > earlier.checkpoint.steps) {
    console.line(fmt::format("no later step is saved to {0}; add --checkpoint {0} for that",
                             request.resume));
  }
}

}  // namespace millrace::cli
