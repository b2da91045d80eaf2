#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include <millrace/planner.hpp>

#include "plan/predict/profile.hpp"
#include "plan/predict/simulator.hpp"
#include "plan/predict/tuning.hpp"
#include "plan/request.hpp"
#include "plan/schedule/built_in.hpp"
#include "plan/verify/verify.hpp"
#include "support/text.hpp"

namespace millrace {
namespace {

using planning::Command;
using planning::CommandKind;
using planning::Cost;

class ProfiledCosts {
 public:
  ProfiledCosts(const planning::Program& program, const Profile& profile)
      : program_(program), profile_(profile) {}

  Cost operator()(const Command& command) {
    if (command.kind == CommandKind::compute) {
      return {run_seconds(command)};
    }
    if (command.kind == CommandKind::update) {
      const planning::Share& share = program_.share_of(command);
      return {static_cast<double>(share.end - share.begin) *
              planning::update_bytes_per_parameter(program_.options.optimizer_states,
                                                   program_.options.precision) /
              profile_.data().device(command.device()).update_bandwidth};
    }
    const auto bytes = static_cast<double>(command.buffer().bytes());
    if (command.kind == CommandKind::refresh) {
      const double rounding = program_.options.precision == Precision::bf16 ? 1.5 : 0;
      return {(1 + rounding) * bytes / profile_.data().device(command.device()).memory_bandwidth};
    }
    if (command.kind == CommandKind::collective) {
      const bool both_ways = exchange_of(program_, command) == core::Exchange::all_reduce;
      return {(both_ways ? 2 : 1) * ring_seconds(command.stage, bytes)};
    }
    if (command.meets()) {  // Both ends keep their streams until it has arrived.
      const bool sends = command.kind == CommandKind::send;
      const Link link = shared_link(sends ? command.device() : command.peer,
                                    sends ? command.peer : command.device(), replicas_on_a_host());
      return {bytes / link.bandwidth + link.latency};
    }
    const Link link = shared_link(command.reads[0].device, command.writes[0].device, 1);
    return {bytes / link.bandwidth, link.latency};
  }

 private:
  /// Between two devices, or a device and its host. If they are on different hosts, `sharers`
  /// devices use the network at once.
  [[nodiscard]] Link shared_link(int from, int to, int sharers) const {
    if (from == planning::kHost || to == planning::kHost) {
      return profile_.link(from, to);
    }
    from = program_.seat_of(from);
    to = program_.seat_of(to);
    Link link = profile_.link(from, to);
    link.bandwidth /= profile_.data().on_different_hosts(from, to) ? sharers : 1;
    return link;
  }

  /// How many replicas have devices on one host.
  [[nodiscard]] int replicas_on_a_host() const {
    const int width = program_.options.neighbours == Neighbours::stages
                          ? program_.devices_per_replica()
                          : program_.part_width();
    return std::clamp(profile_.data().devices_per_host / width, 1, program_.options.replicas);
  }

  double run_seconds(const Command& command) {
    const auto kind_of_device = command.device() % profile_.data().devices.size();
    const auto [known, fresh] =
        runs_.try_emplace({kind_of_device, command.stage, command.phase, command.rows.count,
                           command.first_instruction, command.end_instruction},
                          0);
    const planning::StageCode& code = program_.training[command.stage];
    for (int index = command.first_instruction; fresh && index < command.end_instruction; ++index) {
      known->second += planning::instruction_seconds(
          profile_.data(), command.device(), program_.network, code,
          code.instructions(command.phase)[index], command.rows.count, program_.options.precision);
    }
    return known->second;
  }

  /// Once round a ring takes n - 1 rounds, each moving 1/n of the bytes over every link at once.
  /// The stages of a host share its link to the network.
  double ring_seconds(int stage, double bytes) {
    const int ranks = program_.options.replicas;
    const auto [known, fresh] = rings_.try_emplace(stage, Link{0, HUGE_VAL});
    Link& round = known->second;
    const int sharers = std::clamp(profile_.data().devices_per_host / replicas_on_a_host(), 1,
                                   program_.devices_per_replica());
    for (int rank = 0; fresh && rank < ranks; ++rank) {
      const Link link = shared_link(program_.device_of(rank, stage),
                                    program_.device_of((rank + 1) % ranks, stage), sharers);
      round.bandwidth = std::min(round.bandwidth, link.bandwidth);
      round.latency += link.latency / ranks;
    }
    return (ranks - 1) * (bytes / ranks / round.bandwidth + round.latency);
  }

  const planning::Program& program_;
  const Profile& profile_;
  std::map<std::tuple<std::size_t, int, planning::Phase, std::int64_t, int, int>, double> runs_;
  std::map<int, Link> rings_;  ///< By stage: the slowest link's bandwidth, and the mean latency.
};

/// Two linear layers for each stage, so that even the first has an input gradient to compute.
Model stand_in(int stages, std::vector<std::string>& cuts) {
  Model model;
  Value x = model.input("input", {1});
  for (int stage = 0; stage < stages; ++stage) {
    const std::string name = fmt::format("stage{}", stage);
    x = model.linear(name, model.linear(name + ".first", x, {1}), {1});
    if (stage > 0) {
      cuts.push_back(name + ".first");
    }
  }
  model.mse(x, model.target("target", {1}));
  return model;
}

std::vector<PassCosts> costs_by_stage(const std::vector<PassCosts>& costs,
                                      const Schedule& schedule) {
  for (const PassCosts& entry : costs) {
    for (const double time :
         {entry.forward, entry.input_gradient, entry.weight_gradient, entry.transfer}) {
      if (!std::isfinite(time) || time < 0 || time > 1e15) {
        support::fail("a cost is {}; give times from 0 to 1e15", time);
      }
    }
  }
  if (std::ssize(costs) == schedule.stages) {
    return costs;
  }
  if (costs.size() != 1 && costs.size() != schedule.devices.size()) {
    support::fail("there are {} sets of costs; give 1, one per device ({}) or one per stage ({})",
                  costs.size(), schedule.devices.size(), schedule.stages);
  }
  const std::vector<int> placement = schedule.placement();
  std::vector<PassCosts> divided;
  for (const int device : placement) {
    const PassCosts& whole = costs[device % costs.size()];
    const auto chunks = static_cast<double>(std::count(placement.begin(), placement.end(), device));
    divided.push_back({whole.forward / chunks, whole.input_gradient / chunks,
                       whole.weight_gradient / chunks, whole.transfer});
  }
  return divided;
}

Cost stated_cost(const planning::Program& program, const std::vector<PassCosts>& stages,
                 const Command& command) {
  if (command.kind == CommandKind::compute) {
    const PassCosts& costs = stages[command.stage];
    const std::array by_action{costs.forward, costs.input_gradient + costs.weight_gradient,
                               costs.input_gradient, costs.weight_gradient};
    return {by_action[static_cast<std::size_t>(
        action_of(program, planning::SegmentKind::forward_backward, command).kind)]};
  }
  const bool between_stages = command.payload == planning::Payload::activation ||
                              command.payload == planning::Payload::gradient;
  if (between_stages && command.reads[0].device != command.writes[0].device) {
    return {.latency = stages[command.stage - 1].transfer};
  }
  return {};
}

Prediction predict_from_costs(const std::vector<PassCosts>& costs, const PlanOptions& options) {
  PlanOptions own{.stages = options.stages,
                  .batch = 1 << 16,
                  .micro_batches = options.micro_batches,
                  .schedule = options.schedule,
                  .chunks = options.chunks,
                  .custom_schedule = options.custom_schedule};
  std::vector<std::string> none;
  const Schedule schedule =
      planning::resolve_request(nn::fuse(stand_in(1, none).network(), Precision::fp32), own)
          .schedules[0];
  const std::vector<PassCosts> stages = costs_by_stage(costs, schedule);
  own.batch = own.micro_batches = schedule.micro_batches;
  const Model model = stand_in(schedule.stages, own.split_before);
  const Plan planned = planning::draft(model, own);
  const auto cost = [&](const Command& command) {
    return stated_cost(planned.program(), stages, command);
  };
  Timeline timeline = planning::simulate(planned.program(), {cost}, /*warm_up=*/3);
  timeline.source = "the stated costs";
  return {planned, std::move(timeline)};
}

/// Also searches, if the options ask for that. Throws OutOfMemory past the limit.
Prediction best_from_costs(const std::vector<PassCosts>& costs, const PlanOptions& options,
                           TuneOptions limits) {
  const auto predict = [&](const PlanOptions& own) {
    if (limits.on_candidate) {
      limits.on_candidate();
    }
    return predict_from_costs(costs, own);
  };
  Prediction best = predict(options);
  if (options.schedule == planning::kSearch && !options.custom_schedule) {
    limits.in_flight = limits.in_flight > 0 ? limits.in_flight : best.plan.device_count();
    best = planning::with_searched_schedule(best, limits, HUGE_VAL, predict);
  }
  if (!planning::fits(best.plan, limits)) {
    planning::refuse_in_flight(planning::in_flight(best.plan), limits.in_flight);
  }
  return best;
}

}  // namespace

Timeline predict(const Plan& plan, const Profile& profile) {
  const planning::Program& program = plan.program();
  if (program.options.inference_only) {
    support::fail("only a training step can be predicted; plan without inference_only");
  }
  planning::require_profile_fits(profile, program.network, program.options.precision);
  planning::CostModel costs{ProfiledCosts(program, profile), profile.data().devices[0].launch};
  if (program.splits_replicas()) {
    costs.devices_per_thread = program.part_width();
  } else if (profile.data().network) {
    costs.devices_per_thread = profile.data().devices_per_host;
  }
  Timeline timeline = planning::simulate(program, costs, /*warm_up=*/1);
  timeline.uncertainty = profile.data().uncertainty;
  timeline.source = profile.source();
  return timeline;
}

Prediction predict(const std::vector<PassCosts>& costs, const PlanOptions& options,
                   const TuneOptions& tune_options) {
  const bool open = tune_options.choose_schedule && !options.custom_schedule;
  std::optional<Prediction> best;
  std::exception_ptr first_refusal;
  PlanOptions variant = options;
  for (const std::string& name :
       open ? planning::auto_schedules(options.chunks) : std::vector{options.schedule}) {
    variant.schedule = name;
    try {
      Prediction tried = best_from_costs(
          costs, variant,
          {.in_flight = tune_options.in_flight, .on_candidate = tune_options.on_candidate});
      if (!best || tried.timeline.step_seconds < (1 - 1e-9) * best->timeline.step_seconds) {
        best = std::move(tried);
      }
    } catch (const InvalidArgument&) {
      first_refusal = first_refusal ? first_refusal : std::current_exception();
    }
  }
  if (!best) {
    std::rethrow_exception(first_refusal);
  }
  planning::verify(best->plan.program());
  return *std::move(best);
}

}  // namespace millrace
