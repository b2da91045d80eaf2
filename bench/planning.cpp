// Planning, which needs no device: cutting, scheduling, lowering and verifying; and the tuner.

#include <algorithm>

#include <millrace/models.hpp>
#include <millrace/planner.hpp>

#include "bench/families.hpp"
#include "support/text.hpp"

namespace millrace::bench {
namespace {

struct PlanningCase {
  const char* model;
  std::int64_t parameters;  ///< As torchvision counts them.
  int stages;
  int micro_batches;
  const char* schedule;  ///< "auto" lets the tuner choose it, and the cut, for an H100.
};

constexpr PlanningCase kPlanningCases[] = {{"resnet50", 25'557'032, 1, 1, "1f1b"},
                                           {"resnet50", 25'557'032, 4, 32, "1f1b"},
                                           {"resnet50", 25'557'032, 4, 32, "zb-v"},
                                           {"resnet50", 25'557'032, 4, 32, "auto"},
                                           {"resnet152", 60'192'808, 16, 256, "1f1b"}};
constexpr PlanningCase kTinyPlanningCases[] = {{"resnet18", 11'689'512, 2, 4, "zb-v"},
                                               {"resnet18", 11'689'512, 2, 4, "auto"}};

/// The verifier has passed its program. This adds that the program is the one that was asked for.
void check_plan(const Plan& made, const PlanningCase& asked) {
  std::int64_t parameters = 0;
  for (const StageInfo& stage : made.stages()) {
    parameters += stage.parameters;
  }
  std::int64_t forwards = 0;
  for (const std::vector<Action>& actions : made.schedule().devices) {
    forwards += std::count_if(actions.begin(), actions.end(),
                              [](const Action& each) { return each.kind == ActionKind::forward; });
  }
  if (made.device_count() != asked.stages || parameters != asked.parameters ||
      forwards != std::ssize(made.stages()) * asked.micro_batches) {
    support::fail<Error>("the result is wrong: {} devices, {} parameters and {} forward passes",
                         made.device_count(), parameters, forwards);
  }
}

Measurement measure_planning(const Registry& registry, const PlanningCase& asked) {
  const Model model = models::by_name(asked.model, {});
  const bool tunes = std::string(asked.schedule) == "auto";
  const PlanOptions options{.stages = asked.stages,
                            .batch = std::int64_t{8} * asked.micro_batches,
                            .micro_batches = asked.micro_batches,
                            .schedule = tunes ? "1f1b" : asked.schedule};
  const Profile profile = Profile::of_gpu("h100");
  const auto make = [&] {
    return tunes ? tune(model, options, profile, {.choose_schedule = true}).best.plan
                 : plan(model, options);
  };
  check_plan(make(), asked);
  return {registry.sample([&] { return host_seconds(make); }), Unit::items, 1};
}

}  // namespace

void add_planning(Registry& registry) {
  using Cases = std::span<const PlanningCase>;
  for (const PlanningCase& asked :
       registry.settings().tiny ? Cases(kTinyPlanningCases) : Cases(kPlanningCases)) {
    registry.add(fmt::format("host/plan/{}/{}/{}x{}", asked.model, asked.schedule, asked.stages,
                             asked.micro_batches),
                 [&registry, asked] { return measure_planning(registry, asked); });
  }
}

}  // namespace millrace::bench
