#include "cli/steps.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace millrace::cli {
namespace {

/// Steps are timed in rounds of this many, so that memory does not grow with their number.
constexpr std::int64_t kStepsInARound = 100;

}  // namespace

double recent_mean(const std::vector<double>& losses) {
  const auto count = std::min<std::ptrdiff_t>(std::ssize(losses), 20);
  return std::accumulate(losses.end() - count, losses.end(), 0.0) / static_cast<double>(count);
}

Stepper::Stepper(Trainer& trainer, Progress& progress)
    : enqueue_([&trainer](const Batch& batch) { return std::vector{trainer.step(batch)}; }),
      behind_(1),
      rows_(trainer.plan().options().batch),
      progress_(progress),
      log_{.members = std::vector<std::vector<double>>(1)} {}

Stepper::Stepper(Ensemble& ensemble, Progress& progress)
    : enqueue_([&ensemble](const Batch& batch) { return ensemble.step(batch); }),
      behind_(kStepsBehind),
      rows_(ensemble.member(0).plan().options().batch),
      progress_(progress),
      log_{.members = std::vector<std::vector<double>>(ensemble.size())} {}

void Stepper::step(const Batch& batch) {
  enqueued_.push_back(enqueue_(batch));
  if (std::ssize(enqueued_) > behind_) {
    record_oldest();
  }
}

void Stepper::drain() {
  while (!enqueued_.empty()) {
    record_oldest();
  }
}

bool Stepper::is_idle() const {
  return enqueued_.empty() || std::all_of(enqueued_.back().begin(), enqueued_.back().end(),
                                          [](const StepResult& result) { return result.ready(); });
}

/// A step ends when its last model's does.
void Stepper::record_oldest() {
  const std::vector<StepResult> ended = std::move(enqueued_.front());
  enqueued_.pop_front();
  double sum = 0;
  for (std::size_t model = 0; model < ended.size(); ++model) {
    sum += log_.members[model].emplace_back(ended[model].loss());
  }
  log_.losses.push_back(sum / static_cast<double>(ended.size()));
  log_.seconds.push_back(std::exchange(since_last_end_, {}).seconds());
  if (on_end_) {
    on_end_(ended, log_.seconds.back());
  }
  progress_.advance(rows_, recent_mean(log_.losses));
}

double Timing::median() const {
  std::vector<double> sorted = seconds;
  std::sort(sorted.begin(), sorted.end());
  return (sorted[(sorted.size() - 1) / 2] + sorted[sorted.size() / 2]) / 2;
}

Timing time_steps(Job& job, std::int64_t warmup, std::int64_t steps, Console& console) {
  const std::int64_t window =
      std::min(steps, std::max<std::int64_t>(kStepsInARound, job.request.trace_steps));
  // The devices run dry between rounds, so an untimed step starts each later one.
  const std::int64_t later_rounds = (steps - 1) / window;
  const std::int64_t all = warmup + steps + later_rounds;
  Trainer trainer = make_trainer(job, all, console, static_cast<int>(window));
  Loader loader(job.workload.data.train, loader_options(job, Purpose::train, console));
  Progress progress(console, "step", all);

  Timing timing;
  for (std::int64_t round = 0; round <= later_rounds; ++round) {
    const std::int64_t timed = round == 0 ? steps - later_rounds * window : window;
    run_steps(trainer, loader, (round == 0 ? warmup : 1) + timed, progress);
    timing.latest = trainer.timelines();
    timing.latest.erase(timing.latest.begin(), timing.latest.end() - timed);
    for (const Timeline& step : timing.latest) {
      timing.seconds.push_back(step.step_seconds);
    }
  }
  return timing;
}

}  // namespace millrace::cli
