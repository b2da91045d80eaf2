#include <set>

#include "cli/flags/groups.hpp"
#include "cli/report.hpp"
#include "support/file.hpp"
#include "support/table.hpp"

namespace millrace::cli {
namespace {

Report run_predict(const Request& typed, Console& console) {
  Request request = typed;
  request.classifier.unlabelled = true;
  Job job = prepare_job(request, Task::evaluate, console);
  Trainers trainers(job, console);
  const Predictions found =
      classify(trainers.members(), job.classifier,
               {job.request.loader, interruptible_progress(console), /*joint=*/true});
  Report report = job_report(job);
  std::vector<std::vector<std::string>> table{{"file", "class", "probability"}};
  for (const ImageClass& image : found.images) {
    table.push_back({image.file, image.class_name, fmt::format("{:.4f}", image.probability)});
    report.json["predictions"].push_back({{"file", image.file},
                                          {"class", image.class_name},
                                          {"class_index", image.class_index},
                                          {"probability", image.probability}});
  }
  report.text = support::table_text(std::move(table), 2);
  report.json["failures"] = Json::array();
  for (const FailedImage& image : found.failures) {
    report.json["failures"].push_back({{"file", image.file}, {"problem", image.problem}});
  }
  if (!request.output.csv.empty()) {
    support::replace_file(request.output.csv, to_csv(found));
    console.line("saved the predictions to " + request.output.csv);
  }
  report.failed = !found.failures.empty() && !request.loader.skip_unreadable;
  if (report.failed) {
    console.line(
        fmt::format("{} could not be classified; with --skip-unreadable that is no failure",
                    counted(std::ssize(found.failures), "image")));
  }
  return report;
}

/// Without the flags that concern labels or training.
FlagGroup for_prediction(FlagGroup group) {
  static const std::set<std::string> left_out{"--augment", "--data",    "--label-smoothing",
                                              "--loss",    "--no-flip", "--no-shuffle"};
  std::erase_if(group.flags, [](const Flag& flag) { return left_out.contains(flag.name); });
  return group;
}

}  // namespace

Command predict_command(Request& request) {
  FlagGroup data = for_prediction(data_flags(request));
  data.flags.insert(data.flags.begin(),
                    text_flag("--data", "PATH", request.classifier.data,
                              "An image, or a folder with images at any depth"));
  const Flag csv = text_flag("--csv", "FILE", request.output.csv, "Write a line for each image");
  return {
      "predict",
      "Print the likeliest class of each image, and its probability",
      {for_prediction(model_flags(request)), data, pipeline_flags(request), ensemble_flags(request),
       device_flags(request), process_flags(request), output_flags(request, {csv})},
      {"millrace predict --weights tuned.safetensors --data photos --csv classes.csv"},
      run_predict,
      Joins::if_ranked};
}

}  // namespace millrace::cli
