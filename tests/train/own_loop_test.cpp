// A caller's own learning rate and pinned memory, on any device.

#include <cstring>

#include <millrace/ensemble.hpp>

#include "train/training.hpp"

namespace millrace::test {
namespace {

/// A copy in pinned memory, which the views own.
Batch pinned_copy(const TensorMap& tensors, const Devices& devices) {
  Batch batch = views_of(tensors);
  for (auto& entry : batch) {
    TensorView& view = entry.second;
    const std::shared_ptr<std::byte> memory = devices.allocate_pinned(view.bytes());
    std::memcpy(memory.get(), view.data, view.bytes());
    view = {memory.get(), view.dtype, view.shape, Residence::pinned, 0, memory};
  }
  return batch;
}

TEST_F(Training, RatesSetByHandEqualTheScheduleThatTheyFollow) {
  const Model model = chain(3);
  const Recipe cosine{
      {.stages = 2, .batch = 4}, Adam{.lr = 0.5}, {.rate_schedule = CosineRate{3}}, 3};
  Trainer trainer = make_trainer(model, {cosine.plan});
  const std::vector<double> rates{0.5, 0.375, 0.125};
  for (int step = 0; step < 3; ++step) {
    const StepResult result = trainer.forward_backward(views_of(random_batch(model, 4, step)));
    trainer.set_learning_rate(rates[step]);
    EXPECT_ERROR(trainer.set_learning_rate(-1), InvalidArgument, "learning rate is -1");
    trainer.update();
    EXPECT_EQ(result.learning_rate(), rates[step]);
  }
  EXPECT_TRUE(same_bits(trainer.weights(), train(model, cosine)));
}

TEST_F(Training, PinnedBatchesAreHeldUntilTheyHaveBeenRead) {
  const Model model = small_resnet();
  const Recipe run{{.stages = 2, .batch = 6, .micro_batches = 2}, Adam{.lr = 0.01}, {}, 5};
  const Plan planned = plan(model, run.plan);
  const Devices devices = devices_for(planned);
  Trainer trainer(planned, devices, run.optimizer);
  Ensemble ensemble(planned, devices, 2, run.optimizer);
  std::weak_ptr<const void> latest;
  for (int step = 0; step < run.steps; ++step) {
    const Batch batch = pinned_copy(random_batch(model, 6, step), devices);
    latest = batch.at("images").owner;
    trainer.step(batch);
    ensemble.step(batch);
  }
  EXPECT_TRUE(same_bits(trainer.weights(), train(model, run)));
  EXPECT_TRUE(same_bits(ensemble.member(0).weights(), trainer.weights()));
  ensemble.synchronize();
  EXPECT_TRUE(latest.expired());

  const TensorMap rows = random_batch(model, 7, 9);  // The last micro-batch is padded.
  EXPECT_TRUE(
      same_bits(trainer.predict(pinned_copy(rows, devices)), trainer.predict(views_of(rows))));
}

TEST_F(Training, OnePinnedBufferCanBeFilledAgainOnceItsBatchWasRead) {
  const Model model = chain(3);
  const Recipe run{{.stages = 2, .batch = 6, .micro_batches = 3}, Adam{.lr = 0.01}, {}, 5};
  const Plan planned = plan(model, run.plan);
  const Devices devices = devices_for(planned);
  const std::int64_t bytes = random_batch(model, 6, 0).at("x").view().bytes();
  const std::shared_ptr<std::byte> buffer = devices.allocate_pinned(bytes);
  Trainer trainer(planned, devices, run.optimizer);
  for (int step = 0; step < run.steps; ++step) {
    const TensorMap rows = random_batch(model, 6, step);
    Batch batch = views_of(rows);
    batch.at("x").data = std::memcpy(buffer.get(), batch.at("x").data, bytes);
    batch.at("x").residence = Residence::pinned;
    trainer.step(batch).wait_for_batch();
    std::memset(buffer.get(), 0xFF, bytes);
  }
  EXPECT_TRUE(same_bits(trainer.weights(), train(model, run)));
}

}  // namespace
}  // namespace millrace::test
