#include "plan/schedule/check.hpp"

#include <algorithm>

#include "support/text.hpp"

namespace millrace::planning {
namespace {

/// The cause of a fault, or nothing.
using Cause = std::optional<std::string>;

Cause wrong_size(const Schedule& schedule) {
  if (schedule.devices.empty() || std::ssize(schedule.devices) > kMaxDevicesPerReplica) {
    return fmt::format("it has {} devices; use from 1 to {}", schedule.devices.size(),
                       kMaxDevicesPerReplica);
  }
  if (schedule.stages < 1 || schedule.stages > kMaxStages) {
    return fmt::format("it has {} stages; use from 1 to {}", schedule.stages, kMaxStages);
  }
  if (schedule.micro_batches < 1 || schedule.micro_batches > kMaxVisits / schedule.stages) {
    return fmt::format("it has {} micro-batches; on {} stages use from 1 to {}",
                       schedule.micro_batches, schedule.stages, kMaxVisits / schedule.stages);
  }
  for (std::size_t device = 0; device < schedule.devices.size(); ++device) {
    if (schedule.devices[device].empty()) {
      return fmt::format("device {} has no actions; give it a stage or remove it", device);
    }
  }
  return std::nullopt;
}

/// Takes the actions in the order of the devices' lists, and keeps what each stage has done.
class ActionChecker {
 public:
  explicit ActionChecker(const Schedule& schedule)
      : schedule_(schedule),
        first_of_stage_(schedule.stages),
        latest_(static_cast<std::size_t>(schedule.stages) * schedule.micro_batches) {}

  Cause enter(int device, std::size_t index) {
    const Action& action = schedule_.devices[device][index];
    if (action.stage < 0 || action.stage >= schedule_.stages || action.micro_batch < 0 ||
        action.micro_batch >= schedule_.micro_batches ||
        action.kind > ActionKind::weight_gradient) {
      return fmt::format("{} is not an action of {} stages and {} micro-batches, counted from 0",
                         to_string(action), schedule_.stages, schedule_.micro_batches);
    }
    std::optional<Place>& first = first_of_stage_[action.stage];
    first = first.value_or(Place{device, index});
    if (first->device != device) {
      return fmt::format("stage {} is already on device {}, which runs {}; keep it on one device",
                         action.stage, first->device, to_string(at(*first)));
    }
    std::optional<Place>& latest = latest_[visit(action.stage, action.micro_batch)];
    Cause cause = out_of_turn(action, latest ? std::optional(at(*latest).kind) : std::nullopt);
    latest = Place{device, index};
    return cause;
  }

  /// What is missing once all actions are entered.
  [[nodiscard]] std::optional<ScheduleFault> find_gap() const {
    for (const std::optional<Place>& latest : latest_) {
      if (latest && at(*latest).kind == ActionKind::forward) {
        return fault(*latest, fmt::format("{} has no backward pass; add {}, or {} and {}",
                                          to_string(at(*latest)), as('B', at(*latest)),
                                          as('I', at(*latest)), as('W', at(*latest))));
      }
      if (latest && at(*latest).kind == ActionKind::input_gradient) {
        return fault(*latest, fmt::format("{} has no weight gradient; add {}, or make it {}",
                                          to_string(at(*latest)), as('W', at(*latest)),
                                          as('B', at(*latest))));
      }
    }
    for (int stage = 0; stage < schedule_.stages; ++stage) {
      if (!first_of_stage_[stage]) {
        return fault(first_of_stage_.back(),
                     fmt::format("there are {} stages, but no device runs stage {}; number them "
                                 "from 0 without gaps",
                                 schedule_.stages, stage));
      }
      for (int micro_batch = 0; micro_batch < schedule_.micro_batches; ++micro_batch) {
        if (!latest_[visit(stage, micro_batch)]) {
          return fault(last_micro_batch(),
                       fmt::format("there are {} micro-batches, but {} is missing; run all of "
                                   "them, counted from 0, on every stage",
                                   schedule_.micro_batches, as('F', {stage, {}, micro_batch})));
        }
      }
    }
    return std::nullopt;
  }

 private:
  struct Place {
    int device = 0;
    std::size_t index = 0;
  };

  static std::string as(char letter, const Action& action) {
    return fmt::format("{}{}{}", action.stage, letter, action.micro_batch);
  }

  static ScheduleFault fault(const std::optional<Place>& place, std::string cause) {
    const Place where = place.value_or(Place{.device = -1});
    return {where.device, where.index, std::move(cause)};
  }

  /// On a stage, a micro-batch runs F and then B, or F, I and W.
  static Cause out_of_turn(const Action& action, std::optional<ActionKind> before) {
    using enum ActionKind;
    const ActionKind kind = action.kind;
    if (kind == forward ? !before
                        : before == (kind == weight_gradient ? input_gradient : forward)) {
      return std::nullopt;
    }
    const std::string name = to_string(action);
    if (!before || (kind == weight_gradient && before == forward)) {
      return fmt::format("{} needs {} before it on this device; add or move that action", name,
                         as(before ? 'I' : 'F', action));
    }
    if (kind == weight_gradient && before == backward) {
      return fmt::format(
          "{} follows {}, which computes both gradients; in PyTorch's old spelling B meant the "
          "input gradient, so write {} for it",
          name, as('B', action), as('I', action));
    }
    if (kind != forward && (kind == backward) != (before == backward)) {
      return fmt::format("{} and {} both compute the input gradient; keep B, or I and W",
                         as('B', action), as('I', action));
    }
    return fmt::format("{} appears twice; remove or renumber one", name);
  }

  [[nodiscard]] const Action& at(Place place) const {
    return schedule_.devices[place.device][place.index];
  }

  [[nodiscard]] std::size_t visit(int stage, int micro_batch) const {
    return static_cast<std::size_t>(micro_batch) * schedule_.stages + stage;
  }

  /// An action of the last micro-batch, to point at when other stages lack that micro-batch.
  [[nodiscard]] std::optional<Place> last_micro_batch() const {
    const auto found = std::find_if(latest_.end() - schedule_.stages, latest_.end(),
                                    [](const auto& place) { return place.has_value(); });
    return found == latest_.end() ? std::nullopt : *found;
  }

  const Schedule& schedule_;
  std::vector<std::optional<Place>> first_of_stage_;
  std::vector<std::optional<Place>> latest_;  ///< For each micro-batch on each stage.
};

}  // namespace

std::optional<ScheduleFault> find_fault(const Schedule& schedule) {
  if (Cause cause = wrong_size(schedule)) {
    return ScheduleFault{.cause = std::move(*cause)};
  }
  ActionChecker checker(schedule);
  for (int device = 0; device < std::ssize(schedule.devices); ++device) {
    for (std::size_t index = 0; index < schedule.devices[device].size(); ++index) {
      if (Cause cause = checker.enter(device, index)) {
        return ScheduleFault{device, index, std::move(*cause)};
      }
    }
  }
  std::optional<ScheduleFault> gap = checker.find_gap();
  return gap ? gap : find_deadlock(schedule);
}

void require_valid(const Schedule& schedule) {
  const std::optional<ScheduleFault> fault = find_fault(schedule);
  if (fault && fault->device < 0) {
    support::fail("the schedule cannot run: {}", fault->cause);
  }
  if (fault) {
    support::fail("device {} of the schedule, action {}: {}", fault->device, fault->index,
                  fault->cause);
  }
}

}  // namespace millrace::planning
