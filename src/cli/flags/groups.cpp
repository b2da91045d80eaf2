#include "cli/flags/groups.hpp"

#include <algorithm>
#include <filesystem>

#include <millrace/models.hpp>

#include "support/file.hpp"

namespace millrace::cli {
namespace {

using support::parse_choice;
using support::parse_count;
using support::parse_real;
using support::split_list;

/// A traced step keeps every command's times.
constexpr int kMostTracedSteps = 1000;

/// Adds the parameter groups that `parse` makes of a list. They combine with those of other flags,
/// and `none` takes back this flag's earlier ones.
Flag groups_flag(Request& request, const char* name, const char* value_name, const char* help,
                 ParameterGroup (*parse)(const std::string&)) {
  return {name, value_name, help, [&request, name, parse](const std::string& text) {
            std::vector<ParameterGroup>& own = request.groups[name];
            if (text == "none") {
              own.clear();
            } else {
              for (const std::string& part : split_list(text)) {
                own.emplace_back(parse(part)).combines = true;
              }
            }
            std::vector<ParameterGroup>& all = request.plan.parameter_groups;
            all.clear();
            for (const auto& [flag, groups] : request.groups) {
              all.insert(all.end(), groups.begin(), groups.end());
            }
          }};
}

ParameterGroup frozen_group(const std::string& name) {
  return {.names = {name}, .frozen = true};
}

ParameterGroup undecayed_group(const std::string& name) {
  return {.names = {name}, .weight_decay = 0};
}

ParameterGroup scaled_group(const std::string& text) {
  const std::size_t equals = text.rfind('=');
  if (equals == std::string::npos || equals == 0) {
    fail("'{}' is not a layer and its factor; write each as in fc=10", text);
  }
  return {.names = {text.substr(0, equals)}, .lr_scale = parse_real(text.substr(equals + 1))};
}

/// A choice between two names, of which the first is the default.
Flag either_flag(const char* name, const std::vector<std::string>& choices,
                 std::function<void(bool second)> store, const char* lead = "") {
  return {name, "NAME", fmt::format("{}{} (default {})", lead, joined(choices), choices[0]),
          [choices, store = std::move(store)](const std::string& text) {
            store(parse_choice(text, choices) == 1);
          }};
}

void store_class_names(Request& request, const std::string& text) {
  std::error_code unreadable;
  if (!std::filesystem::is_regular_file(text, unreadable)) {
    request.classifier.model.class_names = split_list(text);
    if (request.classifier.model.class_names.size() < 2) {
      fail(
          "'{}' is neither a file nor a list; give names between commas, or a file with one on "
          "each line",
          text);
    }
    return;
  }
  request.class_names_file = text;
  std::string lines = support::InputFile(text).head(16 << 20);
  lines.erase(0, lines.starts_with("\xEF\xBB\xBF") ? 3 : 0);  // A byte order mark.
  std::replace(lines.begin(), lines.end(), '\r', '\n');
  request.classifier.model.class_names = split_list(lines, '\n');
  std::erase(request.classifier.model.class_names, "");
  if (request.classifier.model.class_names.empty()) {
    fail("'{}' is empty; write one name on each line", text);
  }
}

template <typename T>
Flag rate_flag(const char* name, T& target, const char* help) {
  return {name, "X", help, [&target](const std::string& text) {
            const double value = parse_real(text);
            if (value < 0) {
              fail("'{}' is negative; give 0 or more", text);
            }
            target = value;
          }};
}

}  // namespace

Flag switch_flag(const char* name, bool& target, const char* help, bool value) {
  return {name, "", help, [&target, value](const std::string& /*none*/) { target = value; }};
}

Flag seconds_flag(const char* name, double& target, const char* help) {
  return {name, "SECONDS", help, [&target](const std::string& text) {
            const double seconds = parse_real(text);
            if (seconds <= 0) {
              fail("'{}' is no length of time; give the seconds, above 0", text);
            }
            target = seconds;
          }};
}

Flag text_flag(const char* name, const char* value_name, std::string& target, const char* help) {
  return {name, value_name, help, [&target](const std::string& text) {
            if (text.empty()) {
              fail("the value is empty; give one, or leave the flag out");
            }
            target = text;
          }};
}

Flag choice_flag(const char* name, std::string& target, const std::vector<std::string>& choices) {
  const std::string usual = target.empty() ? "" : " (default " + target + ")";
  return {name, "NAME", joined(choices) + usual, [&target, choices](const std::string& text) {
            target = choices[parse_choice(text, choices)];
          }};
}

Flag counts_flag(const char* name, std::vector<std::int64_t>& target, const char* help) {
  return {name, "N,...", help, [&target](const std::string& text) {
            target.clear();
            for (const std::string& part : split_list(text)) {
              target.push_back(parse_count(part));
            }
          }};
}

Flag no_predict_flag(Request& request) {
  return switch_flag("--no-predict", request.profile.no_predict,
                     "Skip the profile and the prediction");
}

Flag trace_flag(Request& request) {
  return text_flag("--trace", "FILE", request.output.trace, "Write a trace for Perfetto");
}

Flag trace_steps_flag(Request& request) {
  return {"--trace-steps", "N", "How many of the last steps it keeps (default 5)",
          [&request](const std::string& text) {
            request.output.trace_steps = static_cast<int>(parse_count(text));
            if (request.output.trace_steps > kMostTracedSteps) {
              fail("a trace keeps at most {} steps; give fewer", kMostTracedSteps);
            }
          }};
}

Flag report_flag(Request& request) {
  return text_flag("--report", "FILE", request.output.report,
                   "Write findings and pictures as HTML");
}

FlagGroup timing_flags(Request& request, const char* steps_help, const char* warmup_help) {
  return {"Length",
          {count_flag("--steps", request.training.steps, steps_help),
           count_flag("--warmup", request.warmup, warmup_help, 0)}};
}

FlagGroup model_flags(Request& request) {
  ModelDescription& model = request.classifier.model;
  return {
      "Model (sizes default to the weights', then the data's)",
      {{"--model", "NAME|FILE", joined(models::names()) + ", or a file.onnx",
        [&model](const std::string& text) {
          std::vector<std::string> choices = models::names();
          choices.emplace_back("FILE.onnx");
          model.name = support::names_onnx_file(text) ? text : choices[parse_choice(text, choices)];
        }},
       text_flag("--weights", "FILE", request.classifier.weights,
                 "Safetensors weights, or a checkpoint's"),
       count_flag("--classes", model.classes, "The model's outputs"),
       {"--image-size", "N|HxW", "Pixels; images are resized to it",
        [&model](const std::string& text) { model.image_size = support::parse_image_size(text); }},
       count_flag("--channels", model.channels, "Of an image"),
       counts_flag("--widths", model.widths,
                   "mlp: hidden widths (256,128); cnn: channels and width (16,32,128)"),
       either_flag("--loss", {"cross-entropy", "mse"},
                   [&request](bool mse) {
                     request.classifier.loss =
                         mse ? models::Loss::mse : models::Loss::cross_entropy;
                   }),
       {"--label-smoothing", "X", "Of the cross-entropy, such as 0.1 (default 0)",
        [&request](const std::string& text) {
          request.classifier.label_smoothing = static_cast<float>(parse_real(text));
        }},
       {"--seed", "N", "Of the initial weights, the rows' order and crops (default 0)",
        [&request](const std::string& text) {
          request.loader.seed = request.trainer.seed = support::parse_seed(text);
        }}}};
}

FlagGroup data_flags(Request& request) {
  ModelDescription& model = request.classifier.model;
  return {
      "Data",
      {text_flag("--data", "PATH", request.classifier.data,
                 "A folder of images by class, of CIFAR or IDX files; safetensors; `synthetic`"),
       {"--class-names", "LIST",
        "The classes in order: between commas, or a file with one on a line",
        [&request](const std::string& text) { store_class_names(request, text); }},
       switch_flag("--augment", request.classifier.augment,
                   "Train on random crops, half of them mirrored"),
       switch_flag("--no-flip", request.classifier.flip, "Mirror none, as for digits and text",
                   false),
       {"--crop-fraction", "X", "Of the centre that is scored (default 0.875 for photos, else 1)",
        [&model](const std::string& text) { model.crop_fraction = parse_real(text); }},
       {"--interpolation", "NAME", "Of resizing: bilinear (default), bicubic",
        [&model](const std::string& text) {
          model.interpolation = support::parse_interpolation(text);
        }},
       {"--mean", "X,...", "Subtracted from pixels scaled to 0..1; one, or one per channel",
        [&model](const std::string& text) { model.mean = support::parse_reals(text); }},
       {"--deviation", "X,...", "Then divides them (both default to the weights' or data's)",
        [&model](const std::string& text) { model.deviation = support::parse_reals(text); }},
       switch_flag("--no-shuffle", request.loader.shuffle, "Train on the rows in their order",
                   false),
       switch_flag("--skip-unreadable", request.loader.skip_unreadable,
                   "Warn of an image that cannot be read, and go on"),
       count_flag("--workers", request.loader.workers,
                  "Threads that read rows (default: the cores that the devices leave)")}};
}

FlagGroup pipeline_flags(Request& request) {
  const auto add_cuts = [&request](const std::string& text) {
    const std::vector<std::string> names = split_list(text);
    request.plan.split_before.insert(request.plan.split_before.end(), names.begin(), names.end());
  };
  const auto store_micro_batches = [&request](const std::string& text) {
    request.tune.choose_micro_batches = text == kAuto;
    request.plan.micro_batches = text == kAuto ? 0 : static_cast<int>(parse_count(text));
  };
  return {
      "Pipeline",
      {count_flag("--stages", request.plan.stages,
                  "Devices per replica; the cut balances the work"),
       {"--split-before", "LAYER,...", "Cut by name, such as layer3 or layer2.1.conv2", add_cuts},
       count_flag("--replicas", request.placement.replicas,
                  "Copies of the model (default: the devices that the cut leaves)"),
       either_flag(
           "--neighbours", {"stages", "replicas"},
           [&request](bool replicas) {
             request.plan.neighbours = replicas ? Neighbours::replicas : Neighbours::stages;
           },
           "On consecutive ranks, if a replica spans processes: "),
       count_flag("--batch", request.plan.batch, "Rows in a step, over all replicas (default 32)"),
       {"--micro-batches", "N|auto", "Per replica (default: up to 4 for each stage)",
        store_micro_batches},
       count_flag("--micro-batch-size", request.plan.micro_batch_size,
                  "Rows in a micro-batch, in place of their number"),
       count_flag("--norm-rows", request.plan.norm_rows,
                  "Rows that batch norm takes together, on any hardware (default: a micro-batch)",
                  0),
       {"--freeze-statistics", "LAYER,...",
        "Batch norms that use and keep their running statistics, such as '*'; or `none`",
        [&names = request.plan.frozen_statistics](const std::string& text) {
          const std::vector<std::string> more = split_list(text);
          names.insert(names.end(), more.begin(), more.end());
          names.resize(text == "none" ? 0 : names.size());
        }},
       {"--schedule", "NAME|FILE", joined(schedule_names()) + ", auto or a CSV file (default 1f1b)",
        [&request](const std::string& text) { store_schedule(request, text); }},
       count_flag("--chunks", request.plan.chunks, "Stages on each device (interleaved, zb-v: 2)"),
       switch_flag("--recompute", request.plan.recompute,
                   "Save memory by running each forward pass twice")}};
}

FlagGroup planner_flags(Request& request, const std::vector<Flag>& own) {
  FlagGroup group{
      "Planner",
      {{"--memory-limit", "SIZE", "The most that a plan may take on a device, such as 20GiB",
        [&request](const std::string& text) {
          request.tune.memory_limit = support::parse_bytes(text);
        }},
       count_flag("--in-flight", request.tune.in_flight,
                  "The most micro-batches on a device at once (search: by default --stages)"),
       text_flag("--profile", "FILE", request.profile.path,
                 "Plan from this profile instead of measuring"),
       text_flag("--save-profile", "FILE", request.profile.save, "Write the measured profile")}};
  group.flags.insert(group.flags.end(), own.begin(), own.end());
  return group;
}

std::vector<Flag> machine_flags(Request& request) {
  ProfileFlags& profile = request.profile;
  const auto store_link = [&profile](const std::string& text) {
    if (text.ends_with('x')) {
      profile.link_scale = parse_real(text.substr(0, text.size() - 1));
    } else {
      profile.link = support::parse_link(text);
    }
  };
  return {
      no_predict_flag(request),
      {"--gpu", "NAME|FIGURES",
       "Estimate for a t4, a100, rtx4090, h100 or b200, or for bf16=800,memory=2000",
       [&profile](const std::string& text) {
         static_cast<void>(Profile::of_gpu(profile.gpu = text));
       }},
      {"--link", "SPEED[,LATENCY]", "Between devices, such as 25GB/s,10us, or 0.25x", store_link},
      {"--network", "SPEED[,LATENCY]", "Between hosts, such as 100Gbit/s,5us",
       [&profile](const std::string& text) { profile.network = support::parse_link(text); }},
      count_flag("--devices-per-host", profile.devices_per_host, "With --network (default 8)")};
}

Flag compare_flag(Request& request) {
  return {"--compare", "NAME|FILE,...", "Predict these schedules too, and draw them on one scale",
          [&request](const std::string& text) { request.output.compare = split_list(text); }};
}

void store_schedule(Request& request, const std::string& text) {
  const std::vector<std::string> names = schedule_names();
  request.tune.choose_schedule = text == kAuto;
  request.plan.schedule = text == kAuto ? PlanOptions().schedule : text;
  request.plan.custom_schedule.reset();
  if (text == kAuto || std::find(names.begin(), names.end(), text) != names.end()) {
    return;
  }
  if (!support::exists(text)) {
    fail("'{}' is neither a schedule nor a file; choose from {}, {}, or give a CSV file", text,
         joined(names), kAuto);
  }
  request.plan.custom_schedule = read_schedule(text);
}

FlagGroup ensemble_flags(Request& request) {
  return {"Ensemble (member 2 of the weights file cnn.safetensors is cnn.2.safetensors)",
          {count_flag("--ensemble", request.placement.members,
                      "This many models at once, seeded from --seed upwards")}};
}

FlagGroup process_flags(Request& request) {
  return {"Failures",
          {seconds_flag("--timeout", request.placement.device_options.timeout_seconds,
                        "End the job when a rank is dead or missing, or NCCL is stuck, for this "
                        "long (default 60)")}};
}

FlagGroup device_flags(Request& request) {
  const auto store_precision = [&request](const std::string& text) {
    request.placement.precision = static_cast<Precision>(parse_choice(
        text,
        {to_string(Precision::fp32), to_string(Precision::tf32), to_string(Precision::bf16)}));
  };
  return {"Devices",
          {text_flag("--devices", "LIST", request.placement.devices,
                     "Such as cuda:0,cuda:1 or cpu:0,cpu:1 (default: the GPUs, else the CPU)"),
           {"--precision", "NAME", "fp32, tf32, bf16 (default bf16 where it exists, else fp32)",
            store_precision},
           count_flag("--threads", request.placement.device_options.threads,
                      "Per CPU device (default: share the cores)"),
           switch_flag("--pin-threads", request.placement.device_options.pin_threads,
                       "Bind CPU devices to their own cores"),
           switch_flag("--no-graphs", request.trainer.graphs, "Launch kernels without CUDA graphs",
                       false),
           switch_flag("--autotune", request.trainer.autotune,
                       "Time cuDNN's engines and cache the choice"),
           switch_flag("--no-peer-access", request.placement.device_options.peer_access,
                       "Copy and all-reduce between GPUs through the host", false),
           {"--workspace", "SIZE", "Scratch memory per device, such as 256MiB",
            [&request](const std::string& text) {
              request.plan.workspace_bytes = support::parse_bytes(text);
            }}}};
}

FlagGroup optimizer_flags(Request& request) {
  return {
      "Optimizer",
      {choice_flag("--optimizer", request.optimizer.name, {"adam", "adamw", "sgd"}),
       rate_flag("--lr", request.optimizer.lr, "Learning rate (default 0.001)"),
       either_flag("--lr-schedule", {"constant", "cosine"},
                   [&request](bool cosine) { request.training.cosine_decay = cosine; }),
       count_flag("--lr-warmup", request.training.lr_warmup,
                  "Steps over which the rate first rises to --lr (default 0)", 0),
       groups_flag(request, "--lr-scale", "LAYER=X,...",
                   "Multiply the rate of some parameters, such as fc=10; or `none`", scaled_group),
       rate_flag("--momentum", request.optimizer.momentum, "Of sgd (default 0)"),
       rate_flag("--weight-decay", request.optimizer.weight_decay,
                 "Default 0.01 for adamw, else 0"),
       groups_flag(request, "--no-decay", "LAYER,...",
                   "Exempt these from weight decay, such as '*.bias'; or `none`", undecayed_group),
       rate_flag("--clip-grad-norm", request.trainer.clip_grad_norm,
                 "Limit the norm of all gradients together"),
       groups_flag(request, "--freeze", "LAYER,...",
                   "Keep these parameters, such as conv1,bn1,layer1; or `none`", frozen_group),
       switch_flag("--shard-optimizer", request.plan.shard_optimizer,
                   "Divide its state among the replicas")}};
}

FlagGroup output_flags(Request& request, std::vector<Flag> own) {
  own.push_back(
      switch_flag("--json", request.output.json, "Print one JSON object instead of text"));
  return {"Output", std::move(own)};
}

}  // namespace millrace::cli
