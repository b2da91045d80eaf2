#pragma once

#include <string>

#include <nlohmann/json.hpp>

#include "cli/job.hpp"

namespace millrace::cli {

using Json = nlohmann::ordered_json;

/// A command's result in both forms. The program prints one of them on standard output.
struct Report {
  Json json = Json::object();
  std::string text;
  std::string
      drawn;  ///< Follows `text`. The library has made it printable, and it may be coloured.
  bool failed = false;  ///< It is printed all the same, and the exit status is 1.
};

/// Starts a report with the keys `settings`, `hardware` and `device_bytes`.
Report job_report(const Job& job);

/// A built-in schedule's name, or the file's.
std::string schedule_name(const Request& request, const Plan& plan);
/// `stages`, `chunks`, `schedule` and `micro_batches`.
Json schedule_settings(const Request& request, const Plan& plan);

Json device_json(const DeviceInfo& device);

std::string model_text(const Setup& setup);
std::string pipeline_text(const Job& job);
/// One line on the model and one on how it runs.
std::string job_text(const Job& job);
/// The same for several copies of the plan, which `lead` counts: "4 members".
std::string copies_text(const std::string& lead, Job job);

}  // namespace millrace::cli
