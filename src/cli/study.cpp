#include "cli/study.hpp"

#include <algorithm>

#include "cli/text.hpp"

namespace millrace::cli {
namespace {

std::optional<Tuning> with_cut_open(const Job& job) {
  if (job.request.split_before.empty()) {
    return job.tuning;
  }
  PlanOptions options = job.plan.options();
  options.split_before.clear();
  try {
    return tune(job.model, options, *job.profile, {.memory_limit = job.request.memory_limit});
  } catch (const OutOfMemory&) {
    return job.tuning;  // The named cut fits the limit, and the faster ones do not.
  }
}

bool on_simulated_gpus(const Job& job) {
  const std::vector<DeviceInfo> devices = infos_of(job.placement);
  return job.request.simulated_gpus && job.request.gpu.empty() &&
         (devices.empty() || devices[0].threads == 0);
}

Json breakdown_json(const Breakdown& device) {
  return {{"forward", device.forward},
          {"backward", device.backward},
          {"optimizer", device.optimizer},
          {"exposed_transfer", device.exposed_transfer},
          {"exposed_all_reduce", device.exposed_all_reduce},
          {"waiting_for_data", device.waiting_for_data},
          {"waiting_for_host", device.waiting_for_host},
          {"bubble", device.bubble}};
}

Json ledger_json(const Span& span) {
  const auto place = [](int device) { return device == kHostDevice ? Json("host") : Json(device); };
  Json json = Json::object();
  // In place, because an ordered object copies its values as it grows.
  json.get_ref<Json::object_t&>().reserve(10);
  json["tensor"] = span.name;
  json["kind"] = span.activity == Activity::all_reduce ? "all_reduce" : "copy";
  json["micro_batch"] = span.micro_batch < 0 ? Json() : Json(span.micro_batch);
  json["from"] = place(span.from);
  json["to"] = place(span.to);
  json["bytes"] = span.bytes;
  json["begin"] = span.begin;
  json["end"] = span.end;
  json["exposed"] = span.exposed;
  json["hidden"] = span.exposed == 0;
  return json;
}

void add_step_json(const Timeline& step, Json& json) {
  json["source"] = step.source;
  Json& breakdown = json["breakdown"] = Json::array();
  for (const Breakdown& device : step.devices) {
    breakdown.push_back(breakdown_json(device));
  }
  Json timeline(step.devices.size(), Json::array());
  Json ledger = Json::array();
  for (const Span& span : step.spans) {
    if (span.computes()) {
      timeline[span.device].push_back({span.name, span.begin, span.end});
    } else {
      ledger.push_back(ledger_json(span));
    }
  }
  json["timeline"] = nullptr;  // First, so that adding it does not copy the ledger.
  json["ledger"] = std::move(ledger);
  json["timeline"] = std::move(timeline);
}

}  // namespace

const Timeline& median_step(const std::vector<Timeline>& steps) {
  std::vector<const Timeline*> sorted;
  sorted.reserve(steps.size());
  for (const Timeline& step : steps) {
    sorted.push_back(&step);
  }
  std::sort(sorted.begin(), sorted.end(),
            [](const Timeline* a, const Timeline* b) { return a->step_seconds < b->step_seconds; });
  return *sorted[(sorted.size() - 1) / 2];
}

Study study_of(const Job& job, const std::vector<Timeline>& steps) {
  Study study{.plan = job.plan,
              .title = model_text(job) + "; " + pipeline_text(job),
              .settings = listed_settings(job_report(job).json["settings"]),
              .shared_hardware = shares_hardware(job.placement),
              .simulated = on_simulated_gpus(job)};
  for (const DeviceInfo& device : infos_of(job.placement)) {
    study.device_names.push_back(
        device.name + ", " + device.description +
        (device.threads > 0 ? ", " + counted(device.threads, "thread") : ""));
  }
  if (!steps.empty()) {
    study.measured = median_step(steps);
  }
  if (job.tuning) {
    study.predicted = job.tuning->best.timeline;
    study.alternatives = with_cut_open(job);
    study.reasons = job.tuning->reasons;
  }
  return study;
}

std::vector<std::pair<std::string, std::string>> listed_settings(const Json& settings) {
  std::vector<std::pair<std::string, std::string>> listed;
  for (const auto& item : settings.items()) {
    const Json& value = item.value();
    if (!value.empty()) {
      listed.emplace_back(item.key(),
                          value.is_string()
                              ? value.get<std::string>()
                              : value.dump(-1, ' ', false, Json::error_handler_t::replace));
    }
  }
  return listed;
}

void report_step(const Request& request, const Study& study, Report& report) {
  const Timeline& step = study.measured ? *study.measured : study.predicted.value();
  report.drawn += "\n" + timeline_text(step, output_style()) + "\n" + breakdown_text(step);
  if (study.has_model) {
    report.drawn += "\n" + ledger_text(step);
  }
  report_findings(study, report);
  if (request.json) {  // A large plan has a hundred thousand spans.
    add_step_json(step, report.json);
  }
}

void report_findings(const Study& study, Report& report) {
  const int columns = output_style().columns;
  const std::vector<std::string> found = findings(study);
  report.json["findings"] = found;
  report.json["reasons"] = study.reasons;
  if (!study.reasons.empty()) {
    report.drawn += "\nfrom the planner:\n" + bullets_text(study.reasons, columns);
  }
  report.drawn += "\nfindings:\n" + bullets_text(found, columns);
}

void write_pictures(const Request& request, const Study& study, const std::vector<Timeline>& steps,
                    Console& console) {
  if (!request.trace.empty()) {
    const std::int64_t kept = std::min<std::int64_t>(std::ssize(steps), request.trace_steps);
    write_trace(request.trace, {steps.end() - kept, steps.end()}, study.device_names);
    console.line(fmt::format("saved a trace of {} to {}", counted(kept, "step"), request.trace));
  }
  if (!request.report.empty()) {
    write_report(request.report, study);
    console.line("saved the report to " + request.report);
  }
}

}  // namespace millrace::cli
