#include "plan/lower/turns.hpp"

#include <algorithm>
#include <deque>
#include <numeric>

#include "plan/lower/lowering.hpp"

namespace millrace::planning {
namespace {

/// A pass in units of a message, which is short but takes long enough to break ties.
constexpr std::int64_t kPassTicks = 1000;

/// Gives each turn the earliest time at which it could run.
class Timetable {
 public:
  Timetable(const Program& program, const Schedule& schedule, const Slots& slots)
      : program_(program),
        slots_(slots),
        device_free_(schedule.devices.size(), 0),
        forward_end_(schedule.stages, Ticks(schedule.micro_batches, 0)),
        gradient_end_(forward_end_),
        unfinished_(schedule.stages, schedule.micro_batches) {
    for (const StageLayout& stage : program.stages) {
      ports_free_.emplace_back(stage.slots, 0);
    }
  }

  /// After the actions that it depends on.
  void add(const Action& action) {
    const int stage = action.stage;
    const int micro_batch = action.micro_batch;
    const StageCode& code = program_.training[stage];
    std::int64_t& free = device_free_[program_.stages[stage].device];
    if (action.kind == ActionKind::forward) {
      std::int64_t& ports_free = ports_free_[stage][slots_[stage][micro_batch]];
      for (const Transfer& transfer : code.receives) {
        add_message(std::max(forward_end_[transfer.from_stage][micro_batch], ports_free), action,
                    transfer);
      }
      run(action, std::max(ports_free, stage > 0 ? forward_end_[stage - 1][micro_batch] : 0), free);
      ports_free = forward_end_[stage][micro_batch] = free;
      return;
    }
    const bool last_stage = stage + 1 == program_.graph.stages();
    run(action, last_stage ? 0 : gradient_end_[stage + 1][micro_batch], free);
    if (action.kind != ActionKind::weight_gradient) {
      gradient_end_[stage][micro_batch] = free;
      for (const Transfer& transfer : code.sends) {
        add_message(free, action, transfer);
      }
    }
    if (releases_slot(action.kind) && --unfinished_[stage] == 0 && reduces_late(program_, action)) {
      turns_.push_back({free, {.action = action, .buckets = true}});
    }
  }

  std::vector<Turn> in_order() {
    std::ranges::stable_sort(turns_, {}, &Entry::time);
    std::vector<Turn> order(turns_.size());
    std::ranges::transform(turns_, order.begin(), &Entry::turn);
    return order;
  }

 private:
  using Ticks = std::vector<std::int64_t>;

  struct Entry {
    std::int64_t time = 0;
    Turn turn;
  };

  void add_message(std::int64_t ready, const Action& action, const Transfer& transfer) {
    if (is_message(program_, transfer)) {
      turns_.push_back({ready, {action, &transfer}});
    }
  }

  void run(const Action& action, std::int64_t inputs_ready, std::int64_t& free) {
    const std::int64_t begin = std::max(free + 1, inputs_ready + 2);
    turns_.push_back({begin, {action}});
    free = begin + (action.kind == ActionKind::backward ? 2 : 1) * kPassTicks;
  }

  const Program& program_;
  const Slots& slots_;
  Ticks device_free_;
  std::vector<Ticks> forward_end_;  ///< By stage and micro-batch, as is the next.
  std::vector<Ticks> gradient_end_;
  std::vector<Ticks> ports_free_;  ///< By stage and slot: when its last forward pass ended.
  std::vector<int> unfinished_;    ///< By stage.
  std::vector<Entry> turns_;
};

}  // namespace

Slots assign_slots(const Program& program, const Schedule& schedule) {
  Slots slots(schedule.stages, std::vector<int>(schedule.micro_batches));
  std::vector<std::deque<int>> free;
  for (const StageLayout& stage : program.stages) {
    free.emplace_back(stage.slots);
    std::iota(free.back().begin(), free.back().end(), 0);
  }
  for (const std::vector<Action>& actions : schedule.devices) {
    for (const Action& action : actions) {
      int& slot = slots[action.stage][action.micro_batch];
      if (action.kind == ActionKind::forward) {
        slot = free[action.stage].front();
        free[action.stage].pop_front();
      } else if (releases_slot(action.kind)) {
        free[action.stage].push_back(slot);
      }
    }
  }
  return slots;
}

bool is_message(const Program& program, const Transfer& transfer) {
  return program.apart(program.device_of(0, transfer.from_stage),
                       program.device_of(0, transfer.to_stage));
}

bool reduces_late(const Program& program, const Action& action) {
  return action.kind == ActionKind::backward &&
         std::ranges::any_of(program.training[action.stage].sends,
                             [&](const Transfer& sent) { return is_message(program, sent); });
}

std::vector<Turn> order_turns(const Program& program, const Schedule& schedule,
                              const Slots& slots) {
  Timetable timetable(program, schedule, slots);
  std::vector<Turn> turns;
  for (const Action& action : issue_order(schedule)) {
    program.splits_replicas() ? timetable.add(action) : turns.push_back({action});
  }
  return program.splits_replicas() ? timetable.in_order() : turns;
}

}  // namespace millrace::planning
