#include "cli/data_wait.hpp"

#include <thread>
#include <utility>

#include "cli/ranks.hpp"
#include "cli/text.hpp"

namespace millrace::cli {
namespace {

constexpr double kTolerableWait = 0.05;
// Before both of these, the share is mostly chance.
constexpr double kSecondsBeforeJudging = 2;
constexpr std::size_t kStepsBeforeJudging = 5;

}  // namespace

DataWait::DataWait(const Job& job, Console& console)
    : workers_(worker_count(job)),
      cores_(job.placement.cores),
      warn_(own_warnings(job.request, console)) {}

const Batch& DataWait::next(Loader& loader, const Stepper& stepper) {
  // Waiting costs nothing while the devices still have the step before to work on.
  while (!loader.ready() && !stepper.is_idle()) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  // Every run waits for its first batch, however fast the loader is.
  const bool starved = !loader.ready() && !stepper.log().seconds.empty();
  const Stopwatch wait;
  const Batch& batch = loader.next();
  waited_ += starved ? wait.seconds() : 0;
  judge(stepper.log());
  return batch;
}

void DataWait::judge(const StepLog& log) {
  for (; counted_ < log.seconds.size(); ++counted_) {
    trained_ += log.seconds[counted_];
  }
  if (!warn_ || trained_ < kSecondsBeforeJudging || counted_ < kStepsBeforeJudging ||
      waited_ <= kTolerableWait * trained_) {
    return;
  }
  std::exchange(warn_, {})(fmt::format(
      "the devices wait for data {:.0f}% of the time, with {} on {}; {}, or store the images "
      "smaller or on a faster disk",
      100 * std::min(waited_ / trained_, 1.0), counted(workers_, "worker"), counted(cores_, "core"),
      workers_ + 1 < cores_
          ? "raise --workers"
          : "give the process more cores (mpirun --bind-to none, srun --cpus-per-task)"));
}

}  // namespace millrace::cli
