#include "cli/report.hpp"

#include "cli/flags/groups.hpp"
#include "cli/ranks.hpp"
#include "support/printable.hpp"
#include "support/table.hpp"

namespace millrace::cli {
namespace {

void add_classifier_settings(const Job& job, Json& settings) {
  const ModelDescription& model = job.classifier.description;
  const ClassifierOptions& asked = job.request.classifier;
  const LoaderOptions& loader = job.request.loader;
  settings["model"] = model.name;
  settings["classes"] = model.classes.value();
  settings["image_size"] = Shape{model.image_size.value().height, model.image_size.value().width};
  settings["channels"] = model.channels.value();
  settings["widths"] = model.widths.empty() ? Json() : Json(model.widths);
  settings["loss"] = asked.loss == models::Loss::mse ? "mse" : "cross-entropy";
  settings["label_smoothing"] = Json::parse(fmt::format("{}", asked.label_smoothing));
  settings["weights"] = asked.weights.empty() ? Json() : Json(asked.weights);
  settings["seed"] = job.request.trainer.seed;
  settings["data"] = asked.data;
  settings["mean"] = model.mean;
  settings["deviation"] = model.deviation;
  settings["class_names"] = model.class_names;
  settings["crop_fraction"] = model.crop_fraction ? Json(*model.crop_fraction) : Json();
  settings["interpolation"] = support::interpolation_text(model.interpolation.value());
  settings["skip_unreadable"] = loader.skip_unreadable;
  settings["workers"] =
      loader.workers > 0 ? loader.workers : (loader.devices ? loader.devices->spare_cores() : 1);
}

void add_plan_settings(const Job& job, Json& settings) {
  const Request& request = job.request;
  const PlanOptions& plan = job.plan.options();
  settings["devices"] = device_names(job.placement);
  settings.update(schedule_settings(job.plan));
  settings["split_before"] = plan.split_before;
  settings["replicas"] = plan.replicas;
  settings["processes"] = request.processes().size();
  settings["processes_per_replica"] = plan.processes_per_replica;
  settings["neighbours"] = plan.neighbours == Neighbours::stages ? "stages" : "replicas";
  settings["batch"] = plan.batch;
  settings["micro_batch_size"] = job.plan.micro_batch_rows().front();
  settings["norm_rows"] = plan.norm_rows > 0 ? Json(plan.norm_rows) : Json();
  settings["freeze_statistics"] = plan.frozen_statistics;
  settings["recompute"] = plan.recompute;
  settings["memory_limit"] =
      request.tune.memory_limit > 0 ? Json(request.tune.memory_limit) : Json();
  settings["profile"] = job.profile ? Json(job.profile->source()) : Json();
  settings["precision"] = to_string(plan.precision);
  settings["workspace_bytes"] = plan.workspace_bytes;
  settings["graphs"] = request.trainer.graphs;
  settings["autotune"] = request.trainer.autotune;
  settings["peer_access"] = request.placement.device_options.peer_access;
  settings["pin_threads"] = request.placement.device_options.pin_threads;
}

void add_training_settings(const Job& job, Json& settings) {
  const Request& request = job.request;
  settings["optimizer"] = request.optimizer.name;
  settings["lr"] = request.optimizer.lr;
  settings["lr_schedule"] = request.training.cosine_decay ? "cosine" : "constant";
  settings["lr_warmup"] = request.training.lr_warmup;
  settings["shard_optimizer"] = request.plan.shard_optimizer;
  settings["momentum"] = request.optimizer.momentum;
  settings["weight_decay"] =
      std::visit([](const auto& optimizer) { return optimizer.weight_decay; }, job.optimizer);
  settings["clip_grad_norm"] = request.trainer.clip_grad_norm;
  settings["freeze"] = Json::array();
  settings["no_decay"] = Json::array();
  settings["lr_scale"] = Json::object();
  for (const ParameterGroup& group : request.plan.parameter_groups) {
    const std::string& name = group.names[0];
    if (group.frozen || group.weight_decay) {
      settings[group.frozen ? "freeze" : "no_decay"].push_back(name);
    } else {
      settings["lr_scale"][name] = settings["lr_scale"].value(name, 1.0) * group.lr_scale;
    }
  }
  settings["shuffle"] = request.loader.shuffle;
  settings["augment"] = request.classifier.augment;
  settings["flip"] = request.classifier.augment && request.classifier.flip;
}

/// Adds `members`, which take the devices in turn, and counts all of them in `device_bytes`.
void add_members(const Job& job, Json& json) {
  const std::vector<std::string> names = device_names(job.placement);
  std::vector<std::int64_t> bytes(names.size(), 0);
  std::size_t entry = 0;
  for (int member = 0; member < job.request.placement.members; ++member) {
    Json& own = json["members"].emplace_back(Json{{"seed", job.request.trainer.seed + member}});
    for (const DeviceMemory& memory : job.plan.memory()) {
      own["devices"].push_back(names[entry]);
      bytes[entry] += memory.total();
      entry = (entry + 1) % names.size();
    }
  }
  json["settings"]["ensemble"] = job.request.placement.members;
  json["device_bytes"] = bytes;
}

std::string pipeline_text(const Job& job, std::string copies) {
  const std::string devices = joined(device_names(job.placement), ",");
  if (job.request.placement.members > 0) {
    copies = counted(job.request.placement.members, "member");
  }
  if (!copies.empty()) {
    return fmt::format("{} on {}, each with {}", copies, devices, summary_text(job.plan));
  }
  const int processes = job.request.processes().size();
  const std::string rank = processes > 1 ? fmt::format(" in {} processes, rank 0", processes) : "";
  if (processes == job.plan.options().processes_per_replica && processes > 1) {
    return summary_text(job.plan, ", rank 0 on " + devices);
  }
  return summary_text(job.plan, devices.empty() ? "" : rank + " on " + devices);
}

TuneOptions limits_of(const Job& job) {
  TuneOptions limits = job.request.tune;
  limits.choose_micro_batches = limits.choose_schedule = false;
  return limits;
}

std::optional<Tuning> with_cut_open(const Job& job) {
  if (job.request.plan.split_before.empty()) {
    return job.tuning;
  }
  PlanOptions options = job.plan.options();
  options.split_before.clear();
  try {
    return tune(job.classifier.model, options, job.profile.value(), limits_of(job));
  } catch (const OutOfMemory&) {
    return job.tuning;  // The named cut fits the limit, and the faster ones do not.
  }
}

}  // namespace

Json schedule_settings(const Plan& plan) {
  return {{"stages", plan.options().stages},
          {"chunks", plan.options().chunks},
          {"schedule", plan.options().schedule},
          {"micro_batches", plan.schedule().micro_batches}};
}

Report job_report(const Job& job) {
  Json settings;
  add_classifier_settings(job, settings);
  add_plan_settings(job, settings);
  if (job.task != Task::evaluate) {
    add_training_settings(job, settings);
  }
  Report report;
  report.json["settings"] = settings;
  report.json["hardware"] = {{"devices", Json::parse(to_json(job.placement.infos()))},
                             {"cores", job.placement.cores},
                             {"shared", is_shared(job)}};
  report.json["parameters"] = job.classifier.model.parameter_count();
  for (const DeviceMemory& memory : job.plan.memory()) {
    report.json["device_bytes"].push_back(memory.total());
  }
  if (job.request.placement.members > 0) {
    add_members(job, report.json);
  }
  return report;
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

std::vector<std::string> device_names(const Placement& placement) {
  std::vector<std::string> names;
  for (const DeviceInfo& device : placement.infos()) {
    names.push_back(device.name);
  }
  return names;
}

bool is_shared(const Setup& setup) {
  const PlanOptions& plan = setup.placement.plan;
  const std::int64_t entries =
      std::int64_t{setup.request.placement.members} * plan.stages * plan.replicas;
  return setup.placement.shares_hardware() || entries > std::ssize(setup.placement.infos());
}

std::string model_text(const Setup& setup) {
  const ModelDescription& model = setup.classifier.description;
  return fmt::format("{}: {} parameters, {}x{}x{} images, {} classes", model.name,
                     setup.classifier.model.parameter_count(), model.image_size.value().height,
                     model.image_size.value().width, model.channels.value(), model.classes.value());
}

std::string job_text(const Job& job, std::string copies) {
  const std::string note = job.plan.batch_norm_note();
  return model_text(job) + "\n" + pipeline_text(job, std::move(copies)) +
         (note.empty() ? "" : "\n" + note);
}

Json report_scores(const Scores& scores, const std::string& lead, Report& report) {
  const auto add_line = [&](const std::string& name, const Evaluation& one) {
    report.text += fmt::format("{}accuracy {:.2f}% ({} of {}), loss {:.4f}, top-5 {:.2f}%\n", name,
                               100 * one.accuracy(), one.correct, one.total, one.loss,
                               100 * one.top5().value());
  };
  Json json = Json::parse(to_json(scores));
  for (std::size_t member = 0; member < scores.members.size(); ++member) {
    add_line(fmt::format("member {:<5}", member), scores.members[member]);
    report.json["members"][member]["eval"] = json["members"][member];
  }
  add_line(scores.members.empty() ? lead : "averaged    ", scores);
  json.erase("members");
  return json;
}

Study study_of(const Job& job, const std::vector<Timeline>& steps) {
  const std::vector<DeviceInfo> devices = job.placement.infos();
  Study study{.plan = job.plan,
              .title = model_text(job) + "; " + pipeline_text(job, ""),
              .settings = listed_settings(job_report(job).json["settings"]),
              .shared_hardware = is_shared(job),
              .simulated = job.request.simulated_gpus && job.request.profile.gpu.empty() &&
                           (devices.empty() || devices[0].threads == 0)};
  // Any member of an ensemble may be the one that is shown, so its devices go by number.
  if (job.request.placement.members == 0) {
    study.device_names = describe_devices(job);
  }
  if (!steps.empty()) {
    study.measured = median_step(steps);
  }
  if (job.tuning) {
    study.predicted = job.tuning->best.timeline;
    study.alternatives = with_cut_open(job);
    study.reasons = job.tuning->reasons;
  }
  if (job.tuning && job.profile) {
    const Model& model = job.classifier.model;
    study.remedies = find_remedies(model, job.tuning->best, *job.profile, limits_of(job));
    for (const std::string& name : job.request.output.compare) {
      const Request other = with_schedule(job.request, job.plan, name);
      study.compared.push_back(tune(model, other.plan, *job.profile, other.tune).best);
    }
  }
  return study;
}

Request with_schedule(Request request, const Plan& plan, const std::string& schedule) {
  request.plan = plan.options();
  request.plan.chunks = 0;
  request.plan.split_before.clear();
  request.tune.choose_micro_batches = false;
  store_schedule(request, schedule);
  return request;
}

std::string predicted_text(const Timeline& step) {
  const std::string text = support::seconds_text(step.step_seconds);
  return step.uncertainty == 1
             ? text
             : fmt::format("{} ({} to {})", text,
                           support::seconds_text(step.step_seconds / step.uncertainty),
                           support::seconds_text(step.step_seconds * step.uncertainty));
}

void report_bound(const Prediction& prediction, Report& report) {
  if (const std::optional<double>& bound = prediction.lower_bound) {
    report.json["lower_bound_seconds"] = *bound;
    report.text += fmt::format(
        "\nlower bound: no schedule within the limits takes under {}, and this one takes {:.1f}% "
        "more\n",
        support::seconds_text(*bound),
        *bound > 0 ? std::max(0.0, 100 * (prediction.timeline.step_seconds / *bound - 1)) : 0);
  }
}

void report_assumptions(const Job& job, Report& report) {
  if (job.tuning && job.profile) {
    const std::string speeds = job.profile->speeds(job.plan.options().precision);
    report.json["assumed_speeds"] = speeds;
    report.text += "\nassumed: " + speeds + "\n";
    report_bound(job.tuning->best, report);
  }
}

void report_step(const Request& request, const Study& study, Report& report) {
  const Timeline& step = study.measured ? *study.measured : study.predicted.value();
  report.drawn += "\n" + timeline_text(step, output_style()) + "\n" + breakdown_text(step);
  if (study.has_model) {
    report.drawn += "\n" + ledger_text(step);
  }
  if (const std::optional<Timeline>& own = study.predicted) {
    report.json["predicted_interval"] = {own->step_seconds / own->uncertainty,
                                         own->step_seconds * own->uncertainty};
  }
  for (const auto& [plan, other, bound] : study.compared) {
    report.json["compared"].push_back({{"schedule", plan.options().schedule},
                                       {"step_seconds", other.step_seconds},
                                       {"bubble_fraction", other.bubble_fraction()}});
    report.drawn +=
        fmt::format("\npredicted for {}:\n{}", support::printable(plan.options().schedule),
                    timeline_text(other, output_style()));
  }
  report_findings(study, report);
  if (request.output.json) {  // A large plan has a hundred thousand spans.
    report.objects.push_back(to_json(step));
  }
}

void report_findings(const Study& study, Report& report) {
  const int columns = output_style().columns;
  const std::vector<std::string> found = findings(study);
  report.json["findings"] = found;
  report.json["reasons"] = study.reasons;
  if (!study.reasons.empty()) {
    report.drawn += "\nfrom the planner:\n" + support::bullets_text(study.reasons, columns);
  }
  report.drawn += "\nfindings:\n" + support::bullets_text(found, columns);
}

void write_pictures(const Request& request, const Study& study, const std::vector<Timeline>& steps,
                    Console& console) {
  const OutputFlags& output = request.output;
  if (!output.trace.empty()) {
    const std::int64_t kept = std::min<std::int64_t>(std::ssize(steps), output.trace_steps);
    write_trace(output.trace, {steps.end() - kept, steps.end()}, study);
    console.line(fmt::format("saved a trace of {} to {}", counted(kept, "step"), output.trace));
  }
  if (!output.report.empty()) {
    write_report(output.report, study);
    console.line("saved the report to " + output.report);
  }
}

}  // namespace millrace::cli
