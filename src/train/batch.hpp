#pragma once

// The host's ends of a run: rows going in, and scores coming out.

#include "runtime/executor.hpp"

namespace millrace::training {

/// Looks at the fields that this process reads, and returns their number of rows if there are any.
/// Throws DataError if a field is missing, has the wrong type, shape or
/// number of rows, or does not lie where it says, or if a label on the host is out of range. Fields
/// that the model lacks are ignored.
std::optional<std::int64_t> check_batch(const runtime::Resources& resources, const Batch& batch,
                                        bool with_targets);

/// Throws DataError if a label that a checked batch has in GPU memory is out of range. Waits if it
/// has any.
void check_labels_on_gpus(runtime::Executor& executor, const Batch& batch);

/// The host's side of a run that uploads the fields of a checked batch, whose rows start `offset`
/// later than the commands say. Rows past the batch's end are zeros, as are the targets unless
/// `with_targets`. The batch lives until the run has been issued.
runtime::HostIo upload_io(const runtime::Resources& resources, const Batch& batch,
                          std::int64_t offset, bool with_targets);

/// Sums of RowScore over rows and losses.
struct Score {
  double loss = 0;
  std::int64_t correct = 0;
  std::int64_t labels = 0;

  void add(const nn::Network& network, int loss_node, const std::byte* scores, std::int64_t rows);
};

}  // namespace millrace::training
