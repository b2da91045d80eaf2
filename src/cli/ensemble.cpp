#include "cli/ensemble.hpp"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <utility>

#include "cli/commands/train.hpp"
#include "cli/interrupt.hpp"
#include "cli/outputs.hpp"
#include "cli/score.hpp"
#include "cli/text.hpp"
#include "cli/training.hpp"
#include "cli/weights_file.hpp"

namespace millrace::cli {
namespace {

/// Whether `--weights` names the one file of all members, their checkpoint.
bool names_one_file(const std::string& weights) {
  std::error_code unreadable;
  return std::filesystem::exists(weights, unreadable) &&
         !std::filesystem::exists(member_path(weights, 0), unreadable);
}

void give_members_weights(const Job& job, Ensemble& ensemble) {
  const std::string& weights = job.request.weights;
  const auto read = [](const std::string& path, int models) {
    std::vector<TensorMap> stored = read_weights(path).models;
    if (std::ssize(stored) != models) {
      refuse("'{}' holds {}, not {}; give --ensemble their checkpoint, or a file for each, as '{}'",
             path, counted(std::ssize(stored), "model"), models, member_path(path, 0));
    }
    return stored;
  };
  if (names_one_file(weights)) {
    const std::vector<TensorMap> models = read(weights, ensemble.size());
    for (int member = 0; member < ensemble.size(); ++member) {
      give_weights(job, models[member], weights, ensemble.member(member));
    }
    return;
  }
  for (int member = 0; member < ensemble.size(); ++member) {
    const std::string path = member_path(weights, member);
    give_weights(job, read(path, 1).front(), path, ensemble.member(member));
  }
}

Job prepare_members(Request request, Task task, Console& console) {
  if (!request.trace.empty() || !request.report.empty() || !request.save_outputs.empty()) {
    refuse("--trace, --report and --save-outputs concern one model; leave them or --ensemble out");
  }
  if (request.processes.size() > 1) {
    refuse("--ensemble trains all members from one process; start it without mpirun or srun");
  }
  const std::string weights = request.weights;
  if (!weights.empty() && !names_one_file(weights)) {
    request.weights = member_path(weights, 0);
  }
  Job job = prepare_job(request, task, console);
  job.request.weights = weights;
  job.workload.weights.reset();
  return job;
}

Ensemble make_ensemble(const Job& job, std::int64_t steps, Console& console) {
  const Request& request = job.request;
  Ensemble ensemble(job.plan, job.placement.devices.value(), request.ensemble, job.optimizer,
                    trainer_options(request, steps, console));
  if (!request.weights.empty()) {
    give_members_weights(job, ensemble);
  }
  console.line(copies_text(counted(ensemble.size(), "member"), job));
  return ensemble;
}

/// Adds `members`, and counts all of them in `device_bytes`.
void report_members(const Job& job, Report& report) {
  const std::vector<std::string> names = device_names(job.placement);
  const std::vector<DeviceMemory> memory = job.plan.memory();
  std::vector<std::int64_t> bytes(names.size(), 0);
  std::size_t entry = 0;
  for (int member = 0; member < job.request.ensemble; ++member) {
    Json json;
    json["seed"] = job.request.seed + member;
    for (const DeviceMemory& own : memory) {
      json["devices"].push_back(names[entry]);
      bytes[entry] += own.total();
      entry = (entry + 1) % names.size();
    }
    report.json["members"].push_back(json);
  }
  report.json["settings"]["ensemble"] = job.request.ensemble;
  report.json["device_bytes"] = bytes;
  report.json["hardware"]["shared"] =
      shares_hardware(job.placement) || job.request.ensemble * memory.size() > names.size();
}

void add_rows(const Evaluation& part, Evaluation& all) {
  const auto rows = static_cast<double>(part.rows);
  all.rows += part.rows;
  all.correct += part.correct;
  all.total += part.total;
  all.loss += (part.loss - all.loss) * rows / static_cast<double>(all.rows);
}

/// Scores every row once, adds the members' scores to the report, and returns the average's.
Json score_members(const Job& job, Ensemble& ensemble, const std::shared_ptr<const Dataset>& rows,
                   Report& report, Console& console) {
  Loader loader(rows, loader_options(job, Purpose::evaluate, console));
  Progress progress(console, "evaluation batch", loader.batches_per_epoch());
  EnsembleEvaluation all{std::vector<Evaluation>(ensemble.size())};
  for (const Batch& batch : loader) {
    stop_if_interrupted();
    const EnsembleEvaluation part = ensemble.evaluate(batch);
    for (int member = 0; member < ensemble.size(); ++member) {
      if (!std::isfinite(part.members[member].loss)) {
        throw Error(
            fmt::format("member {}: the loss of rows {} to {} is not finite; look for NaN or huge "
                        "values in those rows and in its weights",
                        member, all.average.rows, all.average.rows + part.average.rows - 1));
      }
      add_rows(part.members[member], all.members[member]);
    }
    add_rows(part.average, all.average);
    progress.advance(part.average.rows, all.average.loss);
  }
  for (int member = 0; member < ensemble.size(); ++member) {
    report.json["members"][member]["eval"] = score_json(all.members[member]);
    report.text +=
        fmt::format("{:<12}{}", fmt::format("member {}", member), score_text(all.members[member]));
  }
  report.text += fmt::format("{:<12}{}", "averaged", score_text(all.average));
  return score_json(all.average);
}

/// The average's scores, and under `members` those that `score_members` put in the report.
Json with_members(Json average, const Report& report) {
  for (const Json& member : report.json.at("members")) {
    average["members"].push_back(member.at("eval"));
  }
  return average;
}

void save_members(const Job& job, Ensemble& ensemble, Console& console) {
  for (int member = 0; member < ensemble.size(); ++member) {
    try {
      require_finite_weights(ensemble.member(member));
    } catch (const NumericError& error) {
      throw NumericError(fmt::format("member {}: {}", member, error.what()), error.step());
    }
  }
  for (int member = 0; !job.request.save.empty() && member < ensemble.size(); ++member) {
    const std::string path = member_path(job.request.save, member);
    ensemble.member(member).save_weights(path, weights_metadata(job.workload));
    console.line(fmt::format("saved member {} to {}", member, path));
    set_last_words(
        fmt::format("the weights are in '{}' to '{}'", member_path(job.request.save, 0), path));
  }
}

}  // namespace

FlagGroup ensemble_flags(Request& request) {
  return {"Ensemble (member 2 of the weights file cnn.safetensors is cnn.2.safetensors)",
          {count_flag("--ensemble", request.ensemble,
                      "This many models at once, seeded from --seed upwards")}};
}

Report train_ensemble(const Request& request, Console& console) {
  const Job job = prepare_members(request, Task::train, console);
  const std::int64_t steps = training_steps(job);
  Ensemble ensemble = make_ensemble(job, steps, console);
  const Splits& data = job.workload.data;
  Loader loader(data.train, loader_options(job, Purpose::train, console));
  announce_data(job, loader, console);

  Training training(job, ensemble, loader, steps, console);
  training.run([&] {
    Report scores;
    return with_members(score_members(job, ensemble, data.test, scores, console), scores);
  });
  training.finish([&] { save_members(job, ensemble, console); });
  const StepLog& log = training.log();
  Report report = training_report(job, loader, training);
  report_members(job, report);
  for (int member = 0; member < ensemble.size(); ++member) {
    report.json["members"][member]["losses"] = log.members[member];
    report.json["members"][member]["eval"] = nullptr;
    if (!data.test && !log.losses.empty()) {
      report.text += fmt::format("member {}: training loss {:.4f}\n", member,
                                 recent_mean(log.members[member]));
    }
  }
  if (data.test) {
    const Json average = score_members(job, ensemble, data.test, report, console);
    report.json["eval"] = average;
    training.log_scores(with_members(average, report));
  }
  report.json["evals"] = training.scores();
  return report;
}

Report bench_ensemble(const Request& request, std::int64_t warmup, std::int64_t steps,
                      Console& console) {
  Request own = request;
  own.no_predict = request.no_predict || (request.profile.empty() && !needs_profile(request));
  const Job job = prepare_members(own, Task::bench, console);
  // More steps follow, so that the last timed one has work queued behind it like the others.
  const std::int64_t all = warmup + steps + kStepsBehind;
  Ensemble ensemble = make_ensemble(job, all, console);
  Report report = job_report(job);
  report_members(job, report);
  if (report.json["hardware"]["shared"] == true) {
    console.warn("the members share hardware, so they take longer than one does alone");
  }
  Loader loader(job.workload.data.train, loader_options(job, Purpose::train, console));
  Progress progress(console, "step", all);
  const std::vector<double> seconds = run_steps(ensemble, loader, all, progress).seconds;
  const Timing timing{{seconds.begin() + warmup, seconds.end() - kStepsBehind}};
  const double rate = static_cast<double>(request.batch) / timing.median();

  report.json["settings"]["steps"] = steps;
  report.json["settings"]["warmup"] = warmup;
  report.json["step_seconds"] = timing.median();
  report.json["predicted_step_seconds"] = nullptr;
  report.json["bubble_fraction"] = nullptr;
  report.json["step_times"] = timing.seconds;
  report.json["samples_per_second"] = rate;
  const auto range = std::minmax_element(timing.seconds.begin(), timing.seconds.end());
  report.text =
      table_text({{"step", fmt::format("{} for all members (median of {}; {} to {})",
                                       duration_text(timing.median()), steps,
                                       duration_text(*range.first), duration_text(*range.second))},
                  {"rate", fmt::format("{:.1f} samples/s for each member", rate)},
                  {"hardware", infos_of(job.placement).front().description}});
  return report;
}

Report eval_ensemble(const Request& request, Console& console) {
  const Job job = prepare_members(request, Task::evaluate, console);
  Ensemble ensemble = make_ensemble(job, 0, console);
  const Splits& data = job.workload.data;
  Report report = job_report(job);
  report_members(job, report);
  const Json average =
      score_members(job, ensemble, data.test ? data.test : data.train, report, console);
  report.json.update(average);
  report.json["split"] = data.test ? "test" : "all";
  return report;
}

}  // namespace millrace::cli
