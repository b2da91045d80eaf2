#include "train/data_wait.hpp"

#include <thread>
#include <utility>

#include "support/text.hpp"

namespace millrace::training {
namespace {

constexpr double kTolerableWait = 0.05;
// Before both of these, the share is mostly chance.
constexpr double kSecondsBeforeJudging = 2;
constexpr std::size_t kStepsBeforeJudging = 5;

}  // namespace

DataWait::DataWait(const LoaderOptions& options, int cores)
    : workers_(options.workers > 0 ? options.workers : options.devices.value().spare_cores()),
      cores_(cores),
      warn_(options.on_warning) {}

const Batch& DataWait::next(Loader& loader, const Stepper& stepper) {
  // Waiting costs nothing while the devices still have the step before to work on.
  while (!loader.ready() && !stepper.is_idle()) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  // Every run waits for its first batch, however fast the loader is.
  const bool starved = !loader.ready() && !stepper.history().losses.empty();
  const support::Stopwatch wait;
  const Batch& batch = loader.next();
  waited_ += starved ? wait.seconds() : 0;
  judge(stepper.history().step_seconds);
  return batch;
}

void DataWait::judge(const std::vector<double>& step_seconds) {
  for (; counted_ < step_seconds.size(); ++counted_) {
    trained_ += step_seconds[counted_];
  }
  if (!warn_ || trained_ < kSecondsBeforeJudging || counted_ < kStepsBeforeJudging ||
      waited_ <= kTolerableWait * trained_) {
    return;
  }
  std::exchange(warn_, {})(fmt::format(
      "the devices wait for data {:.0f}% of the time, with {} on {}; {}, or store the images "
      "smaller or on a faster disk",
      100 * std::min(waited_ / trained_, 1.0), support::counted(workers_, "worker"),
      support::counted(cores_, "core"),
      workers_ + 1 < cores_
          ? "raise --workers"
          : "give the process more cores (mpirun --bind-to none, srun --cpus-per-task)"));
}

}  // namespace millrace::training
