// The training loop, scoring and timing, as a program of one's own calls them.

#include <gmock/gmock.h>

#include <millrace/millrace.hpp>

#include "train/training.hpp"

namespace millrace::test {
namespace {

class Loop : public ::testing::Test {
 protected:
  Loop() { cnn.data.test = cnn.data.train; }

  [[nodiscard]] Trainer fresh() const { return make_trainer(cnn.model, {{.batch = 8}}); }

  /// Three steps make an epoch.
  Classifier cnn = open_classifier({.model = {.name = "cnn", .image_size = 8, .widths = {2, 2, 4}},
                                    .data = kSyntheticData,
                                    .synthetic_rows = 26});
  TemporaryFolder folder;
};

TEST_F(Loop, StoppedAndResumedItEqualsALoopWrittenByHand) {
  Trainer by_hand = make_trainer(
      cnn.model, {{.batch = 8}, Adam{.lr = 0.01}, {.rate_schedule = CosineRate{.steps = 9}}});
  Loader loader(cnn.data.train, {.batch = 8});
  for (int step = 0; step < 9; ++step) {
    by_hand.step(loader.next());
  }
  std::vector<std::int64_t> scored;
  TrainingOptions options{
      .epochs = 3,
      .cosine_decay = true,
      .resume = folder.file("state"),
      .checkpoint = folder.file("state"),
      .eval_every = 2,
      .on_scores = [&](std::int64_t step, const Scores& /*scores*/) { scored.push_back(step); }};
  Trainer first = fresh();
  options.should_stop = [&] { return first.steps() == 5 ? 7 : 0; };
  const TrainingResult stopped = millrace::train(first, cnn.data, options);
  EXPECT_EQ(stopped.stopped_by, 7);
  EXPECT_EQ(stopped.steps, 5);
  EXPECT_FALSE(stopped.scores.has_value());

  Trainer second = fresh();
  options.should_stop = nullptr;
  const TrainingResult rest = millrace::train(second, cnn.data, options);
  EXPECT_EQ(rest.losses.size(), 4);
  EXPECT_THAT(scored, testing::ElementsAre(2, 4, 6, 8));
  EXPECT_TRUE(same_bits(second.weights(), by_hand.weights()));
  Loader all(cnn.data.test, {.batch = 26, .purpose = Purpose::evaluate});
  const Evaluation whole = by_hand.evaluate(all.next());
  EXPECT_EQ(rest.scores.value().correct, whole.correct);
  EXPECT_NEAR(rest.scores.value().loss, whole.loss, 1e-6);
}

TEST_F(Loop, ASecondCallGoesOnWhereTheFirstEnded) {
  Trainer once = fresh();
  millrace::train(once, cnn.data, {.epochs = 2});
  Trainer twice = fresh();
  millrace::train(twice, cnn.data, {.steps = 4});
  EXPECT_EQ(millrace::train(twice, cnn.data, {.epochs = 2}).losses.size(), 2);
  EXPECT_TRUE(same_bits(twice.weights(), once.weights()));
}

TEST_F(Loop, SavedWeightsDescribeTheirModelToTheNextProgram) {
  Trainer trainer = fresh();
  const TrainingResult trained = millrace::train(
      trainer, cnn.data, {.save = folder.file("w"), .metadata = to_metadata(cnn.description)});
  EXPECT_EQ(read_description(folder.file("w")).name, "cnn");
  const Classifier again = open_classifier(
      {.data = kSyntheticData, .weights = folder.file("w"), .purpose = Purpose::evaluate});
  EXPECT_THAT(again.description.widths, testing::ElementsAre(2, 2, 4));
  Trainer scorer = make_trainer(again.model, {{.batch = 8, .inference_only = true}});
  again.load_weights(scorer);
  EXPECT_EQ(score(scorer, cnn.data.test).loss, trained.scores.value().loss);
  EXPECT_ERROR(millrace::train(trainer, cnn.data, {.epochs = 2, .checkpoint = folder.file("w")}),
               InvalidArgument, "another kind of file");
}

TEST_F(Loop, TimingInRoundsTimesEveryStepOnce) {
  Trainer trainer = fresh();
  const Timing timing =
      time_steps(trainer, cnn.data.train, {.warmup = 1, .steps = 5, .kept_steps = 2});
  EXPECT_THAT(timing.seconds, testing::AllOf(testing::SizeIs(5), testing::Each(testing::Gt(0))));
  EXPECT_EQ(trainer.steps(), 1 + 5 + 2);  // Each later round starts with an untimed step.
  EXPECT_EQ(timing.latest.back().step, trainer.steps());
}

}  // namespace
}  // namespace millrace::test
