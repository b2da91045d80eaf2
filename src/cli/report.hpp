#pragma once

// What a command prints, as text and as JSON.

#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "cli/job.hpp"

namespace millrace::cli {

using Json = nlohmann::ordered_json;

/// A command's result in both forms. The program prints one of them on standard output.
struct Report {
  Json json = Json::object();
  /// JSON objects from the library, whose keys join those of `json`. They can be large, so they are
  /// not parsed again.
  std::vector<std::string> objects;
  std::string text;
  std::string
      drawn;  ///< Follows `text`. The library has made it printable, and it may be coloured.
  bool failed = false;  ///< It is printed all the same, and the exit status is 1.
};

/// Starts a report with the keys `settings`, `hardware` and `device_bytes`, and an ensemble's
/// `members`.
Report job_report(const Job& job);
/// `stages`, `chunks`, `schedule` and `micro_batches`.
Json schedule_settings(const Plan& plan);
std::vector<std::pair<std::string, std::string>> listed_settings(const Json& settings);

std::vector<std::string> device_names(const Placement& placement);
/// Whether stages, replicas or members share a GPU or cores.
bool is_shared(const Setup& setup);

/// One line on the model.
std::string model_text(const Setup& setup);
/// That line, one on the plan and its devices, and any note on batch norm. `copies`, such as
/// "4 members", says that the devices hold the plan several times.
std::string job_text(const Job& job, std::string copies = "");

/// Adds the lines of the scores, and gives each member's to `members`. Returns the others' JSON.
Json report_scores(const Scores& scores, const std::string& lead, Report& report);

/// The job's prediction and what the planner would change, beside the median of any steps.
Study study_of(const Job& job, const std::vector<Timeline>& steps);
/// The request with the plan's devices and micro-batches, and another value of `--schedule`.
Request with_schedule(Request request, const Plan& plan, const std::string& schedule);
/// "12 ms (10 ms to 14 ms)".
std::string predicted_text(const Timeline& step);
/// Adds the lower bound of a searched schedule, if it is one.
void report_bound(const Prediction& prediction, Report& report);
/// Also the speeds that the job's prediction assumes.
void report_assumptions(const Job& job, Report& report);
/// Adds the timeline, the breakdown and the ledger of the measured step, or else of the predicted
/// one, then the findings and the planner's reasons.
void report_step(const Request& request, const Study& study, Report& report);
/// Adds those last two alone.
void report_findings(const Study& study, Report& report);
/// Writes what `--trace` and `--report` ask for. The trace takes the last of the steps.
void write_pictures(const Request& request, const Study& study, const std::vector<Timeline>& steps,
                    Console& console);

}  // namespace millrace::cli
