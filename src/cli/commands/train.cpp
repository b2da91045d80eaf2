#include <algorithm>
#include <numeric>

#include "cli/flags/groups.hpp"
#include "cli/flags/resume.hpp"
#include "cli/flags/stored_run.hpp"
#include "cli/interrupt.hpp"
#include "cli/report.hpp"

namespace millrace::cli {
namespace {

/// The line that tells the user of a run that ends early where to go on.
std::string where_kept(const SavedWork& work, const TrainingOptions& options) {
  if (!work.is_checkpoint) {
    return fmt::format("the weights are in '{}'", work.path);
  }
  const auto flag = [](const char* name, const std::string& path) {
    return path.empty() ? "" : name + support::shell_word(path);
  };
  return fmt::format("step {} is kept; continue with", work.step) + flag(" --resume ", work.path) +
         flag(" --checkpoint ", options.checkpoint) + flag(" --save ", options.save) +
         flag(" --save-best ", options.save_best) +
         flag(", or from before any divergence with --resume ", work.sound_path);
}

Report training_report(const Job& job, const TrainingResult& result) {
  const std::int64_t steps = std::ssize(result.losses);
  const double seconds =
      std::accumulate(result.step_seconds.begin(), result.step_seconds.end(), 0.0);
  const double rate =
      steps == 0 ? 0 : static_cast<double>(steps * job.request.plan.batch) / seconds;
  Report report = job_report(job);
  report.json["settings"]["steps"] = result.steps;
  report.json["resumed_steps"] = result.resumed_steps;
  report.json["steps_per_epoch"] = result.steps_per_epoch;
  report.json["dropped_rows"] = result.dropped_rows;
  report.json["losses"] = result.losses;
  report.json["step_times"] = result.step_seconds;
  report.json["samples_per_second"] = rate;
  report.json["data_wait_seconds"] = result.data_wait_seconds;
  report.text = fmt::format("trained {} in {:.1f} s, {:.1f} samples/s\n", counted(steps, "step"),
                            seconds, rate);
  for (int member = 0; member < job.request.placement.members; ++member) {
    report.json["members"][member]["losses"] = result.member_losses[member];
    report.json["members"][member]["eval"] = nullptr;
    if (!result.scores && steps > 0) {
      report.text += fmt::format("member {}: last training loss {:.4f}\n", member,
                                 result.member_losses[member].back());
    }
  }
  const Json scores = result.scores ? report_scores(*result.scores, "test ", report) : Json();
  report.json["eval"] = scores;
  report.json["best"] = nullptr;
  if (const std::optional<BestScore>& best = result.best) {
    report.json["best"] = {
        {"step", best->step}, {"accuracy", best->accuracy}, {"loss", best->loss}};
    report.text +=
        fmt::format("{} holds step {}: test accuracy {:.2f}%, loss {:.4f}\n",
                    job.request.training.save_best, best->step, 100 * best->accuracy, best->loss);
  }
  return report;
}

Report run_train(const Request& request, Console& console) {
  catch_stop_requests();
  Job job = prepare_job(request, Task::train, console);
  const bool draws = !request.output.trace.empty() || !request.output.report.empty();
  job.request.trainer.traced_steps = std::stoi(
      request.processes().all_gather(std::to_string(draws ? request.output.trace_steps : 0))[0]);
  Trainers trainers(job, console);
  for (const std::string& reason : job.tuning ? job.tuning->reasons : std::vector<std::string>()) {
    console.line(reason);
  }
  if (request.resumed) {
    announce_changes(job, console);
  }

  Json evals = Json::array();
  const auto keep_scores = [&](std::int64_t step, const Scores& scores) {
    evals.emplace_back(Json{{"step", step}}).update(Json::parse(to_json(scores)));
  };
  TrainingOptions options = request.training;
  options.loader = job.request.loader;
  options.metadata = to_metadata(job.classifier.description);
  options.checkpoint_metadata = stored_settings(job);
  options.should_stop = noted_interrupt;
  options.on_progress = [&](const Progress& progress) { console.show(progress); };
  options.on_note = [&](const std::string& note) { console.line(note); };
  options.on_saved = [&](const SavedWork& work) { set_last_words(where_kept(work, options)); };
  options.on_scores = [&](std::int64_t step, const Scores& scores) {
    keep_scores(step, scores);
    console.line(fmt::format("step {}: test accuracy {:.2f}%, loss {:.4f}", step,
                             100 * scores.accuracy(), scores.loss));
  };
  const TrainingResult result = train(trainers.members(), job.classifier.data, options);
  if (result.stopped_by != 0) {
    const bool saves = !options.save.empty() || !options.checkpoint.empty();
    throw Interrupted(
        result.stopped_by,
        fmt::format(
            "interrupted after step {}{}", result.steps,
            saves ? "" : "; nothing was saved, because there is neither --checkpoint nor --save"));
  }
  if (job.request.trainer.traced_steps > 0) {
    const std::vector<Timeline> latest = job_timelines(trainers.members());
    write_pictures(request, study_of(job, latest), latest, console);
  }
  if (result.scores && (options.eval_every > 0 || !options.save_best.empty())) {
    keep_scores(result.steps, *result.scores);
  }
  Report report = training_report(job, result);
  report.json["evals"] = evals;
  return report;
}

FlagGroup checkpoint_flags(Request& request) {
  return {
      "Along the way",
      {text_flag("--checkpoint", "FILE", request.training.checkpoint,
                 "Write the whole state at the end, also an early one"),
       count_flag("--checkpoint-every", request.training.checkpoint_every, "Also every N steps", 0),
       text_flag("--resume", "FILE", request.training.resume,
                 "Continue from a checkpoint, with its settings unless they are given"),
       count_flag("--eval-every", request.training.eval_every, "Score the test split every N steps",
                  0),
       text_flag("--save-best", "FILE", request.training.save_best,
                 "Keep the weights with the best test score (by default scored each epoch)"),
       text_flag("--log", "FILE", request.training.log,
                 "Append a line of JSON for each step and each score")}};
}

}  // namespace

Command train_command(Request& request) {
  const FlagGroup length{
      "Length (with both, whichever ends first)",
      {count_flag("--epochs", request.training.epochs, "Passes over the data (default 1)", 0),
       count_flag("--steps", request.training.steps, "Steps in all, running on over epochs", 0)}};
  const Flag save =
      text_flag("--save", "FILE", request.training.save, "Write the weights as safetensors");
  FlagGroup model = model_flags(request);
  model.flags.push_back(switch_flag("--replace-classifier", request.classifier.replace_classifier,
                                    "Start the weights' last layer anew, for the data's classes"));
  return {"train",
          "Train a model, then score it if the data has a test split",
          {model, data_flags(request), length, checkpoint_flags(request), optimizer_flags(request),
           pipeline_flags(request), planner_flags(request), ensemble_flags(request),
           device_flags(request), process_flags(request),
           output_flags(request, {save, trace_flag(request), trace_steps_flag(request),
                                  report_flag(request)})},
          {"millrace train --model cnn --data /usr/share/datasets/fashion-mnist --save "
           "cnn.safetensors",
           "millrace train --model resnet18 --image-size 32 --data synthetic --stages 2 --steps 10",
           "millrace train --model cnn --data synthetic --epochs 5 --checkpoint run.ckpt --resume "
           "run.ckpt"},
          run_train,
          Joins::always,
          with_resumed_settings};
}

}  // namespace millrace::cli
