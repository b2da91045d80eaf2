#pragma once

#include "plan/program.hpp"

namespace millrace::planning {

/// Throws Error unless the program is safe to run, with its segments in any succession. It reads
/// the Program alone and shares no logic with the lowering.
void verify(const Program& program);

// The checks that `verify` makes. The other two assume that the first has passed.

/// Ranges lie in their arenas; events are recorded before they are awaited, in the same process;
/// and all parts of a collective or a message are adjacent, alike and on communication streams.
///
/// Such a program cannot deadlock, even if no send is buffered and a GPU runs one communication
/// kernel at a time. Take the first command in the order of issue that has not ended. All that it
/// waits for comes earlier, and so has ended. That holds for its other parts too, so each is at the
/// head of its stream, with no later communication begun on its GPU. Therefore it runs.
void verify_structure(const Program& program);
/// No buffer is read after another took its space, and instructions stay in their command's ranges.
void verify_code(const Program& program);
/// Conflicting accesses are ordered, and each micro-batch reads its own tensors.
void verify_order(const Program& program);

[[noreturn]] void reject(const Program& program, SegmentKind segment, const Command& command,
                         const std::string& fault);

}  // namespace millrace::planning
