#include "cli/commands/train.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "cli/ensemble.hpp"
#include "cli/flags.hpp"
#include "cli/interrupt.hpp"
#include "cli/ranks.hpp"
#include "cli/report.hpp"
#include "cli/resume.hpp"
#include "cli/score.hpp"
#include "cli/steps.hpp"
#include "cli/study.hpp"
#include "cli/text.hpp"
#include "cli/weights_file.hpp"
#include "support/printable.hpp"
#include "support/text.hpp"

namespace millrace::cli {

std::int64_t training_steps(const Job& job) {
  const Request& request = job.request;
  const std::int64_t done = request.resumed ? request.resumed->checkpoint.steps : 0;
  std::int64_t steps = request.steps.value_or(std::numeric_limits<std::int64_t>::max());
  if (request.epochs || !request.steps) {
    // From the position, because the earlier steps may have had another batch.
    const std::int64_t rows = job.workload.data.train->rows();
    const LoaderPosition start = starting_position(job);
    const std::int64_t later_epochs = request.epochs.value_or(1) - start.epoch - 1;
    steps = std::min(
        steps, done + (rows - start.row) / request.batch + later_epochs * (rows / request.batch));
  }
  if (steps < done) {
    refuse(
        "'{}' is at step {}, past the end of this run; --steps and --epochs count from the start "
        "of training, so give more",
        request.resume, done);
  }
  return steps;
}

void require_finite_weights(Trainer& trainer) {
  for (const auto& [name, tensor] : trainer.weights()) {
    if (tensor.dtype() != DType::float32) {
      continue;
    }
    const std::span<const float> values = tensor.values<float>();
    if (!std::all_of(values.begin(), values.end(), [](float x) { return std::isfinite(x); })) {
      throw NumericError(fmt::format("'{}' is not finite after step {}; lower the learning rate",
                                     name, trainer.steps()),
                         trainer.steps());
    }
  }
}

Report training_report(const Job& job, const Loader& loader, const Training& training) {
  const StepLog& log = training.log();
  const std::int64_t steps = std::ssize(log.losses);
  const double seconds = std::accumulate(log.seconds.begin(), log.seconds.end(), 0.0);
  const double rate = steps == 0 ? 0 : static_cast<double>(steps * job.request.batch) / seconds;
  Report report = job_report(job);
  report.json["settings"]["steps"] = training.resumed_steps() + steps;
  report.json["resumed_steps"] = training.resumed_steps();
  report.json["steps_per_epoch"] = loader.batches_per_epoch();
  report.json["dropped_rows"] = loader.dropped_rows();
  report.json["losses"] = log.losses;
  report.json["step_times"] = log.seconds;
  report.json["samples_per_second"] = rate;
  report.json["data_wait_seconds"] = training.data_wait_seconds();
  report.json["eval"] = nullptr;
  report.text = fmt::format("trained {} in {:.1f} s, {:.1f} samples/s\n", counted(steps, "step"),
                            seconds, rate);
  return report;
}

void announce_data(const Job& job, const Loader& loader, Console& console) {
  constexpr std::size_t kMostListed = 20;
  const Splits& data = job.workload.data;
  std::map<std::int64_t, std::int64_t> rows;
  for (std::int64_t row = 0; row < data.train->rows() && data.train->label(row); ++row) {
    ++rows[data.train->label(row).value()];
  }
  const std::vector<std::string> names = data.train->class_names();
  std::vector<std::string> classes;
  classes.reserve(rows.size());
  for (const auto& [label, count] : rows) {
    classes.push_back(fmt::format(
        "{} ({})", names.empty() ? std::to_string(label) : support::printable(names[label]),
        count));
  }
  if (!classes.empty()) {
    console.line(fmt::format("{} to train on and {} to score; classes: {}",
                             counted(data.train->rows(), "row"), data.test ? data.test->rows() : 0,
                             support::join(classes, kMostListed)));
  }
  if (loader.dropped_rows() > 0) {
    console.line(fmt::format("each epoch drops {} of {}, too few for another batch",
                             counted(loader.dropped_rows(), "row"),
                             job.workload.data.train->rows()));
  }
}

namespace {

Report run_train(const Request& request, Console& console) {
  catch_stop_requests();
  if (request.ensemble > 0) {
    return train_ensemble(request, console);
  }
  Job job = prepare_job(request, Task::train, console);
  const Workload& workload = job.workload;
  const std::int64_t steps = training_steps(job);
  const bool traces = !request.trace.empty() || !request.report.empty();
  Trainer trainer = make_trainer(job, steps, console, traces ? request.trace_steps : 0);
  Loader loader(workload.data.train, loader_options(job, Purpose::train, console));
  console.line(job_text(job));
  if (job.tuning) {
    for (const std::string& reason : job.tuning->reasons) {
      console.line(reason);
    }
  }
  announce_data(job, loader, console);

  const auto score_test = [&] {
    return score(job, trainer, workload.data.test, Outputs::discard, console);
  };
  Training training(job, trainer, loader, steps, console);
  training.run([&] { return score_json(score_test()); });
  // Before the evaluation, so that an interrupt or a bad test row cannot lose the weights.
  training.finish([&] {
    require_finite_weights(trainer);
    if (!request.save.empty()) {
      trainer.save_weights(request.save, weights_metadata(workload));
      console.line("saved the weights to " + request.save);
      set_last_words(fmt::format("the weights are in '{}'", request.save));
    }
  });
  Report report = training_report(job, loader, training);
  if (traces) {
    const std::vector<Timeline> latest = trainer.timelines();
    write_pictures(request, study_of(job, latest), latest, console);
  }
  if (workload.data.test) {
    const Evaluation test = score_test();
    report.json["eval"] = score_json(test);
    training.log_scores(score_json(test));
    report.text += "test " + score_text(test);
  }
  report.json["evals"] = training.scores();
  return report;
}

FlagGroup checkpoint_flags(Request& request) {
  return {"Along the way",
          {text_flag("--checkpoint", "FILE", request.checkpoint,
                     "Write the whole state at the end, also an early one"),
           count_flag("--checkpoint-every", request.checkpoint_every, "Also every N steps", 0),
           text_flag("--resume", "FILE", request.resume,
                     "Continue from a checkpoint, with its settings unless they are given"),
           count_flag("--eval-every", request.eval_every, "Score the test split every N steps", 0),
           text_flag("--log", "FILE", request.log,
                     "Append a line of JSON for each step and each score")}};
}

}  // namespace

Command train_command(Request& request) {
  const FlagGroup length{
      "Length (with both, whichever ends first)",
      {count_flag("--epochs", request.epochs, "Passes over the data (default 1)", 0),
       count_flag("--steps", request.steps, "Steps in all, running on over epochs", 0)}};
  const Flag save = text_flag("--save", "FILE", request.save, "Write the weights as safetensors");
  FlagGroup model = model_flags(request);
  model.flags.push_back(switch_flag("--replace-classifier", request.replace_classifier,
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
          /*spans_processes=*/true,
          with_resumed_settings};
}

}  // namespace millrace::cli
