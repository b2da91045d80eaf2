#include <algorithm>

#include <nlohmann/json.hpp>

#include <millrace/measure.hpp>

#include "plan/predict/tuning.hpp"
#include "plan/schedule/text.hpp"
#include "support/text.hpp"

namespace millrace {
namespace {

/// Calls visit(key, option) for each option that the planner may choose.
template <typename Visit>
void for_each_choice(PlanOptions& options, Visit visit) {
  visit("split_before", options.split_before);
  visit("micro_batches", options.micro_batches);
  visit("micro_batch_size", options.micro_batch_size);
  visit("schedule", options.schedule);
  visit("chunks", options.chunks);
}

ChosenPlan choose_alone(const Model& model, const PlanOptions& options,
                        const std::optional<Profile>& profile, const TuneOptions& tune_options) {
  if (profile) {
    Tuning tuning = tune(model, options, *profile, tune_options);
    return {tuning.best.plan, tuning};
  }
  const Plan planned = plan(model, options);
  if (tune_options.memory_limit > 0 && planned.fullest_device_bytes() > tune_options.memory_limit) {
    support::fail<OutOfMemory>(
        "the plan needs {} on a device, past the --memory-limit of {}; add --micro-batches auto "
        "or --recompute, or use more stages",
        support::format_bytes(planned.fullest_device_bytes()),
        support::format_bytes(tune_options.memory_limit));
  }
  if (!planning::fits(planned, tune_options)) {
    planning::refuse_in_flight(planning::in_flight(planned), tune_options.in_flight);
  }
  return {planned};
}

}  // namespace

Profile profile_what_fits(const Model& model, const Devices& devices, ProfileOptions options,
                          const WarningHandler& on_warning,
                          const std::function<void(const std::vector<std::int64_t>&)>& on_start) {
  std::vector<std::int64_t>& rows = options.rows;
  std::sort(rows.begin(), rows.end());
  rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
  const DeviceInfo& first = devices.info(0);
  for (; !rows.empty(); rows.pop_back()) {
    try {
      const std::int64_t bytes = plan(model, {.batch = rows.back(),
                                              .precision = options.precision,
                                              .optimizer_states = state_count(options.optimizer)})
                                     .fullest_device_bytes();
      if (bytes > first.total_bytes) {
        support::fail<OutOfMemory>(
            "a profile at {} needs {} of memory on {}, which has {}; use smaller micro-batches",
            support::counted(rows.back(), "row"), support::format_bytes(bytes), first.name,
            support::format_bytes(first.total_bytes));
      }
      if (on_start) {
        on_start(rows);
      }
      return Profile::measure(model, devices, options);
    } catch (const OutOfMemory&) {
      if (rows.size() == 1) {
        throw;
      }
      support::tell(
          on_warning,
          "the whole model does not fit one device at {}; times for that size are extrapolated",
          support::counted(rows.back(), "row"));
    }
  }
  support::fail("a profile needs a micro-batch size; rows_to_profile gives those of a plan");
}

ChosenPlan choose_plan(const Model& model, const PlanOptions& options,
                       const std::optional<Profile>& profile, const TuneOptions& tune_options,
                       const Processes& processes) {
  if (processes.rank() > 0) {
    const auto choices = nlohmann::json::parse(processes.all_gather("").front());
    PlanOptions own = options;
    if (!choices.is_null()) {
      for_each_choice(own, [&](const char* key, auto& option) { choices.at(key).get_to(option); });
      if (choices.contains("actions")) {
        own.custom_schedule =
            planning::parse_schedule(choices.at("actions").get<std::string>(), "rank 0's schedule");
      }
    }
    return {plan(model, own)};
  }
  ChosenPlan chosen = choose_alone(model, options, profile, tune_options);
  nlohmann::json choices;
  if (chosen.tuning) {
    PlanOptions own = chosen.plan.options();
    for_each_choice(own, [&](const char* key, const auto& option) { choices[key] = option; });
    if (own.custom_schedule && !options.custom_schedule) {
      choices["actions"] = planning::format_schedule(*own.custom_schedule);
    }
  }
  static_cast<void>(
      processes.all_gather(choices.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)));
  return chosen;
}

}  // namespace millrace
