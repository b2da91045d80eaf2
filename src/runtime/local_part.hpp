#pragma once

#include <vector>

#include <millrace/processes.hpp>

#include "plan/program.hpp"

namespace millrace::runtime {

/// What one process runs of a program: whole replicas, or some devices of one.
struct LocalPart {
  /// One replica's copy of a stage.
  struct Stage {
    int replica = 0;
    int stage = 0;
    int device = 0;
  };

  /// Throws InvalidArgument unless the program is for that many processes.
  LocalPart(const planning::Program& program, const Processes& processes);

  [[nodiscard]] bool owns(int device) const {
    return device >= first_device && device < end_device;
  }
  [[nodiscard]] int replicas() const { return end_replica - first_replica; }
  [[nodiscard]] int devices() const { return end_device - first_device; }
  /// Whether its stages read an input or a target, a derived one included.
  [[nodiscard]] bool reads(const nn::Node& field) const;

  int first_replica = 0;
  int end_replica = 0;
  int first_device = 0;
  int end_device = 0;
  std::vector<Stage> stages;
  std::vector<int> ranks;  ///< For each of the program's devices, the process that has it.
  Shard shard;             ///< It names fields only if a replica spans processes.
};

}  // namespace millrace::runtime
