#include "train/stepper.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "runtime/weights.hpp"
#include "train/agreement.hpp"
#include "train/trainer_impl.hpp"

namespace millrace::training {
namespace {

/// One batch's loss is too noisy to follow by eye.
constexpr std::ptrdiff_t kStepsInAMean = 20;

}  // namespace

LoaderOptions fitted_loader(LoaderOptions options, Members members, Purpose purpose,
                            const Processes& processes) {
  const Trainer::Impl& first = members[0].impl();
  options.batch = first.program.options.batch;
  options.purpose = purpose;
  options.shard = shard_of(first.plan, processes);
  options.devices = options.devices.value_or(first.devices);
  options.on_warning = options.on_warning ? options.on_warning : first.options.on_warning;
  return options;
}

Processes start_evaluating(Members members, bool joint) {
  Trainer::Impl& first = members[0].impl();
  if (!first.resources.spans_processes() || (!joint && !first.program.splits_replicas())) {
    return {};
  }
  first.executor.synchronize();
  runtime::share_statistics(first.resources, first.options.processes);
  return first.options.processes;
}

const Batch& next_together(Loader& loader, const Processes& processes) {
  const Batch* batch = nullptr;
  fail_together(processes, 0, [&] { batch = &loader.next(); });
  return *batch;
}

void require_same_loading(Members members, const Dataset& data, const LoaderOptions& options) {
  const Processes& processes = members[0].impl().options.processes;
  processes.require_same_data(data, members[0].impl().resources.local().shard);
  processes.require_same({{"shuffling", options.shuffle ? "on" : "off"},
                          {"the loader's seed", std::to_string(options.seed)},
                          {"skipping unreadable rows", options.skip_unreadable ? "on" : "off"}});
}

Stepper::Stepper(Members members, OnEnd on_end) : members_(members), on_end_(std::move(on_end)) {
  history_.member_losses.resize(members.size());
}

void Stepper::step(const Batch& batch) {
  enqueued_.push_back(members_.step(batch));
  // An ensemble queues two steps behind the running one, so that no member waits for another.
  if (enqueued_.size() > (members_.ensemble() != nullptr ? 2 : 1)) {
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

Progress Stepper::progress(std::int64_t steps, std::int64_t resumed_steps) const {
  const std::vector<double>& losses = history_.losses;
  const std::ptrdiff_t recent = std::min(std::ssize(losses), kStepsInAMean);
  return {.step = resumed_steps + std::ssize(losses),
          .steps = steps,
          .resumed_steps = resumed_steps,
          .rows = std::ssize(losses) * members_[0].plan().options().batch,
          .seconds = since_start_.seconds(),
          .loss = std::accumulate(losses.end() - recent, losses.end(), 0.0) /
                  static_cast<double>(recent)};
}

/// A step ends when its last member's does.
void Stepper::record_oldest() {
  const std::vector<StepResult> ended = std::move(enqueued_.front());
  enqueued_.pop_front();
  double sum = 0;
  for (std::size_t member = 0; member < ended.size(); ++member) {
    sum += history_.member_losses[member].emplace_back(ended[member].loss());
  }
  history_.losses.push_back(sum / static_cast<double>(ended.size()));
  history_.step_seconds.push_back(std::exchange(since_last_end_, {}).seconds());
  on_end_(ended);
}

}  // namespace millrace::training
