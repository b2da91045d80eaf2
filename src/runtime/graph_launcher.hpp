#pragma once

#include "runtime/eager_launcher.hpp"

namespace millrace::runtime {

/// Launches the commands that run kernels: as graphs where it can, else kernel by kernel.
class GraphLauncher {
 public:
  using Sample = std::pair<planning::SegmentKind, planning::Command>;

  /// Warms up and captures every distinct run. Then it resets the arenas' lasting state
  /// to zeros and the slice tables, so none of that leaves a trace.
  GraphLauncher(const Resources& resources, EagerLauncher eager, bool graphs,
                const WarningHandler& on_warning);

  void launch(planning::SegmentKind segment, std::size_t position);

 private:
  /// Some of a command's instructions, with their graph if they can be captured.
  struct Piece {
    planning::Command command;
    std::unique_ptr<core::Graph> graph;
  };
  using Pieces = std::vector<Piece>;

  void reset_state() const;
  void warm_up(const std::vector<Sample>& samples);
  void capture();
  Pieces capture(planning::SegmentKind segment, const planning::Command& command);

  const Resources& resources_;
  EagerLauncher eager_;
  std::vector<std::unique_ptr<Pieces>> captured_;
  /// By segment and command. Empty without graphs.
  std::array<std::vector<const Pieces*>, planning::kSegments> pieces_of_;
};

}  // namespace millrace::runtime
