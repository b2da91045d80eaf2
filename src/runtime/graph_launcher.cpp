#include "runtime/graph_launcher.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "runtime/weights.hpp"
#include "support/text.hpp"

namespace millrace::runtime {
namespace {

using planning::Command;
using planning::SegmentKind;

/// Commands with equal keys launch the same kernels with the same arguments.
auto run_key(SegmentKind segment, const Command& command) {
  return std::tuple(segment == SegmentKind::evaluate, command.stream, command.kind, command.stage,
                    command.phase, command.slot_pair.slot, command.slot_pair.hold,
                    command.rows.count, command.rows.runs, command.first_instruction,
                    command.end_instruction, command.share,
                    command.kind == planning::CommandKind::norm ? command.writes[0].begin : 0);
}

using RunKey = decltype(run_key({}, {}));

/// One command, in slot 0, for each whole phase at each number of rows and for each other kernel.
std::vector<GraphLauncher::Sample> distinct_phases(const Resources& resources) {
  const planning::Program& program = resources.program();
  std::vector<GraphLauncher::Sample> samples;
  std::set<RunKey> seen;
  for (int index = 0; index < planning::kSegments; ++index) {
    const auto segment = static_cast<SegmentKind>(index);
    for (Command command : program.segment(segment).commands) {
      command.slot_pair = {};
      if (command.kind == planning::CommandKind::compute) {
        command.first_instruction = 0;
        command.end_instruction = static_cast<int>(
            program.code(segment, command.stage).instructions(command.phase).size());
      }
      if (command.runs_kernels() && resources.local().owns(command.device()) &&
          seen.insert(run_key(segment, command)).second) {
        samples.emplace_back(segment, std::move(command));
      }
    }
  }
  // All samples use slot 0, so one size must finish before the next begins. Otherwise a gradient
  // pass would read what a forward pass of another size saved, and that may hold indices.
  std::stable_sort(samples.begin(), samples.end(), [](const auto& a, const auto& b) {
    return a.second.rows.count > b.second.rows.count;
  });
  return samples;
}

}  // namespace

GraphLauncher::GraphLauncher(const Resources& resources, EagerLauncher eager, bool graphs,
                             const WarningHandler& on_warning)
    : resources_(resources), eager_(std::move(eager)) {
  const core::Traits traits = resources.first_device().traits();
  const std::vector<Sample> samples = distinct_phases(resources);
  reset_state();
  if (traits.needs_warm_up) {
    warm_up(samples);
    reset_state();
  }
  if (!graphs || !traits.graphs) {
    return;
  }
  try {
    capture();
  } catch (const DeviceError& error) {
    pieces_of_ = {};
    captured_.clear();
    if (on_warning) {
      on_warning(fmt::format("a CUDA graph could not be captured, so kernels launch one by one: {}",
                             error.what()));
    }
  }
}

void GraphLauncher::reset_state() const {
  const planning::Program& program = resources_.program();
  for (int device = resources_.local().first_device; device < resources_.local().end_device;
       ++device) {
    resources_.zero(device, 0, program.layout_of(device).workspace);
  }
  write_slices(resources_, {});
}

/// A first launch may load code or set up a library, which blocks. That must happen neither in a
/// capture nor while another device waits in a collective.
void GraphLauncher::warm_up(const std::vector<Sample>& samples) {
  const planning::Program& program = resources_.program();
  for (const bool evaluating : {false, true}) {
    for (int device = resources_.local().first_device; device < resources_.local().end_device;
         ++device) {
      const planning::DeviceLayout& layout = program.layout_of(device);
      resources_.zero(device, layout.activations,
                      layout.memory.activations);  // 0 is a valid label.
    }
    for (const auto& [segment, command] : samples) {
      if ((segment == SegmentKind::evaluate) == evaluating) {
        eager_.enqueue(segment, command);
      }
    }
  }
  resources_.synchronize();
}

void GraphLauncher::capture() {
  std::map<RunKey, const Pieces*> by_key;
  for (int index = 0; index < planning::kSegments; ++index) {
    const auto segment = static_cast<SegmentKind>(index);
    for (const Command& command : resources_.program().segment(segment).commands) {
      const Pieces*& pieces = pieces_of_[index].emplace_back();
      if (!command.runs_kernels() || !resources_.local().owns(command.device())) {
        continue;
      }
      const Pieces*& shared = by_key[run_key(segment, command)];
      if (shared == nullptr) {
        shared = captured_.emplace_back(std::make_unique<Pieces>(capture(segment, command))).get();
      }
      pieces = shared;
    }
  }
}

/// One graph, unless a layer cannot be captured: then one for each run of instructions around it.
GraphLauncher::Pieces GraphLauncher::capture(SegmentKind segment, const Command& command) {
  Pieces pieces;
  pieces.push_back({command});
  Command single = command;
  bool before = false;
  for (int index = command.first_instruction; index < command.end_instruction; ++index) {
    single.first_instruction = index;
    single.end_instruction = index + 1;
    const bool capturable = eager_.can_capture(segment, single);
    if (index > command.first_instruction && capturable != before) {
      pieces.back().command.end_instruction = index;
      pieces.push_back({command});
      pieces.back().command.first_instruction = index;
    }
    before = capturable;
  }
  for (Piece& piece : pieces) {
    if (eager_.can_capture(segment, piece.command)) {
      piece.graph = resources_.stream(command.stream).capture([&] {
        eager_.enqueue(segment, piece.command);
      });
    }
  }
  return pieces;
}

void GraphLauncher::launch(SegmentKind segment, std::size_t position) {
  const Command& command = resources_.program().segment(segment).commands[position];
  if (captured_.empty()) {
    eager_.enqueue(segment, command);
    return;
  }
  for (const Piece& piece : *pieces_of_[static_cast<std::size_t>(segment)][position]) {
    if (piece.graph) {
      resources_.stream(command.stream).launch(*piece.graph);
    } else {
      eager_.enqueue(segment, piece.command);
    }
  }
}

}  // namespace millrace::runtime
