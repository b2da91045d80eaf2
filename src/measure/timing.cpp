#include <algorithm>

#include <millrace/measure.hpp>

#include "support/statistics.hpp"
#include "support/text.hpp"
#include "train/stepper.hpp"
#include "train/trainer_impl.hpp"

namespace millrace {

double Timing::median() const {
  return support::median(seconds);
}

const Timeline& median_step(const std::vector<Timeline>& steps) {
  std::vector<const Timeline*> sorted;
  sorted.reserve(steps.size());
  for (const Timeline& step : steps) {
    sorted.push_back(&step);
  }
  std::sort(sorted.begin(), sorted.end(),
            [](const Timeline* a, const Timeline* b) { return a->step_seconds < b->step_seconds; });
  return *sorted.at((sorted.size() - 1) / 2);
}

std::vector<Timeline> slowest_timelines(Members members) {
  std::vector<Timeline> slowest;
  double longest = -1;
  for (int member = 0; member < members.size(); ++member) {
    std::vector<Timeline> steps = members[member].timelines();
    double seconds = 0;
    for (Timeline& step : steps) {
      seconds += step.step_seconds;
      step.source += members.ensemble() != nullptr ? fmt::format(", member {}", member) : "";
    }
    if (seconds > longest) {
      longest = seconds;
      slowest = std::move(steps);
    }
  }
  return slowest;
}

std::vector<Timeline> job_timelines(Members members) {
  Trainer::Impl& first = members[0].impl();
  return first.resources.spans_processes() ? first.timelines(first.options.processes)
                                           : slowest_timelines(members);
}

Timing time_steps(Members members, const std::shared_ptr<const Dataset>& data,
                  const TimingOptions& options) {
  if (options.steps < 1 || options.warmup < 0 || options.kept_steps < 1) {
    support::fail("{} steps after a warm-up of {} cannot be timed; time and keep 1 or more",
                  options.steps, options.warmup);
  }
  training::require_same_loading(members, *data, options.loader);
  members[0].impl().options.processes.require_same(
      {{"the steps", fmt::format("{} + {}", options.warmup, options.steps)}});
  // Steps are timed in rounds, so that memory does not grow with their number. The devices run dry
  // between rounds, so an untimed step starts each later one.
  const std::int64_t window = std::min<std::int64_t>(options.steps, options.kept_steps);
  const std::int64_t later_rounds = (options.steps - 1) / window;
  for (int member = 0; member < members.size(); ++member) {
    members[member].impl().trace(static_cast<int>(window));
  }
  Loader loader(data, training::fitted_loader(options.loader, members, Purpose::train,
                                              members[0].impl().options.processes));
  training::Stepper stepper(members, [&](const std::vector<StepResult>& /*results*/) {
    if (options.on_progress) {
      options.on_progress(stepper.progress(options.warmup + options.steps + later_rounds));
    }
  });
  Timing timing;
  for (std::int64_t round = 0; round <= later_rounds; ++round) {
    const std::int64_t timed = round == 0 ? options.steps - later_rounds * window : window;
    for (std::int64_t left = (round == 0 ? options.warmup : 1) + timed; left > 0; --left) {
      stepper.step(loader.next());
    }
    stepper.drain();
    timing.latest = job_timelines(members);
    timing.latest.erase(timing.latest.begin(), timing.latest.end() - timed);
    for (const Timeline& step : timing.latest) {
      timing.seconds.push_back(step.step_seconds);
    }
  }
  return timing;
}

}  // namespace millrace
