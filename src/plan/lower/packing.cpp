#include <algorithm>
#include <map>

#include "plan/lower/code.hpp"

namespace millrace::planning {
namespace {

/// From the instruction that writes a buffer to the last that reads it, counted across phases.
struct Life {
  int buffer = 0;
  int first = kNone;
  int last = kNone;
  bool within_one_phase = true;
  std::int64_t bytes = 0;
  std::int64_t offset = 0;
};

std::vector<Life> find_lives(const StageCode& code, std::int64_t rows) {
  std::vector<Life> lives(code.buffers.size());
  int time = 0;
  for (const std::vector<Instruction>& instructions : code.phases) {
    const int phase_start = time;
    std::vector<int> read_beside;
    for (const Instruction& instruction : instructions) {
      if (instruction.branches()) {
        read_beside = instruction.reads();
      }
      for (const std::vector<int>& buffers :
           {instruction.reads(), instruction.writes(), read_beside}) {
        for (const int buffer : buffers) {
          Life& life = lives[buffer];
          life.first = life.first == kNone ? time : life.first;
          life.last = time;
          life.within_one_phase = life.first >= phase_start;
        }
      }
      ++time;
    }
  }
  for (std::size_t buffer = 0; buffer < lives.size(); ++buffer) {
    lives[buffer].buffer = static_cast<int>(buffer);
    lives[buffer].bytes = core::round_up(code.buffers[buffer].bytes(rows), core::kAlignment);
  }
  return lives;
}

/// Largest first, each at the lowest offset that is free for all its life. Returns the end.
std::int64_t place(std::vector<Life> lives, std::int64_t base, StageCode& code) {
  std::stable_sort(lives.begin(), lives.end(),
                   [](const Life& a, const Life& b) { return a.bytes > b.bytes; });
  std::vector<Life> placed;  // By offset.
  std::int64_t end = base;
  for (Life& life : lives) {
    life.offset = base;
    for (const Life& other : placed) {
      if (other.offset >= life.offset + life.bytes) {
        break;
      }
      if (other.first <= life.last && life.first <= other.last) {
        life.offset = std::max(life.offset, other.offset + other.bytes);
      }
    }
    const auto lower = [](const Life& a, const Life& b) { return a.offset < b.offset; };
    placed.insert(std::upper_bound(placed.begin(), placed.end(), life, lower), life);
    code.buffers[life.buffer].offset = life.offset;
    end = std::max(end, life.offset + life.bytes);
  }
  return end;
}

}  // namespace

void pack_buffers(StageCode& code, std::int64_t rows, int slots, bool recompute) {
  std::map<Region, std::vector<Life>> lives;
  code.packed_offset = 0;
  for (const Life& life : find_lives(code, rows)) {
    Buffer& buffer = code.buffers[life.buffer];
    if (buffer.port) {
      buffer.offset = code.packed_offset;
      code.packed_offset += life.bytes;
      continue;
    }
    if (slots > 1 && life.within_one_phase) {
      buffer.region = Region::scratch;
    } else if (slots > 1 && recompute &&
               life.first >= std::ssize(code.instructions(Phase::forward))) {
      buffer.region = Region::hold;
    }
    lives[buffer.region].push_back(life);
  }
  code.slot_bytes = place(lives[Region::slot], code.packed_offset, code);
  code.hold_bytes = place(lives[Region::hold], 0, code);
  code.scratch_bytes = place(lives[Region::scratch], 0, code);
}

}  // namespace millrace::planning
