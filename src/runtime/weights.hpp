#pragma once

// Named tensors to and from the stages' flat buffers. Nothing else may be enqueued meanwhile.

#include <functional>

#include "runtime/resources.hpp"

namespace millrace::runtime {

/// Picks one of a stage's flat buffers that are laid out like its parameters.
using FlatBuffer = std::function<std::int64_t(const planning::StageLayout&)>;

// These two read what this process holds of its first replica.

TensorMap read_parameters(const Resources& resources, const FlatBuffer& buffer);
TensorMap read_statistics(const Resources& resources);

/// Given what each process has read, returns all of replica 0 on rank 0, and nothing on the others.
/// `own` may hold more, which rank 0 keeps. Joint if a replica spans processes.
TensorMap collect_stages(const Resources& resources, TensorMap own);

/// Gives this process's replicas the running statistics of the first replica that `processes` hold.
/// Joint among those, which are the job's or this one alone.
void share_statistics(const Resources& resources, const Processes& processes);

/// Writes parameters, their bf16 copies and running statistics to this process's stages. The caller
/// has checked that the state fits those.
void write_weights(const Resources& resources, const TensorMap& state);

/// Joint. One of the optimizer's moments, whole, on rank 0; the others get none. The gradients must
/// be zero, and stay so.
TensorMap read_moment(const Resources& resources, int moment);
/// Writes a moment to every replica, or its shares if it is sharded. `values` has every parameter.
void write_moment(const Resources& resources, int moment, const TensorMap& values);

/// The tables by which the optimizer walks the parameters. Those not in `cohorts` are in cohort 0.
void write_slices(const Resources& resources, const std::map<std::string, int>& cohorts);

// These two are called once the gradients have been summed over the replicas.

/// Zeroes each element on all replicas but the one that owns it: replica 0, or its share's.
void clear_duplicate_gradients(const Resources& resources);
/// Gives every replica all the sums. Under a sharded optimizer each has only those of its shares.
void gather_gradient_shares(const Resources& resources);

}  // namespace millrace::runtime
