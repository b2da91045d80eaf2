#pragma once

// A request with every default filled in. The rules for them are in job.cpp, workload.cpp (the
// model and the data), placement.cpp (the devices) and profiling.cpp, and nowhere else.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <millrace/millrace.hpp>

#include "cli/console.hpp"
#include "cli/request.hpp"

namespace millrace::cli {

enum class Task : std::uint8_t { train, evaluate, bench, plan };

struct Workload {
  std::string model_name;
  models::Options model_options;
  DatasetOptions data_options;
  Splits data;
  std::string fingerprint;           ///< Of the training data, if the task is to train.
  std::optional<TensorMap> weights;  ///< Until a trainer has taken them.
  std::string classifier;            ///< Their last layer.
};

struct Placement {
  int stages = 1;
  int replicas = 1;  ///< In this process.
  Precision precision = Precision::fp32;
  /// None for a plan that names no devices, which may be for a larger machine.
  std::optional<Devices> devices;
  int cores = 1;  ///< That this process may use.
};

/// All that comes before a plan.
struct Setup {
  Request request;
  Task task;
  Workload workload;
  Placement placement;
  Model model;
  Optimizer optimizer;
};

struct Job : Setup {
  Plan plan;
  std::optional<Profile> profile;
  std::optional<Tuning> tuning;  ///< With a profile: how it led to the plan.
};

Workload resolve_workload(const Request& request, Task task, Console& console);
/// `profile` is one that the request names, which then stands for the machine of a plan.
Placement resolve_placement(const Request& request, Task task, const Model& model,
                            const std::optional<Profile>& profile, Console& console);
/// The devices per replica that the request asks for. 0 if it leaves them open.
int stages_of_cut(const Request& request);
/// The stages on each device under a built-in schedule.
int chunks_of(const Request& request);
DeviceOptions device_options(const Request& request, Console& console);
/// The placement's devices, or else as few of this machine's as stand for them.
Devices devices_to_profile(const Request& request, const Placement& placement, Console& console);

std::vector<DeviceInfo> infos_of(const Placement& placement);
std::vector<std::string> device_names(const Placement& placement);
/// Whether entries share a GPU or cores, so that they cannot all work at once.
bool shares_hardware(const Placement& placement);
void warn_if_shared(const Placement& placement, Console& console);

/// The profile of `--profile` or `--gpu`, if any.
std::optional<Profile> named_profile(const Request& request);
/// Measures and, if asked, saves a profile. Where the model does not fit, it throws if the request
/// needs one, and else warns and returns none.
std::optional<Profile> measure_profile(const Setup& setup, std::vector<std::int64_t> rows,
                                       Console& console);
/// Whether the request cannot be met without a profile.
bool needs_profile(const Request& request);

/// What the request says about the pipeline alone.
PlanOptions pipeline_options(const Request& request);
PlanOptions plan_options(const Setup& setup);
TuneOptions tune_options(const Request& request);

/// Reads the files and opens the devices. These three throw InvalidArgument for whatever does not
/// fit.
Setup prepare_setup(const Request& request, Task task, const std::optional<Profile>& profile,
                    Console& console);
/// With a profile, the planner chooses what the request leaves open.
Job plan_job(const Setup& setup, const std::optional<Profile>& profile);
/// Both, with a profile between them if the task or the request calls for one.
Job prepare_job(const Request& request, Task task, Console& console);

/// The bytes of the device that needs the most.
std::int64_t fullest_device(const Plan& plan);

/// `steps` is the length of the learning-rate schedule.
TrainerOptions trainer_options(const Request& request, std::int64_t steps, Console& console);
/// All but a classifier that the request replaces. `path` is for the message if they do not fit.
void give_weights(const Job& job, const TensorMap& weights, const std::string& path,
                  Trainer& trainer);
/// Moves the job's weights into the trainer.
Trainer make_trainer(Job& job, std::int64_t steps, Console& console, int traced_steps = 0);

int worker_count(const Job& job);
LoaderOptions loader_options(const Job& job, Purpose purpose, Console& console);

}  // namespace millrace::cli
