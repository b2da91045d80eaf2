#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "plan/verify/verify.hpp"
#include "support/text.hpp"

namespace millrace::planning {
namespace {

/// Plays a stage's instructions, and tracks which buffers still hold what was written to them.
class Occupancy {
 public:
  Occupancy(const Program& program, SegmentKind kind, int stage)
      : program_(program),
        kind_(kind),
        stage_(stage),
        code_(program.code(kind, stage)),
        intact_(code_.buffers.size(), false) {}

  void play() {
    for (std::size_t buffer = 0; buffer < intact_.size(); ++buffer) {
      if (code_.buffers[buffer].port) {
        write(static_cast<int>(buffer));
      }
    }
    for (const std::vector<Instruction>& instructions : code_.phases) {
      const Instruction* beside = nullptr;
      for (const Instruction& instruction : instructions) {
        play(instruction);
        beside = instruction.branches() ? &instruction : beside;
        if (beside != nullptr) {
          play(*beside);  // It may still be reading.
        }
      }
      // Between two phases other micro-batches use the scratch area.
      for (std::size_t buffer = 0; buffer < intact_.size(); ++buffer) {
        intact_[buffer] = intact_[buffer] && code_.buffers[buffer].region != Region::scratch;
      }
    }
    for (std::size_t buffer = 0; buffer < intact_.size(); ++buffer) {
      if (code_.buffers[buffer].port && !intact_[buffer]) {
        refuse("a copy");
      }
    }
  }

 private:
  void play(const Instruction& instruction) {
    const std::vector<int> written = instruction.writes();
    for (const int buffer : written) {
      write(buffer);
    }
    for (const std::vector<int>& operands : {instruction.reads(), written}) {
      if (!std::all_of(operands.begin(), operands.end(), [&](int b) { return intact_[b]; })) {
        refuse("'" + program_.network.nodes[instruction.node].name + "'");
      }
    }
  }

  void write(int buffer) {
    const std::int64_t begin = program_.address(kind_, stage_, {}, buffer);
    const std::int64_t end = begin + code_.buffers[buffer].bytes(program_.largest_rows());
    auto other = by_end_.upper_bound(begin);
    while (other != by_end_.end() && other->second.first < end) {
      intact_[other->second.second] = false;
      other = by_end_.erase(other);
    }
    by_end_[end] = {begin, buffer};
    intact_[buffer] = begin % core::kAlignment == 0;
  }

  [[noreturn]] void refuse(const std::string& user) const {
    reject(program_, kind_,
           {.stream = stream_of(program_.device_of(0, stage_), Lane::compute),
            .stage = stage_,
            .micro_batch = 0},
           fmt::format("gives {} a tensor that is misaligned, unwritten or overwritten", user));
  }

  const Program& program_;
  SegmentKind kind_;
  int stage_;
  const StageCode& code_;
  std::vector<bool> intact_;
  std::map<std::int64_t, std::pair<std::int64_t, int>> by_end_;  ///< To its begin and buffer.
};

bool covers(const std::vector<Range>& ranges, std::int64_t begin, std::int64_t bytes) {
  return std::any_of(ranges.begin(), ranges.end(), [&](const Range& range) {
    return range.begin <= begin && begin + bytes <= range.end;
  });
}

/// The buffers that a run of instructions uses, each with whether it is written.
using Operands = std::map<int, bool>;

Operands operands_of(const StageCode& code, const Command& command) {
  Operands operands;
  for (int index = command.first_instruction; index < command.end_instruction; ++index) {
    const Instruction& instruction = code.instructions(command.phase).at(index);
    for (const int buffer : instruction.reads()) {
      operands.try_emplace(buffer, false);
    }
    for (const int buffer : instruction.writes()) {
      operands[buffer] = true;
    }
  }
  return operands;
}

void check_declared_ranges(const Program& program, SegmentKind kind) {
  std::map<std::tuple<int, Phase, int, int>, Operands> runs;
  for (const Command& command : program.segment(kind).commands) {
    if (command.kind != CommandKind::compute) {
      continue;
    }
    const StageCode& code = program.code(kind, command.stage);
    const auto [run, fresh] = runs.try_emplace(
        {command.stage, command.phase, command.first_instruction, command.end_instruction});
    if (fresh) {
      run->second = operands_of(code, command);
    }
    for (const auto& [buffer, written] : run->second) {
      const std::int64_t begin = program.address(kind, command.stage, command.slot_pair, buffer);
      const std::int64_t bytes = code.buffers[buffer].bytes(command.rows.count);
      if (!covers(command.writes, begin, bytes) &&
          (written || !covers(command.reads, begin, bytes))) {
        reject(program, kind, command, "uses a tensor outside the ranges that it declares");
      }
    }
  }
}

/// Between the halves of a pass, its device must all-gather their table, and compute nothing else.
void check_halves(const Program& program, SegmentKind kind) {
  struct Open {
    const Command* command = nullptr;  ///< It ended with a first half.
    bool gathered = false;
  };
  std::vector<Open> by_device(program.device_count());
  for (const Command& command : program.segment(kind).commands) {
    Open& open = by_device[command.device()];
    if (command.payload == Payload::piece_sums) {
      const Command* writer = open.command;
      const int table =
          writer == nullptr ? kNone : program.instructions(kind, *writer).back().table;
      open.gathered =
          table != kNone &&
          command.writes[0].begin ==
              program.address(kind, writer->stage, writer->slot_pair, table) &&
          command.writes[0].bytes() == program.code(kind, writer->stage).buffers[table].fixed_bytes;
    }
    for (const Instruction& instruction : program.instructions(kind, command)) {
      const bool resumes = open.gathered && open.command->stage == command.stage &&
                           open.command->micro_batch == command.micro_batch &&
                           &program.instructions(kind, *open.command).back() + 1 == &instruction;
      if (instruction.half == core::Half::second ? !resumes : open.command != nullptr) {
        reject(program, kind, command, "goes on without the other replicas' statistics");
      }
      open = {instruction.half == core::Half::first ? &command : nullptr};
    }
  }
}

}  // namespace

void verify_code(const Program& program) {
  for (int stage = 0; stage < program.graph.stages(); ++stage) {
    Occupancy(program, SegmentKind::evaluate, stage).play();
    if (!program.training.empty()) {
      Occupancy(program, SegmentKind::forward_backward, stage).play();
    }
  }
  for (int segment = 0; segment < kSegments; ++segment) {
    check_declared_ranges(program, static_cast<SegmentKind>(segment));
    if (program.shares_runs()) {
      check_halves(program, static_cast<SegmentKind>(segment));
    }
  }
}

}  // namespace millrace::planning
