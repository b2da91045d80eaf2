// Traces and profiles. These tests check what is timed and how it adds up, never how fast it is.

#include <algorithm>

#include <millrace/planner.hpp>

#include "train/training.hpp"

namespace millrace::test {
namespace {

std::vector<Timeline> trace(const Model& model, const Recipe& recipe) {
  Trainer trainer = make_trainer(model, recipe);
  for (int step = 0; step < recipe.steps; ++step) {
    trainer.step(views_of(random_batch(model, recipe.plan.batch, step)));
    EXPECT_EQ(trainer.evaluate(views_of(random_batch(model, step % 2, 0))).rows, step % 2);
  }
  return trainer.timelines();
}

std::vector<std::string> names_of(const Timeline& timeline) {
  std::vector<std::string> names;
  names.reserve(timeline.spans.size());
  for (const Span& span : timeline.spans) {
    names.push_back(span.name + " on " + span.stream + std::to_string(span.device));
  }
  return names;
}

TEST_F(Replicas, ATraceKeepsTheLatestStepsAndTheirPartsAddUp) {
  const Recipe recipe{{.stages = 2, .replicas = 2, .batch = 12, .micro_batches = 3},
                      Adam{},
                      {.clip_grad_norm = 1, .traced_steps = 3},
                      8};
  const std::vector<Timeline> steps = trace(small_resnet(), recipe);
  ASSERT_EQ(steps.size(), 3);
  EXPECT_EQ(steps[0].step, 6);
  EXPECT_DOUBLE_EQ(steps[1].start + steps[1].step_seconds, steps[2].start);
  for (const Timeline& step : steps) {
    EXPECT_TRUE(step.measured);
    ASSERT_EQ(step.devices.size(), 4);
    for (const Breakdown& device : step.devices) {
      EXPECT_NEAR(device.total() / step.step_seconds, 1, 1e-9);
    }
    // Steps overlap, so a device's passes may fall into a neighbour's time; its spans may not.
    std::map<std::pair<int, Activity>, double> computing;
    for (const Span& span : step.spans) {
      computing[{span.device, span.activity}] += span.end - span.begin;
    }
    for (int device = 0; device < 4; ++device) {
      for (const Activity activity : {Activity::forward, Activity::backward, Activity::optimizer}) {
        EXPECT_GT((computing[{device, activity}]), 0);
      }
    }
  }
}

TEST_F(Training, TheLedgerHasEveryTransferAndItsProducer) {
  const Recipe recipe{
      {.split_before = {"fc1"}, .batch = 5, .micro_batches = 2}, Adam{}, {.traced_steps = 1}, 1};
  const Timeline step = trace(chain(2), recipe).at(0);
  std::vector<std::string> ledger;
  for (const Span& span : step.spans) {
    if (span.bytes > 0 && span.micro_batch == 1) {
      ledger.push_back(
          span.name + ": " + std::to_string(span.bytes) + " from " + std::to_string(span.from) +
          " to " + std::to_string(span.to) +
          (span.producers.empty() ? "" : " after " + step.spans[span.producers[0]].name));
    }
  }
  EXPECT_EQ(ledger, (std::vector<std::string>{"x: 48 from -1 to 0", "labels: 16 from -1 to 1",
                                              "relu0: 48 from 0 to 1 after 0F1",
                                              "cross_entropy(0): 16 from 1 to -1 after 1F1",
                                              "gradient of relu0: 48 from 1 to 0 after 1B1"}));
}

TEST_F(Training, TracingChangesNoWeightAndMustBeAskedFor) {
  const Model model = small_resnet();
  Recipe recipe{{.stages = 2, .batch = 8}};
  const TensorMap expected = train(model, recipe);
  EXPECT_ERROR(make_trainer(model, recipe).timelines(), InvalidArgument, "traced_steps");
  recipe.options.traced_steps = 2;
  EXPECT_TRUE(same_bits(train(model, recipe), expected));
  EXPECT_TRUE(make_trainer(model, recipe).timelines().empty());
}

TEST_F(Training, ASavedProfilePredictsTheSameCommandsThatRun) {
  const Model model = small_resnet();
  const Recipe recipe{
      {.stages = 2, .batch = 9, .micro_batches = 3}, Adam{}, {.traced_steps = 1}, 1};
  const Plan planned = plan(model, recipe.plan);
  const Profile profile = Profile::measure(model, devices_for(planned), {.rows = {2, 4}});
  const Timeline predicted = predict(planned, profile);
  EXPECT_EQ(names_of(predicted), names_of(trace(model, recipe).at(0)));
  EXPECT_GT(std::min(predicted.devices[0].backward, predicted.devices[1].optimizer), 0);
  EXPECT_GT(profile.link(0, 1).bandwidth, 1);

  const TemporaryFolder folder;
  profile.save(folder.file("profile.json"));
  const Profile loaded = Profile::load(folder.file("profile.json"));
  EXPECT_EQ(predict(planned, loaded).step_seconds, predicted.step_seconds);
  EXPECT_GT(predict(plan(model, {.stages = 8, .replicas = 8, .batch = 256}), loaded).step_seconds,
            0);
}

}  // namespace
}  // namespace millrace::test
