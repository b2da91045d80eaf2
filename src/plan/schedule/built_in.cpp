// The built-in schedules.

#include "plan/schedule/built_in.hpp"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <string_view>

#include "support/text.hpp"

namespace millrace::planning {
namespace {

struct Pipeline {
  int devices = 0;
  int micro_batches = 0;
  int chunks = 0;
};

/// Runs `warm_up` forward passes, then alternates, then drains. The lists are equally long.
std::vector<Action> alternate(const std::vector<Action>& forwards,
                              const std::vector<Action>& backwards, int warm_up) {
  const int count = static_cast<int>(forwards.size());
  warm_up = std::min(warm_up, count);
  std::vector<Action> actions;
  for (int round = 0; round < count + warm_up; ++round) {
    if (round < count) {
      actions.push_back(forwards[round]);
    }
    if (round >= warm_up) {
      actions.push_back(backwards[round - warm_up]);
    }
  }
  return actions;
}

std::vector<Action> one_stage(const Pipeline& pipeline, int stage, int warm_up) {
  std::vector<Action> forwards;
  std::vector<Action> backwards;
  for (int micro_batch = 0; micro_batch < pipeline.micro_batches; ++micro_batch) {
    forwards.push_back({stage, ActionKind::forward, micro_batch});
    backwards.push_back({stage, ActionKind::backward, micro_batch});
  }
  return alternate(forwards, backwards, warm_up);
}

std::vector<Action> sequential(const Pipeline& pipeline, int device) {
  return one_stage(pipeline, device, 0);
}

std::vector<Action> gpipe(const Pipeline& pipeline, int device) {
  return one_stage(pipeline, device, pipeline.micro_batches);
}

std::vector<Action> one_f_one_b(const Pipeline& pipeline, int device) {
  return one_stage(pipeline, device, pipeline.devices - 1 - device);
}

/// Micro-batches pass the chunks in waves. A wave smaller than the number of devices would leave
/// them idle between chunks, so a remainder is spread over the waves instead of forming its own.
std::vector<Action> interleaved(const Pipeline& pipeline, int device) {
  const auto [devices, micro_batches, chunks] = pipeline;
  if (chunks == 1) {
    return one_f_one_b(pipeline, device);
  }
  const int waves = std::max(micro_batches / devices, 1);
  std::vector<Action> forwards;
  std::vector<Action> backwards;
  for (int wave = 0, first = 0; wave < waves; ++wave) {
    const int end = first + micro_batches / waves + (wave < micro_batches % waves ? 1 : 0);
    for (int chunk = 0; chunk < chunks; ++chunk) {
      for (int micro_batch = first; micro_batch < end; ++micro_batch) {
        forwards.push_back({chunk * devices + device, ActionKind::forward, micro_batch});
        backwards.push_back(
            {(chunks - 1 - chunk) * devices + device, ActionKind::backward, micro_batch});
      }
    }
    first = end;
  }
  const int largest_wave = (micro_batches + waves - 1) / waves;
  return alternate(forwards, backwards, 2 * (devices - 1 - device) + (chunks - 1) * largest_wave);
}

std::vector<Action> zb_h1(const Pipeline& pipeline, int device) {
  std::vector<Action> actions;
  int next_weights = 0;
  for (const Action& action : one_f_one_b(pipeline, device)) {
    if (action.kind == ActionKind::forward) {
      actions.push_back(action);
      continue;
    }
    actions.push_back({device, ActionKind::input_gradient, action.micro_batch});
    if (action.micro_batch >= device) {
      actions.push_back({device, ActionKind::weight_gradient, next_weights++});
    }
  }
  while (next_weights < pipeline.micro_batches) {
    actions.push_back({device, ActionKind::weight_gradient, next_weights++});
  }
  return actions;
}

/// The model runs down the devices and back up. The pattern needs 2p - 1 micro-batches to fill;
/// with fewer, the others' actions are left out, which cannot bring a deadlock about.
std::vector<Action> zb_v(const Pipeline& pipeline, int device) {
  const int devices = pipeline.devices;
  const int up = 2 * devices - 1 - device;
  // The next action of each pass.
  Action down_f{device, ActionKind::forward};
  Action down_i{device, ActionKind::input_gradient};
  Action down_w{device, ActionKind::weight_gradient};
  Action up_f{up, ActionKind::forward};
  Action up_i{up, ActionKind::input_gradient};
  Action up_w{up, ActionKind::weight_gradient};
  std::vector<Action> actions;
  const auto repeat = [&](int times, std::initializer_list<Action*> passes) {
    for (int time = 0; time < times; ++time) {
      for (Action* next : passes) {
        if (next->micro_batch < pipeline.micro_batches) {
          actions.push_back(*next);
          ++next->micro_batch;
        }
      }
    }
  };
  const int to_turn = devices - device;
  repeat(2 * to_turn - 1, {&down_f});
  repeat(device, {&up_f, &down_f});
  repeat(to_turn, {&up_f, &up_i, &up_w});
  // Each W precedes its stage's next F, so the two stages together need no more than 2p slots.
  repeat(std::max(pipeline.micro_batches, 2 * devices - 1) - devices,
         {&down_i, &down_w, &down_f, &up_f, &up_i, &up_w});
  repeat(device, {&down_i, &up_i});
  repeat(to_turn, {&down_i, &down_w});
  repeat(device, {&up_w});
  repeat(device, {&down_w});
  return actions;
}

/// Where the search starts, and what a plan without any times gets.
std::vector<Action> before_search(const Pipeline& pipeline, int device) {
  return pipeline.chunks == 1 ? zb_h1(pipeline, device) : zb_v(pipeline, device);
}

struct BuiltIn {
  std::string_view name;
  std::vector<Action> (*actions)(const Pipeline&, int device);
  int chunks = 1;
  bool takes_chunks = false;
  /// Its place in the order in which the planner tries schedules, or 0 if it is never tried. Of two
  /// that are equally fast, the earlier one is chosen.
  int auto_order = 0;
  int other_chunks = 0;  ///< One more number that it takes.

  [[nodiscard]] bool accepts(int asked_chunks) const {
    return asked_chunks == 0 || asked_chunks == chunks || asked_chunks == other_chunks ||
           takes_chunks;
  }
};

constexpr std::array kBuiltIns{
    BuiltIn{.name = "sequential", .actions = sequential, .auto_order = 5},
    BuiltIn{.name = "gpipe", .actions = gpipe},
    BuiltIn{.name = "1f1b", .actions = one_f_one_b, .auto_order = 1},
    BuiltIn{.name = "interleaved",
            .actions = interleaved,
            .chunks = 2,
            .takes_chunks = true,
            .auto_order = 3},
    BuiltIn{.name = "zb-h1", .actions = zb_h1, .auto_order = 2},
    BuiltIn{.name = "zb-v", .actions = zb_v, .chunks = 2, .auto_order = 4},
    BuiltIn{.name = "search", .actions = before_search, .auto_order = 6, .other_chunks = 2},
};

const BuiltIn& built_in(const std::string& name) {
  for (const BuiltIn& entry : kBuiltIns) {
    if (entry.name == name) {
      return entry;
    }
  }
  support::fail("there is no schedule '{}'; choose one of {}", name,
                support::join(schedule_names()));
}

}  // namespace

int chunks_of(const std::string& name, int chunks) {
  const BuiltIn& entry = built_in(name);
  if (!entry.accepts(chunks)) {
    support::fail(
        "the schedule '{}' fixes the chunks on each device at {}, but {} were asked for; leave "
        "that option out, or use 'interleaved'",
        name, entry.chunks, chunks);
  }
  return chunks == 0 ? entry.chunks : chunks;
}

std::vector<std::string> auto_schedules(int chunks) {
  std::vector<std::string> names;
  for (int order = 1; order <= std::ssize(kBuiltIns); ++order) {
    for (const BuiltIn& entry : kBuiltIns) {
      if (entry.auto_order == order && entry.accepts(chunks)) {
        names.emplace_back(entry.name);
      }
    }
  }
  return names;
}

Schedule make_schedule(const std::string& name, int devices, int micro_batches, int chunks) {
  const Pipeline pipeline{devices, micro_batches, chunks_of(name, chunks)};
  Schedule schedule{.stages = devices * pipeline.chunks, .micro_batches = micro_batches};
  for (int device = 0; device < devices; ++device) {
    schedule.devices.push_back(built_in(name).actions(pipeline, device));
  }
  return schedule;
}

}  // namespace millrace::planning

namespace millrace {

std::vector<ScheduleInfo> built_in_schedules() {
  std::vector<ScheduleInfo> schedules;
  schedules.reserve(planning::kBuiltIns.size());
  for (const planning::BuiltIn& entry : planning::kBuiltIns) {
    schedules.push_back({std::string(entry.name), entry.chunks, entry.takes_chunks});
  }
  return schedules;
}

std::vector<std::string> schedule_names() {
  std::vector<std::string> names;
  names.reserve(planning::kBuiltIns.size());
  for (const planning::BuiltIn& entry : planning::kBuiltIns) {
    names.emplace_back(entry.name);
  }
  return names;
}

std::string to_string(const Action& action) {
  constexpr std::string_view kLetters = "FBIW?";
  const std::size_t kind = std::min(static_cast<std::size_t>(action.kind), kLetters.size() - 1);
  return fmt::format("{}{}{}", action.stage, kLetters[kind], action.micro_batch);
}

std::vector<int> Schedule::placement() const {
  std::vector<int> device_of(std::max(stages, 0), 0);
  for (std::size_t device = 0; device < devices.size(); ++device) {
    for (const Action& action : devices[device]) {
      if (action.stage < 0 || action.stage >= stages) {
        support::fail("{} is outside the schedule's {} stages, which count from 0",
                      to_string(action), stages);
      }
      device_of[action.stage] = static_cast<int>(device);
    }
  }
  return device_of;
}

}  // namespace millrace
