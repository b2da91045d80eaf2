#include "cli/report.hpp"

#include "cli/text.hpp"
#include "cli/values.hpp"

namespace millrace::cli {
namespace {

constexpr int kMostCutsInALine = 8;

Json path_json(const std::string& path) {
  return path.empty() ? Json() : Json(path);
}

void add_workload_settings(const Job& job, Json& settings) {
  const models::Options& model = job.workload.model_options;
  settings["model"] = job.workload.model_name;
  settings["classes"] = model.classes;
  settings["image_size"] = Shape{model.image_size.height, model.image_size.width};
  settings["channels"] = model.channels;
  settings["widths"] = model.widths.empty() ? Json() : Json(model.widths);
  settings["loss"] = job.request.loss;
  settings["weights"] = path_json(job.request.weights);
  settings["seed"] = job.request.seed;
  settings["data"] = job.request.data;
  settings["mean"] = model.input.mean;
  settings["deviation"] = model.input.deviation;
  const DatasetOptions& data = job.workload.data_options;
  settings["class_names"] = job.workload.data.train->class_names();
  settings["crop_fraction"] =
      job.workload.data.crop_fraction ? Json(*job.workload.data.crop_fraction) : Json();
  settings["interpolation"] = interpolation_text(data.interpolation);
  settings["skip_unreadable"] = job.request.skip_unreadable;
  settings["workers"] = worker_count(job);
}

void add_plan_settings(const Job& job, Json& settings) {
  const PlanOptions& plan = job.plan.options();
  settings["devices"] = device_names(job.placement);
  settings.update(schedule_settings(job.request, job.plan));
  settings["split_before"] = plan.split_before;
  settings["replicas"] = plan.replicas;
  settings["processes"] = job.request.processes.size();
  settings["batch"] = plan.batch;
  settings["micro_batch_size"] = job.plan.micro_batch_rows().front();
  settings["recompute"] = plan.recompute;
  settings["memory_limit"] = job.request.memory_limit > 0 ? Json(job.request.memory_limit) : Json();
  settings["profile"] = job.profile ? Json(job.profile->source()) : Json();
  settings["precision"] = to_string(plan.precision);
  settings["workspace_bytes"] = plan.workspace_bytes;
  settings["graphs"] = !job.request.no_graphs;
  settings["autotune"] = job.request.autotune;
  settings["peer_access"] = !job.request.no_peer_access;
  settings["pin_threads"] = job.request.pin_threads;
}

void add_training_settings(const Job& job, Json& settings) {
  settings["optimizer"] = job.request.optimizer;
  settings["lr"] = job.request.lr;
  settings["lr_schedule"] = job.request.lr_schedule;
  settings["shard_optimizer"] = job.request.shard_optimizer;
  settings["momentum"] = job.request.momentum;
  settings["weight_decay"] =
      std::visit([](const auto& optimizer) { return optimizer.weight_decay; }, job.optimizer);
  settings["clip_grad_norm"] = job.request.clip_grad_norm;
  settings["freeze"] = job.request.freeze;
  settings["shuffle"] = !job.request.no_shuffle;
  settings["augment"] = job.request.augment;
  settings["flip"] = job.request.augment && !job.request.no_flip;
}

std::string with_note(const std::string& text, const Plan& plan) {
  const std::string note = plan.batch_norm_note();
  return note.empty() ? text : text + "\n" + note;
}

}  // namespace

std::string schedule_name(const Request& request, const Plan& plan) {
  return request.custom_schedule ? request.schedule : plan.options().schedule;
}

Json schedule_settings(const Request& request, const Plan& plan) {
  Json settings;
  settings["stages"] = plan.options().stages;
  settings["chunks"] = plan.options().chunks;
  settings["schedule"] = schedule_name(request, plan);
  settings["micro_batches"] = plan.schedule().micro_batches;
  return settings;
}

Report job_report(const Job& job) {
  Json settings;
  add_workload_settings(job, settings);
  add_plan_settings(job, settings);
  if (job.task != Task::evaluate) {
    add_training_settings(job, settings);
  }
  Json hardware;
  hardware["devices"] = Json::array();
  for (const DeviceInfo& device : infos_of(job.placement)) {
    hardware["devices"].push_back(device_json(device));
  }
  hardware["cores"] = job.placement.cores;
  hardware["shared"] = shares_hardware(job.placement);

  Report report;
  report.json["settings"] = settings;
  report.json["hardware"] = hardware;
  report.json["parameters"] = job.model.parameter_count();
  for (const DeviceMemory& memory : job.plan.memory()) {
    report.json["device_bytes"].push_back(memory.total());
  }
  return report;
}

Json device_json(const DeviceInfo& device) {
  Json json;
  json["name"] = device.name;
  json["description"] = device.description;
  json["total_bytes"] = device.total_bytes;
  json["threads"] = device.threads;
  json["precisions"] = Json::array();
  for (const Precision precision : device.precisions) {
    json["precisions"].push_back(to_string(precision));
  }
  json["peers"] = device.peers;
  json["uuid"] = device.uuid.empty() ? Json() : Json(device.uuid);
  json["problem"] = device.problem.empty() ? Json() : Json(device.problem);
  return json;
}

std::string model_text(const Setup& setup) {
  const models::Options& model = setup.workload.model_options;
  return fmt::format("{}: {} parameters, {}x{}x{} images, {} classes", setup.workload.model_name,
                     setup.model.parameter_count(), model.image_size.height, model.image_size.width,
                     model.channels, model.classes);
}

std::string job_text(const Job& job) {
  return with_note(model_text(job) + "\n" + pipeline_text(job), job.plan);
}

std::string copies_text(const std::string& lead, Job job) {
  const std::string devices = joined(device_names(job.placement), ",");
  job.placement.devices.reset();
  return with_note(
      fmt::format("{}\n{} on {}, each with {}", model_text(job), lead, devices, pipeline_text(job)),
      job.plan);
}

std::string pipeline_text(const Job& job) {
  const PlanOptions& plan = job.plan.options();
  const int stages = job.plan.schedule().stages;
  std::string text = counted(stages, "stage");
  if (stages > plan.stages) {
    text += " over " + counted(plan.stages, "device");
  }
  if (stages > 1) {
    text +=
        fmt::format(" ({}{})", schedule_name(job.request, job.plan),
                    stages <= kMostCutsInALine ? ", cut before " + joined(plan.split_before) : "");
  }
  if (plan.replicas > 1) {
    text += fmt::format(" x {} replicas", plan.replicas);
  }
  if (job.placement.devices) {
    const int processes = job.request.processes.size();
    text += processes > 1 ? fmt::format(" in {} processes, rank 0", processes) : "";
    text += " on " + joined(device_names(job.placement), ",");
  }
  return text + fmt::format("; batch {} in {}{}; {}{}", plan.batch,
                            counted(job.plan.schedule().micro_batches, "micro-batch"),
                            plan.replicas > 1 ? " per replica" : "", to_string(plan.precision),
                            plan.recompute ? "; recomputing" : "");
}

}  // namespace millrace::cli
