#pragma once

// From a request to a plan and its trainers, by the calls of the library that all commands share.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/console.hpp"
#include "cli/flags/request.hpp"

namespace millrace::cli {

enum class Task : std::uint8_t { train, evaluate, bench, plan };

/// All that comes before a plan. The request's options have their handlers, and are ready for use.
struct Setup {
  Request request;
  Task task;
  Optimizer optimizer;
  std::optional<Profile> profile;
  Classifier classifier;
  Placement placement;
};

struct Job : Setup, ChosenPlan {};

/// The request's, with the handlers that the program gives.
DeviceOptions device_options(const Request& request, Console& console);

/// Reads the files and opens the devices. Synthetic data fills whole batches of `replicas` times
/// the request's. Throws InvalidArgument for whatever does not fit.
Setup prepare_setup(Request request, Task task, Console& console, int replicas = 1);
/// Also chooses the plan, after a profile if the task or the request calls for one.
Job prepare_job(const Request& request, Task task, Console& console);

/// The profile of `--profile` or `--gpu`, if any.
std::optional<Profile> named_profile(const Request& request);
/// Measures and, if asked, saves a profile. Where the model does not fit, it throws if the request
/// needs one, and else warns and returns none.
std::optional<Profile> measure_profile(const Setup& setup, std::vector<std::int64_t> rows,
                                       Console& console);
/// Whether the request cannot be met without a profile.
bool needs_profile(const Request& request);

/// Gives a trainer or an ensemble the weights of `--weights`.
void load_weights(const Setup& setup, Members members);

/// The job's one Trainer, or its Ensemble. It takes the job's weights.
class Trainers {
 public:
  Trainers(Job& job, Console& console);
  [[nodiscard]] Members members() {
    return ensemble_ ? Members(*ensemble_) : Members(trainer_.value());
  }

 private:
  std::optional<Trainer> trainer_;
  std::optional<Ensemble> ensemble_;
};

/// Shows the progress, and throws Interrupted after a signal.
ProgressHandler interruptible_progress(Console& console);
/// The command's `defaults` under the flags. It also fits the request's rate schedule to them.
TimingOptions timing_options(Request& request, TimingOptions defaults, Console& console);
void warn_if_shared(const Setup& setup, Console& console);

}  // namespace millrace::cli
