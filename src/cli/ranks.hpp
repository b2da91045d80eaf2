#pragma once

// What changes when mpirun or srun starts the program several times.

#include "cli/job.hpp"

namespace millrace::cli {

/// Joins the launcher's other processes, if there are any. From then on a lost one ends the
/// program. Ranks above 0 fall silent, and write no file.
void join_ranks(Request& request, Console& console);

/// The rank that an MPI launcher gave this process, if any. It does not touch MPI, which would
/// wait for other ranks even where the launcher's variables were merely inherited.
std::optional<int> launched_rank();

/// Joint. Describes each of the plan's devices, in whichever process it is.
std::vector<std::string> describe_devices(const Job& job);

/// Compares the flags that the library does not see, and has rank 0 print the others' warnings.
void compare_ranks(const Request& request, Console& console);

/// Prints the warnings of every rank, for what the others do not meet.
WarningHandler own_warnings(const Request& request, Console& console);

/// Prints why this process fails, once for the job, and ends the others with the same status.
void report_failure(const Request& request, const std::string& message, int status,
                    Console& console);

}  // namespace millrace::cli
