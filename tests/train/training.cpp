#include "train/training.hpp"

#include <algorithm>

namespace millrace::test {
namespace {

/// The names of the usable devices of the kind under test.
std::vector<std::string> usable_devices() {
  if (std::string(kDeviceKind) == "cpu") {
    return {"cpu:0", "cpu:1", "cpu:2", "cpu:3"};
  }
  std::vector<std::string> names;
  for (const DeviceInfo& info : list_devices()) {
    if (info.name.starts_with(kDeviceKind) && info.problem.empty()) {
      names.push_back(info.name);
    }
  }
  return names;
}

}  // namespace

Devices devices_for(const Plan& plan, const DeviceOptions& options) {
  const std::vector<std::string> names = usable_devices();
  if (names.empty()) {
    throw InvalidArgument("there is no usable device of the kind under test");
  }
  std::string list;
  const std::size_t count = plan.device_count();
  for (std::size_t entry = 0; entry < count; ++entry) {
    list += (entry == 0 ? "" : ",") + names[entry * std::min(names.size(), count) / count];
  }
  DeviceOptions one_thread = options;
  one_thread.threads = 1;
  return open_devices(list, one_thread);
}

Trainer make_trainer(const Model& model, const Recipe& run) {
  const Plan planned = plan(model, run.plan);
  return {planned, devices_for(planned), run.optimizer, run.options};
}

TensorMap train(const Model& model, const Recipe& run) {
  Trainer trainer = make_trainer(model, run);
  for (int step = 0; step < run.steps; ++step) {
    trainer.step(views_of(random_batch(model, run.plan.batch, step)));
  }
  return trainer.weights();
}

TensorMap first_gradients(const Model& model, const Recipe& run) {
  Trainer trainer = make_trainer(model, run);
  trainer.forward_backward(views_of(random_batch(model, run.plan.batch, 0)));
  return trainer.gradients();
}

void Training::SetUp() {
  if (usable_devices().empty()) {
    GTEST_SKIP() << "this machine has no usable GPU";
  }
}

void Replicas::SetUp() {
  if (usable_devices().size() < 2) {
    GTEST_SKIP() << "replicas need two GPUs, because NCCL forbids two ranks on one";
  }
}

}  // namespace millrace::test
