#pragma once

// What changes when mpirun or srun starts the program several times.

#include <optional>

#include "cli/command.hpp"
#include "cli/job.hpp"

namespace millrace::cli {

FlagGroup process_flags(Request& request);

/// Joins the launcher's other processes, if there are any. From then on a lost one ends the
/// program. Ranks above 0 fall silent, and their request names no outputs but the checkpoint,
/// which all help to save.
void join_ranks(Request& request, Console& console);

/// What this process has to do, if anything. Rank 0 does alone what does not span processes.
std::optional<Request> own_part(const Command& command, const Request& request, Console& console);

/// Rank 0 may have planned from measurements, which would come out otherwise on each rank. It calls
/// the first, and the others call the second in place of planning.
void lead_ranks(const Job& job);
Job follow_rank_zero(const Setup& setup);

/// Compares what the Trainer does not see, and has rank 0 print the warnings of the others.
void compare_ranks(const Job& job, std::int64_t steps, Console& console);

/// Prints why this process fails, once for the job, and ends the others with the same status.
void report_failure(const Request& request, const std::string& message, int status,
                    Console& console);

}  // namespace millrace::cli
