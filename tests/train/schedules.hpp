#pragma once

#include "train/training.hpp"

namespace millrace::test {

/// Trains under the options' schedule, with and without recomputation, and on as many replicas
/// without a pipeline. The options give the number of micro-batches or a custom schedule.
inline void expect_unpipelined_bits(const Model& model, PlanOptions options) {
  const int count =
      options.custom_schedule ? options.custom_schedule->micro_batches : options.micro_batches;
  // Uneven micro-batches, of at least the two rows that batch norm needs.
  options.batch = options.replicas * 2 * count + 1;
  const TensorMap expected = train(
      model, {{.replicas = options.replicas, .batch = options.batch, .micro_batches = count}});
  for (const bool recompute : {false, true}) {
    options.recompute = recompute;
    EXPECT_TRUE(same_bits(train(model, {options}), expected))
        << options.schedule << ", " << count << " micro-batches, recompute " << recompute;
  }
}

}  // namespace millrace::test
