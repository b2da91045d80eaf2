#pragma once

// What the user typed, in the library's own option structs. Defaults that depend on files or on
// hardware are not filled in yet.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <millrace/millrace.hpp>

#include "cli/interrupt.hpp"
#include "support/text.hpp"
#include "support/values.hpp"

namespace millrace::cli {

using support::counted;
using support::fail;
using support::joined;

inline constexpr const char* kAuto = "auto";

/// Each flag's values in order. A switch has "true", or "false" if it was given as `--flag=false`.
using FlagValues = std::map<std::string, std::vector<std::string>>;

/// What the defaults came to in the run whose checkpoint is resumed.
struct EarlierRun {
  std::string precision;
  int threads = 0;  ///< Of the first device; 0 for a GPU.
  int processes = 1;
  int stages = 1;
  int replicas = 1;  ///< In all processes.
  std::int64_t batch = 1;
  int micro_batches = 1;
  std::int64_t micro_batch_size = 0;
  bool keeps_micro_batches = false;  ///< No flag asks for others.
};

struct OptimizerFlags {
  std::string name = "adam";
  double lr = 1e-3;
  double momentum = 0;
  std::optional<double> weight_decay;
};

/// Where the times that the planner works with come from.
struct ProfileFlags {
  std::string path;
  std::string save;
  bool no_predict = false;
  bool afresh = false;
  std::string gpu;
  std::vector<PassCosts> costs;
  std::optional<Link> link;
  double link_scale = 1;
  std::optional<Link> network;
  int devices_per_host = 8;
};

struct OutputFlags {
  std::string save_outputs;
  std::string save_schedule;
  std::string trace;
  int trace_steps = 5;
  std::string report;
  std::string csv;
  std::string onnx;
  std::vector<std::string> compare;
  bool layers = false;
  bool list_cuts = false;
  bool no_measure = false;
  bool json = false;
};

struct Request {
  FlagValues flags;  ///< As typed, and on resuming with those of the checkpoint.

  ClassifierOptions classifier;
  std::string class_names_file;
  PlacementOptions placement;
  PlanOptions plan;  ///< With a schedule from a file, `schedule` is its path.
  std::map<std::string, std::vector<ParameterGroup>> groups;  ///< The plan's, by their flag.
  TuneOptions tune{.on_candidate = stop_if_interrupted};
  ProfileFlags profile;
  OptimizerFlags optimizer;
  TrainerOptions trainer{.suggest_precision = false};  // fp32 is no default here.
  LoaderOptions loader;
  TrainingOptions training;  ///< The commands that time steps take their number from here too.
  std::optional<std::int64_t> warmup;
  SweepOptions sweep;
  ScalingOptions scaling;
  OutputFlags output;

  std::optional<EarlierRun> resumed;
  bool simulated_gpus = false;  ///< What the program was linked with.

  [[nodiscard]] bool states_links() const {
    return profile.link || profile.link_scale != 1 || profile.network;
  }
  [[nodiscard]] const Processes& processes() const { return placement.processes; }
};

}  // namespace millrace::cli
