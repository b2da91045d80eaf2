#pragma once

// The whole state of a training run in one safetensors file. It does not depend on the cut, the
// schedule, the replicas, the processes or the sharding, so it resumes on any.

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <millrace/data.hpp>
#include <millrace/ensemble.hpp>
#include <millrace/optimizer.hpp>
#include <millrace/tensor.hpp>

namespace millrace {

/// What the caller adds to a checkpoint.
struct CheckpointOptions {
  LoaderPosition position{};  ///< Loader::position(), for Loader::seek.
  /// UTF-8. No key starts with "millrace.checkpoint.".
  std::map<std::string, std::string> metadata{};
  /// Stored as they are, such as the state of the caller's own optimizer or averaged weights.
  TensorMap extra{};
};

/// A checkpoint without the models' tensors. The settings of an ensemble are those of member 0.
struct CheckpointInfo {
  std::int64_t steps = 0;
  int members = 0;  ///< Of an Ensemble; 0 for a Trainer.
  Optimizer optimizer{};
  RateSchedule rate_schedule{};
  double clip_grad_norm = 0;
  std::uint64_t seed = 0;
  LoaderPosition position{};
  std::map<std::string, std::string> metadata{};  ///< The caller's.
  TensorMap extra{};                              ///< The caller's.
};

struct ResumeOptions {
  /// Keeps the trainer's own optimizer settings, rate schedule, clipping norm and seed. Otherwise
  /// the stored ones replace them, and `on_warning` hears of each that differs.
  bool keep_settings = false;
};

/// Replaces `path` atomically. Call it between steps, not while gradients are accumulated. Waits.
/// Throws NumericError if the state is not finite, and Error if the file cannot be written; the
/// earlier file then stays whole, and after the latter training can go on.
/// Joint: rank 0 writes, with its own `options`, and what fails there is thrown in every process.
void save_checkpoint(Members members, const std::string& path,
                     const CheckpointOptions& options = {});

/// Continues from a checkpoint of the same model and kind of optimizer. Waits. Throws DataError,
/// and changes nothing, if the file is damaged, too new or does not fit. Joint: every process reads
/// the file.
CheckpointInfo load_checkpoint(Members members, const std::string& path,
                               const ResumeOptions& options = {});

/// For building the trainer that will load it. Checks the whole file, and throws DataError.
[[nodiscard]] CheckpointInfo read_checkpoint_info(const std::string& path);

struct StoredWeights {
  std::vector<TensorMap> models{};  ///< One, or one for each member of an ensemble's checkpoint.
  std::map<std::string, std::string> metadata{};
};

/// The weights in a safetensors file, in the files of a sharded model's index or folder, or in a
/// checkpoint, without any "module." or "_orig_mod." that starts all their names. `on_warning`
/// hears of tensors that are left out because their type is no DType. Throws DataError.
[[nodiscard]] StoredWeights read_weights(const std::string& path,
                                         const WarningHandler& on_warning = {});

/// The tensors without the prefix, such as "model." or "backbone.", under which they have the
/// model's names. Trainer::set_weights does this by itself. Throws DataError if two prefixes fit.
[[nodiscard]] TensorMap without_prefix(TensorMap tensors, const Model& model,
                                       const WarningHandler& on_warning = {});

}  // namespace millrace
