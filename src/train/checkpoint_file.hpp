#pragma once

// The checkpoint format, which docs/reference/file-formats.md specifies.

#include <millrace/checkpoint.hpp>
#include <millrace/safetensors.hpp>

#include "train/training_state.hpp"

namespace millrace::training {

struct CheckpointFile {
  std::vector<TrainingState> models;
  bool ensemble = false;
  CheckpointOptions caller;
  std::string checksum;  ///< Of a file that was read.
};

[[nodiscard]] bool is_checkpoint(const Safetensors& contents);
[[nodiscard]] Safetensors encode_checkpoint(CheckpointFile file);
/// Throws a DataError that names `path` unless `contents` is a whole checkpoint of a known version.
[[nodiscard]] CheckpointFile decode_checkpoint(Safetensors contents, const std::string& path);

/// "lr 0.01 (the trainer had 0.001)" for each setting in which the two differ.
[[nodiscard]] std::vector<std::string> changed_settings(const TrainingState& stored,
                                                        const TrainingState& own);

}  // namespace millrace::training
