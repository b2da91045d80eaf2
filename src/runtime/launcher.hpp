#pragma once

#include "runtime/dispatcher.hpp"

namespace millrace::runtime {

/// Launches the commands that run kernels: as graphs where it can, else kernel by kernel.
class Launcher {
 public:
  using Sample = std::pair<planning::SegmentKind, planning::Command>;

  /// Warms up and captures every distinct run. Then it resets the arenas' lasting state
  /// to zeros and the chunk tables, so none of that leaves a trace.
  Launcher(const Machine& machine, Dispatcher dispatcher, bool graphs,
           const WarningHandler& on_warning);

  void launch(planning::SegmentKind segment, std::size_t position);

 private:
  /// Some of a command's steps, with their graph if they can be captured.
  struct Piece {
    planning::Command command;
    std::unique_ptr<core::Graph> graph;
  };
  using Pieces = std::vector<Piece>;

  void reset_state() const;
  void warm_up(const std::vector<Sample>& samples);
  void capture();
  Pieces capture(planning::SegmentKind segment, const planning::Command& command);

  const Machine& machine_;
  Dispatcher dispatcher_;
  std::vector<std::unique_ptr<Pieces>> captured_;
  /// By segment and command. Empty without graphs.
  std::array<std::vector<const Pieces*>, planning::kSegments> pieces_of_;
};

}  // namespace millrace::runtime
