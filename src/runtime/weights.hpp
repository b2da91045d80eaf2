#pragma once

// Named tensors to and from the stages' flat buffers. Nothing else may be enqueued meanwhile.

#include <functional>

#include "runtime/resources.hpp"

namespace millrace::runtime {

/// Picks one of a stage's flat buffers that are laid out like its parameters.
using FlatBuffer = std::function<std::int64_t(const planning::StageLayout&)>;

TensorMap read_parameters(const Resources& resources, int replica, const FlatBuffer& buffer);

/// The running statistics of this process's first replica.
TensorMap read_statistics(const Resources& resources);

/// Writes parameters, their bf16 copies and running statistics to every replica. The caller has
/// checked that the state fits the model.
void write_weights(const Resources& resources, const TensorMap& state);

/// One of the optimizer's moments, whole, on the process that has replica 0; the others get none.
/// If it is sharded, all processes must call this. The gradients must be zero, and stay so.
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
