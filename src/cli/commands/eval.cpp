#include "cli/flags/groups.hpp"
#include "cli/report.hpp"

namespace millrace::cli {
namespace {

Report run_eval(const Request& request, Console& console) {
  if (request.classifier.weights.empty() &&
      !support::names_onnx_file(request.classifier.model.name)) {
    fail("there are no weights to score; add --weights with a safetensors file");
  }
  const std::string& outputs = request.output.save_outputs;
  Job job = prepare_job(request, Task::evaluate, console);
  Trainers trainers(job, console);
  const Splits& data = job.classifier.data;
  Scores scores = score(
      trainers.members(), data.test ? data.test : data.train,
      {job.request.loader, !outputs.empty(), interruptible_progress(console), /*joint=*/true});
  if (request.processes().rank() > 0) {
    return {};
  }
  Report report = job_report(job);
  report.json["split"] = data.test ? "test" : "all";
  report.json.update(report_scores(scores, data.test ? "test " : "", report));
  if (!outputs.empty()) {
    write_safetensors(outputs, {.tensors = std::move(scores.outputs)});
    console.line("saved the logits to " + outputs);
  }
  return report;
}

}  // namespace

Command eval_command(Request& request) {
  const Flag save = text_flag("--save-outputs", "FILE", request.output.save_outputs,
                              "Write each row's `logits` as safetensors");
  return {
      "eval",
      "Score weights on the test split, or on all rows if there is none",
      {model_flags(request), data_flags(request), pipeline_flags(request), ensemble_flags(request),
       device_flags(request), process_flags(request), output_flags(request, {save})},
      {"millrace eval --weights cnn.safetensors --data /usr/share/datasets/fashion-mnist",
       "millrace eval --weights cnn.safetensors --data synthetic --save-outputs "
       "logits.safetensors"},
      run_eval,
      Joins::if_ranked};
}

}  // namespace millrace::cli
