// Builds a schedule in code, and trains to the same bits with it as with the built-in 1F1B.

#include <algorithm>
#include <cstdio>

#include <millrace/millrace.hpp>

namespace mr = millrace;

namespace {

// All forward passes, then all input gradients, then all weight gradients. No device waits for a
// weight gradient, at the price of keeping every micro-batch in memory.
mr::Schedule weights_last(int stages, int micro_batches) {
  using enum mr::ActionKind;
  mr::Schedule schedule{.stages = stages, .micro_batches = micro_batches};
  for (int stage = 0; stage < stages; ++stage) {
    std::vector<mr::Action>& device = schedule.devices.emplace_back();
    for (const mr::ActionKind kind : {forward, input_gradient, weight_gradient}) {
      for (int micro_batch = 0; micro_batch < micro_batches; ++micro_batch) {
        device.push_back({.stage = stage, .kind = kind, .micro_batch = micro_batch});
      }
    }
  }
  return schedule;
}

mr::TensorMap train(const mr::Plan& plan, const std::shared_ptr<const mr::Dataset>& data) {
  mr::Trainer trainer(plan, mr::open_devices(mr::default_devices(plan.device_count())));
  for (const mr::Batch& batch : mr::Loader(data, {.batch = plan.options().batch})) {
    trainer.step(batch);
  }
  return trainer.weights();
}

}  // namespace

int main() try {
  const auto data =
      mr::synthetic_dataset({.rows = 256, .image_size = 16, .channels = 1, .classes = 10});
  const mr::Model model = mr::models::cnn(
      {.image_size = 16, .channels = 1, .classes = 10, .input = data->input_options()});

  // Planning refuses a schedule that is incomplete or would deadlock, and says why.
  const mr::Plan custom = mr::plan(model, {.batch = 32, .custom_schedule = weights_last(2, 4)});
  const mr::Plan built_in = mr::plan(model, {.stages = 2, .batch = 32, .micro_batches = 4});
  mr::write_schedule("weights_last.csv", custom.schedule());  // For `millrace train --schedule`.

  const mr::TensorMap expected = train(built_in, data);
  for (const auto& [name, tensor] : train(custom, data)) {
    if (!std::ranges::equal(tensor.bytes(), expected.at(name).bytes())) {
      std::printf("%s differs\n", name.c_str());
      return 1;
    }
  }
  std::printf("the same weights, with %ld bytes of activations on the first device against %ld\n",
              custom.memory().front().activations, built_in.memory().front().activations);
} catch (const mr::Error& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
