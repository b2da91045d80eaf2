#include "cli/flags/groups.hpp"
#include "cli/report.hpp"
#include "support/table.hpp"

namespace millrace::cli {
namespace {

/// What `--costs` has no use for, and would otherwise ignore.
void require_costs_alone(const Request& request) {
  const std::initializer_list<std::pair<bool, const char*>> others{
      {!request.classifier.model.name.empty() || !request.classifier.weights.empty(), "a model"},
      {!request.plan.split_before.empty() || request.output.list_cuts, "cuts"},
      {request.tune.choose_micro_batches || request.plan.micro_batch_size > 0,
       "a choice of micro-batch size"},
      {request.placement.replicas > 1, "--replicas"},
      {request.plan.recompute, "--recompute"},
      {request.tune.memory_limit > 0, "--memory-limit"},
      {!request.profile.gpu.empty() || !request.profile.path.empty() ||
           !request.profile.save.empty(),
       "a profile"},
      {request.states_links(), "links"},
      {request.profile.no_predict, "--no-predict"}};
  for (const auto& [given, what] : others) {
    if (given) {
      fail("--costs replaces the model and the devices, so it does not go with {}; leave one out",
           what);
    }
  }
}

Prediction predict_costs(const Request& request) {
  PlanOptions options = request.plan;
  const std::string& devices = request.placement.devices;
  if (stages_asked(options) == 0) {
    options.stages = static_cast<int>(devices.empty() ? request.profile.costs.size()
                                                      : support::split_list(devices).size());
  }
  return predict(request.profile.costs, options, request.tune);
}

void finish_plan(const Request& request, const Study& study, Report& report, Console& console) {
  if (!study.predicted && !request.output.trace.empty()) {
    fail("there is no prediction to trace; plan with --gpu or --profile, or leave --trace out");
  }
  report.json["step_seconds"] = study.predicted ? Json(study.predicted->step_seconds) : Json();
  report.json["bubble_fraction"] =
      study.predicted ? Json(study.predicted->bubble_fraction()) : Json();
  if (!request.output.save_schedule.empty()) {
    write_schedule(request.output.save_schedule, study.plan.schedule());
    console.line("saved the schedule to " + request.output.save_schedule);
  }
  std::vector<Timeline> steps;
  if (study.predicted) {
    report.text +=
        fmt::format("\npredicted step: {}, idle {:.2f}% ({})\n", predicted_text(*study.predicted),
                    100 * study.predicted->bubble_fraction(), study.predicted->source);
    report_step(request, study, report);
    steps.push_back(*study.predicted);
  }
  write_pictures(request, study, steps, console);
}

Report plan_from_costs(const Request& request, Console& console) {
  require_costs_alone(request);
  const Prediction prediction = predict_costs(request);
  const Plan& plan = prediction.plan;
  const std::string title =
      fmt::format("{}: {} on {}, {}", plan.options().schedule,
                  counted(plan.schedule().stages, "stage"), counted(plan.device_count(), "device"),
                  counted(plan.schedule().micro_batches, "micro-batch"));
  Report report;
  report.json["settings"] = schedule_settings(plan);
  for (const PassCosts& costs : request.profile.costs) {
    report.json["settings"]["costs"].push_back(
        {costs.forward, costs.input_gradient, costs.weight_gradient, costs.transfer});
  }
  report.json["hardware"]["devices"] = Json::array();
  report.json["device_bytes"] = std::vector<int>(plan.device_count(), 0);
  std::vector<std::string> slots;
  for (const StageInfo& stage : plan.stages()) {
    report.json["stages"].push_back({{"device", stage.device}, {"slots", stage.slots}});
    slots.push_back(std::to_string(stage.slots));
  }
  report.text = fmt::format("{}\nin flight on each stage: {}\n", title, joined(slots));
  Study study{.plan = plan,
              .title = title,
              .settings = listed_settings(report.json["settings"]),
              .predicted = prediction.timeline,
              .has_model = false,
              .remedies = find_remedies(request.profile.costs, prediction, request.tune)};
  for (const std::string& name : request.output.compare) {
    study.compared.push_back(predict_costs(with_schedule(request, plan, name)));
  }
  report_bound(prediction, report);
  finish_plan(request, study, report, console);
  return report;
}

Report run_plan(const Request& request, Console& console) {
  if (!request.profile.costs.empty()) {
    return plan_from_costs(request, console);
  }
  const Job job = prepare_job(request, Task::plan, console);
  Report report = job_report(job);
  report.text = job_text(job) + "\n\n" + plan_text(job.plan);
  report.objects.push_back(to_json(job.plan));
  if (job.tuning && job.tuning->other_neighbours) {
    const Candidate& other = *job.tuning->other_neighbours;
    const bool wins = other.step_seconds < job.tuning->best.timeline.step_seconds;
    report.json["should_cross_network"] =
        (other.options.neighbours == Neighbours::replicas) == wins ? "stages" : "replicas";
  }
  if (request.output.list_cuts) {
    const std::vector<std::string> cuts = cut_points(job.classifier.model);
    report.json["cut_points"] = cuts;
    report.text += "\n--split-before takes:\n" + joined(cuts, "\n") + "\n";
  }
  report_assumptions(job, report);
  finish_plan(request, study_of(job, {}), report, console);
  return report;
}

std::vector<Flag> plan_flags(Request& request) {
  const auto add_costs = [&request](const std::string& text) {
    const std::vector<PassCosts> costs = support::parse_costs(text);
    request.profile.costs.insert(request.profile.costs.end(), costs.begin(), costs.end());
  };
  std::vector<Flag> flags = machine_flags(request);
  flags.push_back({"--costs", "F,I,W,TRANSFER",
                   "Times in place of a model; repeat for each device or stage", add_costs});
  flags.push_back(
      count_flag("--processes-per-replica", request.plan.processes_per_replica,
                 "Plan for replicas that span so many (default: 1, or as the hosts require)"));
  return flags;
}

}  // namespace

Command plan_command(Request& request) {
  const std::vector<Flag> outputs{switch_flag("--list-cuts", request.output.list_cuts,
                                              "Also list the names that --split-before takes"),
                                  text_flag("--save-schedule", "FILE", request.output.save_schedule,
                                            "Write the schedule as CSV"),
                                  compare_flag(request), trace_flag(request), report_flag(request)};
  return {"plan",
          "Show the cut, the memory, the transfers and the predicted step, without training",
          {model_flags(request), data_flags(request), optimizer_flags(request),
           pipeline_flags(request), planner_flags(request, plan_flags(request)),
           device_flags(request), output_flags(request, outputs)},
          {"millrace plan --model resnet50 --stages 4 --replicas 2 --batch 256 --gpu h100",
           "millrace plan --model resnet18 --image-size 64 --stages 2 --micro-batches auto",
           "millrace plan --costs 1,1,1,0 --stages 4 --micro-batches 8 --schedule zb-h1",
           "millrace plan --model resnet18 --list-cuts --no-predict"},
          run_plan};
}

}  // namespace millrace::cli
