#pragma once

#include <map>

#include "simgpu/fixture.hpp"
#include "train/trainer_impl.hpp"
#include "train/training.hpp"

namespace millrace::test {

/// Two stages and two replicas on four GPUs, with clipping, uneven rows and several buckets.
inline Recipe full_house() {
  return {{.split_before = {"block.second"},
           .replicas = 2,
           .batch = 11,
           .micro_batches = 3,
           .bucket_bytes = 1024},
          Adam{.lr = 0.01},
          {.rate_schedule = CosineRate{4}, .clip_grad_norm = 0.5},
          2};
}

/// Notes which command each of the simulated GPU's operations came from.
class Attribution : public runtime::Observer {
 public:
  void before(planning::SegmentKind /*segment*/, const planning::Command& /*command*/) override {
    first_ = simgpu::next_operation();
  }

  void after(planning::SegmentKind /*segment*/, const planning::Command& command) override {
    if (simgpu::next_operation() > first_) {
      first_of[first_] = &command;
    }
  }

  [[nodiscard]] const planning::Command& command_of(const simgpu::Operation& operation) const {
    return *std::prev(first_of.upper_bound(operation.id))->second;
  }

  std::map<simgpu::OperationId, const planning::Command*> first_of;

 private:
  simgpu::OperationId first_ = 0;
};

}  // namespace millrace::test
