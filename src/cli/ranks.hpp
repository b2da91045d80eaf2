#pragma once

// What changes when mpirun or srun starts the program several times.

#include "cli/command.hpp"
#include "cli/job.hpp"

namespace millrace::cli {

FlagGroup process_flags(Request& request);

/// Joins the launcher's other processes, if there are any. From then on a lost one ends the
/// program. Ranks above 0 fall silent, and their request names no outputs but the checkpoint,
/// which all help to save.
void join_ranks(Request& request, Console& console);

/// The rank that an MPI launcher gave this process, or else 0. It does not touch MPI, which would
/// wait for other ranks even where the launcher's variables were merely inherited.
int launched_rank();

/// Rank 0 may have planned from measurements, which would come out otherwise on each rank. It calls
/// the first, and the others call the second in place of planning.
void lead_ranks(const Job& job);
Job follow_rank_zero(const Setup& setup);

/// Compares what the Trainer does not see, and has rank 0 print the warnings of the others.
void compare_ranks(const Job& job, std::int64_t steps, Console& console);

/// Prints the warnings of every rank, for what the others do not meet.
WarningHandler own_warnings(const Request& request, Console& console);

/// Prints why this process fails, once for the job, and ends the others with the same status.
void report_failure(const Request& request, const std::string& message, int status,
                    Console& console);

}  // namespace millrace::cli
