#pragma once

#include "runtime/resources.hpp"

namespace millrace::runtime {

/// Turns the commands that run kernels into calls of layers and Ops on real addresses.
class EagerLauncher {
 public:
  EagerLauncher(const Resources& resources, core::OptimizerKind optimizer, int optimizer_states)
      : resources_(resources),
        program_(resources.program()),
        optimizer_(optimizer),
        optimizer_states_(optimizer_states) {}

  /// Whether all the command's layers may run in a graph.
  [[nodiscard]] bool can_capture(planning::SegmentKind segment,
                                 const planning::Command& command) const;
  void enqueue(planning::SegmentKind segment, const planning::Command& command);

 private:
  void enqueue_instruction(planning::SegmentKind segment, const planning::Command& command,
                           const planning::Instruction& instruction);
  void bind_state(const planning::Command& command, const planning::Instruction& instruction);
  void enqueue_update(const planning::Command& command) const;
  void enqueue_refresh(const planning::Command& command) const;

  const Resources& resources_;
  const planning::Program& program_;
  core::OptimizerKind optimizer_;
  int optimizer_states_;
  nn::Pass pass_;  ///< Reused, so that a step allocates nothing.
};

}  // namespace millrace::runtime
