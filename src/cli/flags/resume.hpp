#pragma once

// What a run takes over from the one whose checkpoint it resumes.

#include "cli/job.hpp"

namespace millrace::cli {

/// Under `--resume`, fills in the flags that were not typed from the checkpoint, and names each
/// stored one that is overridden. Throws InvalidArgument.
Request with_resumed_settings(const Request& typed, Console& console);

/// Batch norm and the order of sums follow the micro-batches, so a new cut must not change them, as
/// its default would. On other replicas they keep their size as nearly as they can.
void keep_micro_batches(const Request& request, PlanOptions& options);

/// Says what has changed since the earlier run, although no flag did.
void announce_changes(const Job& job, Console& console);

}  // namespace millrace::cli
