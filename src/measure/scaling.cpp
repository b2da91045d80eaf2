#include <chrono>
#include <cmath>
#include <set>

#include <millrace/scaling.hpp>

#include "measure/scaling_account.hpp"
#include "measure/scaling_diagnosis.hpp"
#include "support/text.hpp"

namespace millrace {
namespace {

/// Reading timelines drains the devices, so it happens only after this many steps.
constexpr int kWindowSteps = 200;

void require_length(const ScalingOptions& options) {
  if (options.steps < 2) {
    support::fail("the noise cannot be told from fewer than 2 steps; time 2 or more");
  }
  if (options.warmup < 0 || !std::isfinite(options.seconds) || options.seconds < 0) {
    support::fail("a warm-up of {} steps and a run of {} seconds cannot be made; use 0 or more",
                  options.warmup, options.seconds);
  }
}

/// By ascending replicas. All are planned before the first is timed, so a refusal comes early.
std::vector<Plan> plans_to_measure(const Model& model, int devices, std::int64_t rows,
                                   const ScalingOptions& options) {
  PlanOptions own = options.plan;
  own.replicas = 1;
  std::vector<Plan> plans{plan(model, own)};
  const int width = plans[0].device_count();
  std::set<int> counts(options.replica_counts.begin(), options.replica_counts.end());
  for (int count = 2; options.replica_counts.empty() && count <= devices / width; ++count) {
    counts.insert(count);
  }
  counts.insert(1);
  for (const int count : counts) {
    if (count < 1 || count > devices / width) {
      support::fail(
          "{} replicas cannot be measured: each takes {} of the {} devices; ask for 1 to {}", count,
          width, devices, devices / width);
    }
    if (options.plan.batch > rows / count) {
      support::fail<DataError>(
          "the data has {} rows, too few to give {} replicas {} each; use a smaller batch", rows,
          count, options.plan.batch);
    }
    if (count > 1) {
      own.replicas = count;
      own.batch = options.plan.batch * count;
      plans.push_back(plan(model, own));
    }
  }
  return plans;
}

/// Trains one plan, and accounts for its steps a window at a time.
class ScalingTrial {
 public:
  ScalingTrial(const Plan& plan, const Devices& devices, const std::shared_ptr<const Dataset>& data,
               const ScalingOptions& options)
      : options_(options),
        devices_(devices),
        replicas_(plan.options().replicas),
        trainer_(plan, devices, options.optimizer, traced(options.trainer)),
        loader_(data, for_plan(options.loader, plan)),
        account_(names_of(devices), replicas_, plan.options().shard_optimizer) {}

  ScalingRun measure() {
    while (trainer_.steps() < options_.warmup) {
      step();
    }
    GpuMonitor monitor(devices_);
    while (!long_enough(account_.steps(), seconds_)) {
      measure_window();
    }
    const std::vector<GpuReadings> readings = monitor.stop();
    ScalingRun run = account_.run();
    for (std::size_t device = 0; device < readings.size(); ++device) {
      run.devices[device].readings = readings[device];
    }
    return run;
  }

 private:
  static TrainerOptions traced(TrainerOptions options) {
    options.traced_steps = kWindowSteps;
    return options;
  }

  static LoaderOptions for_plan(LoaderOptions options, const Plan& plan) {
    options.batch = plan.options().batch;
    options.purpose = Purpose::train;
    options.shard = {};
    return options;
  }

  static std::vector<std::string> names_of(const Devices& devices) {
    std::vector<std::string> names;
    names.reserve(devices.size());
    for (int entry = 0; entry < devices.size(); ++entry) {
      names.push_back(devices.info(entry).name);
    }
    return names;
  }

  [[nodiscard]] bool long_enough(std::int64_t steps, double seconds) const {
    return steps >= options_.steps && seconds >= options_.seconds;
  }

  void step() {
    if (options_.on_step) {
      options_.on_step(replicas_);
    }
    trainer_.step(loader_.next());
  }

  // During a pause the loader gets ahead, which would hide that it is slow; so it starts afresh.
  // The first step after that holds the pause, and is not counted.
  void measure_window() {
    trainer_.synchronize();
    loader_.seek(loader_.position());
    step();
    const std::int64_t uncounted = trainer_.steps();
    const auto start = std::chrono::steady_clock::now();
    for (int steps = 1; steps <= kWindowSteps; ++steps) {
      step();
      const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
      if (long_enough(account_.steps() + steps, seconds_ + elapsed.count())) {
        break;
      }
    }
    for (const Timeline& timeline : trainer_.timelines()) {
      if (timeline.step > uncounted) {
        account_.add(timeline, (timeline.step - 1) % loader_.batches_per_epoch() == 0);
      }
    }
    seconds_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  const ScalingOptions& options_;
  Devices devices_;
  int replicas_;
  Trainer trainer_;
  Loader loader_;
  measuring::ScalingAccount account_;
  double seconds_ = 0;  ///< Of the windows so far, on the host's clock.
};

}  // namespace

Scaling measure_scaling(const Model& model, const Devices& devices,
                        const std::shared_ptr<const Dataset>& data, const ScalingOptions& options) {
  if (!data) {
    support::fail("scaling cannot be measured without data; give a data set");
  }
  if (options.trainer.processes.size() > 1) {
    support::fail("scaling is measured within one process; leave TrainerOptions::processes unset");
  }
  require_length(options);
  Scaling scaling;
  for (const Plan& planned : plans_to_measure(model, devices.size(), data->rows(), options)) {
    scaling.runs.push_back(
        ScalingTrial(planned, devices.slice(0, planned.device_count()), data, options).measure());
    measuring::compare_with_one(scaling.runs.front(), scaling.runs.back());
  }
  scaling.findings = measuring::diagnose_scaling(scaling.runs.front(), scaling.runs.back());
  return scaling;
}

}  // namespace millrace
