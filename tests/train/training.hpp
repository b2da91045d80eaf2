#pragma once

// One suite tests the Trainer on the CPU, on the simulated GPU and on real GPUs.

#include <millrace/trainer.hpp>

#include "support/networks.hpp"
#include "support/support.hpp"

namespace millrace::test {

/// "cpu" or "cuda". Each test program defines it.
extern const char* const kDeviceKind;

/// Devices of that kind for a plan. Stages share devices where there are too few.
[[nodiscard]] Devices devices_for(const Plan& plan, const DeviceOptions& options = {});

struct Recipe {
  PlanOptions plan;
  Optimizer optimizer = Adam{.lr = 0.01};
  TrainerOptions options;
  int steps = 2;
};

[[nodiscard]] Trainer make_trainer(const Model& model, const Recipe& run);

/// The weights after training on random batches that depend on the step alone.
[[nodiscard]] TensorMap train(const Model& model, const Recipe& run);

/// Of the first of those batches.
[[nodiscard]] TensorMap first_gradients(const Model& model, const Recipe& run);

/// Skips where the devices are missing.
class Training : public testing::Test {
 protected:
  void SetUp() override;
};

class Replicas : public testing::Test {
 protected:
  void SetUp() override;
};

}  // namespace millrace::test
