#pragma once

// What the user typed, before any default that depends on files or hardware is filled in.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <millrace/checkpoint.hpp>
#include <millrace/data.hpp>
#include <millrace/model.hpp>
#include <millrace/planner.hpp>
#include <millrace/processes.hpp>
#include <millrace/tensor.hpp>

namespace millrace::cli {

inline constexpr const char* kSyntheticData = "synthetic";
inline constexpr const char* kAuto = "auto";

/// What the flags or a weights file say about a model.
struct ModelFacts {
  std::string name;
  std::optional<Size2d> image_size;
  std::optional<std::int64_t> channels;
  std::optional<std::int64_t> classes;
  std::vector<std::int64_t> widths;
  std::vector<float> mean;
  std::vector<float> deviation;
  std::optional<double> crop_fraction;
  std::optional<Interpolation> interpolation;
  std::vector<std::string> class_names;  ///< Of its first outputs.
};

/// Each flag's values in order. A switch has "true", or "false" if it was given as `--flag=false`.
using FlagValues = std::map<std::string, std::vector<std::string>>;

/// The checkpoint of `--resume`, and what the flags of its run came to.
struct Resumption {
  CheckpointInfo checkpoint;
  std::int64_t data_rows = 0;
  std::string data_fingerprint;  ///< Empty if the checkpoint has none.
  std::optional<double> lowest_loss;
  std::string precision;
  int threads = 0;   ///< Of the first device; 0 for a GPU.
  int replicas = 1;  ///< In all processes.
  std::int64_t batch = 1;
  int micro_batches = 1;
  std::int64_t micro_batch_size = 0;
  bool keeps_micro_batches = false;  ///< No flag asks for others.
};

struct Request {
  FlagValues flags;  ///< As typed, and on resuming with those of the checkpoint.

  ModelFacts model;
  std::string loss = "cross-entropy";
  std::string weights;
  bool replace_classifier = false;
  std::uint64_t seed = 0;

  std::string data;
  std::string class_names_file;
  bool augment = false;
  bool no_flip = false;
  bool no_shuffle = false;
  bool skip_unreadable = false;
  std::optional<int> workers;

  std::string devices;
  int threads = 0;
  bool pin_threads = false;
  bool no_peer_access = false;
  std::optional<Precision> precision;
  bool no_graphs = false;
  bool autotune = false;
  std::int64_t workspace_bytes = 0;

  int stages = 0;
  std::vector<std::string> split_before;
  int replicas = 0;
  std::int64_t batch = 32;
  int micro_batches = 0;
  std::int64_t micro_batch_size = 0;
  bool choose_micro_batches = false;
  std::string schedule = "1f1b";  ///< A name, kAuto, or the path of `custom_schedule`.
  std::optional<Schedule> custom_schedule;
  int chunks = 0;
  bool recompute = false;
  bool shard_optimizer = false;
  std::int64_t memory_limit = 0;

  std::string profile;
  std::string save_profile;
  bool no_predict = false;
  std::string gpu;
  std::vector<PassCosts> costs;
  std::optional<Link> link;
  std::optional<Link> network;
  int devices_per_host = 8;

  std::vector<std::int64_t> micro_batch_sizes;
  std::vector<std::string> schedules;
  std::vector<std::int64_t> stage_counts;

  int ensemble = 0;  ///< Its members, or 0 for a single model.
  std::vector<std::int64_t> replica_counts;
  double duration = 0;
  bool no_measure = false;

  std::string optimizer = "adam";
  double lr = 1e-3;
  std::string lr_schedule = "constant";
  double momentum = 0;
  std::optional<double> weight_decay;
  double clip_grad_norm = 0;
  std::vector<std::string> freeze;

  std::optional<std::int64_t> steps;
  std::optional<std::int64_t> epochs;
  std::optional<std::int64_t> warmup;

  std::string checkpoint;
  std::int64_t checkpoint_every = 0;
  std::string resume;
  std::optional<Resumption> resumed;
  std::string log;
  std::int64_t eval_every = 0;

  std::string save;
  std::string save_outputs;
  std::string save_schedule;
  std::string trace;
  int trace_steps = 5;
  std::string report;
  std::string csv;
  bool list_cuts = false;
  bool json = false;

  bool simulated_gpus = false;  ///< What the program was linked with.
  Processes processes;          ///< What it was started with.
  double timeout = ProcessOptions().timeout_seconds;
};

}  // namespace millrace::cli
