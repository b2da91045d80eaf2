#include "processes/ranks.hpp"

#include <atomic>
#include <cstring>
#include <limits>
#include <set>
#include <thread>

#include <gmock/gmock.h>

#include <millrace/checkpoint.hpp>
#include <millrace/safetensors.hpp>
#include <millrace/trainer.hpp>

#include "support/networks.hpp"
#include "support/support.hpp"

namespace millrace::test {
namespace {

using testing::HasSubstr;

struct History {
  std::vector<double> figures;  ///< Losses, accuracies and norms.
  TensorMap gradients;
  TensorMap weights;
};

/// Plain steps, then one that accumulates before and after a reduction.
History history_in(const Processes& processes, const Model& model, const Plan& planned,
                   const Optimizer& optimizer) {
  Trainer trainer = trainer_in(processes, planned, {.seed = 5, .clip_grad_norm = 0.5}, optimizer);
  std::vector<StepResult> steps;
  for (int step = 0; step < 7; ++step) {
    const TensorMap rows = random_batch(model, planned.options().batch, step);
    const Batch batch = own_rows(rows, planned, processes);
    steps.push_back(step < 4 ? trainer.step(batch)
                             : trainer.forward_backward(
                                   batch, step == 5 ? Accumulate::last : Accumulate::more));
  }
  History history{.gradients = trainer.gradients()};
  trainer.update();
  for (const StepResult& step : steps) {
    history.figures.insert(history.figures.end(), {step.loss(), step.accuracy().value_or(0),
                                                   step.gradient_norm().value_or(0)});
  }
  history.weights = trainer.weights();
  if (processes.peers() != nullptr && processes.rank() > 0) {
    EXPECT_ERROR(trainer.evaluate({}), InvalidArgument, "evaluate on rank 0");
  }
  return history;
}

class Ranks : public testing::TestWithParam<bool> {
 protected:
  [[nodiscard]] static Plan two_by_two(const Model& model) {
    return plan(model, {.stages = 2,
                        .replicas = 2,
                        .batch = 9,
                        .micro_batches = 2,
                        .shard_optimizer = GetParam(),
                        .bucket_bytes = 512});
  }

  Processes world = join_world();
};

TEST_P(Ranks, TrainToTheBitsOfTwoReplicasInOneProcess) {
  const Model model = small_resnet();
  const Plan planned = two_by_two(model);
  History apart = history_in(world, model, planned, Adam{.lr = 0.01});
  History together = history_in({}, model, planned, Adam{.lr = 0.01});
  EXPECT_EQ(apart.figures, together.figures);
  EXPECT_TRUE(same_bits(apart.gradients, together.gradients));
  for (History* history : {&apart, &together}) {
    std::erase_if(history->weights, [&](const auto& entry) {
      return world.rank() > 0 && entry.first.find("running_") != std::string::npos;
    });
  }
  EXPECT_TRUE(same_bits(apart.weights, together.weights));
}

TEST_P(Ranks, WithNormRowsAllLearnTheWeightsAndStatisticsOfOneDevice) {
  const Model model = small_resnet();
  const Sgd sgd{.lr = 0.05};
  // The ranks hold whole runs of 4 rows, and share one of the runs of 6.
  for (const std::int64_t norm_rows : {4, 6}) {
    PlanOptions options{.batch = 16, .shard_optimizer = GetParam(), .norm_rows = norm_rows};
    const History alone = history_in({}, model, plan(model, options), sgd);
    options.replicas = 2;
    const History apart = history_in(world, model, plan(model, options), sgd);
    EXPECT_TRUE(all_close(apart.weights, alone.weights, 1e-5)) << norm_rows;
  }
}

TEST_P(Ranks, CountTheLabelsThatAreNotIgnoredTogether) {
  Model model;
  const Value logits = model.linear("fc", model.input("x", {5}), {.features = 3});
  model.cross_entropy(logits, model.labels("labels"), {.ignore_index = 1});
  const Plan planned = plan(model, {.replicas = 2, .batch = 9, .shard_optimizer = GetParam()});
  const History apart = history_in(world, model, planned, Sgd{.lr = 0.05});
  const History together = history_in({}, model, planned, Sgd{.lr = 0.05});
  EXPECT_EQ(apart.figures, together.figures);
  EXPECT_TRUE(same_bits(apart.weights, together.weights));
}

TEST_P(Ranks, SaveAndResumeTheCheckpointOfOneProcess) {
  const TemporaryFolder own;
  const std::string shared = world.all_gather(own.file("shared")).front();
  const Model model = small_resnet();
  const Plan planned = two_by_two(model);
  const auto leg = [&](const Processes& processes, bool resumes, const std::string& path) {
    Trainer trainer = trainer_in(processes, planned);
    if (resumes) {
      load_checkpoint(trainer, path);
    }
    for (int step = 0; step < 2; ++step) {
      trainer.step(own_rows(random_batch(model, 9, trainer.steps()), planned, processes));
    }
    save_checkpoint(trainer, path);
    return read_safetensors(path).tensors;
  };
  for (const bool resumes : {false, true}) {
    const TensorMap apart = leg(world, resumes, shared);
    EXPECT_TRUE(same_bits(apart, leg({}, resumes, own.file("alone"))));
  }

  Trainer trainer = trainer_in(world, planned);
  EXPECT_ERROR(save_checkpoint(trainer, own.file("no/folder")), DataError, "cannot write");
  EXPECT_ERROR(load_checkpoint(trainer, world.rank() == 0 ? shared : "missing"), DataError,
               "cannot open 'missing'");
}

TEST_P(Ranks, MayEachHoldSeveralReplicas) {
  // On the CPU, wide enough for a region to take several rounds.
  const Model model = chain(2, device_kind() == "cpu" ? 1100 : 6);
  const Plan planned = plan(model, {.replicas = 4, .batch = 10, .shard_optimizer = GetParam()});
  const History apart = history_in(world, model, planned, Sgd{.lr = 0.1});
  const History together = history_in({}, model, planned, Sgd{.lr = 0.1});
  EXPECT_LT(relative_error(apart.figures, together.figures), 1e-6);
  EXPECT_TRUE(all_close(apart.gradients, together.gradients, 1e-5));
  EXPECT_TRUE(all_close(apart.weights, together.weights, 1e-5));
}

TEST_P(Ranks, AllStopAtTheStepWhoseLossIsNotFiniteInOne) {
  const Model model = chain(2);
  const Plan planned = two_by_two(model);
  Trainer trainer = trainer_in(world, planned);
  const auto train = [&] {
    for (int step = 1; step < 10; ++step) {
      TensorMap rows = random_batch(model, 9, step);
      rows.at("x").values<float>().back() = step == 3 ? std::numeric_limits<float>::quiet_NaN() : 0;
      trainer.step(own_rows(rows, planned, world));
    }
  };
  EXPECT_ERROR(train(), NumericError, "at step 3");
  EXPECT_NO_THROW(world.require_same({{"steps", std::to_string(trainer.steps())}}));
}

TEST_P(Ranks, TraceTheirOwnDevices) {
  const Model model = chain(2);
  const Plan planned = two_by_two(model);
  Trainer trainer = trainer_in(world, planned, {.traced_steps = 2});
  const TensorMap rows = random_batch(model, 9, 0);
  for (int step = 0; step < 3; ++step) {
    trainer.step(own_rows(rows, planned, world));
  }
  const std::vector<Timeline> timelines = trainer.timelines();
  ASSERT_EQ(timelines.size(), 2U);
  ASSERT_EQ(timelines[1].devices.size(), 2U);
  std::multiset<int> forwards;
  for (const Span& span : timelines[1].spans) {
    if (span.activity == Activity::forward) {
      forwards.insert(span.device);
    }
  }
  EXPECT_THAT(forwards, testing::ElementsAre(0, 0, 1, 1));
}

INSTANTIATE_TEST_SUITE_P(Sharded, Ranks, testing::Bool());

TEST(Group, NamesWhatDiffersAndStaysUsable) {
  const Processes world = join_world();
  const int rank = world.rank();
  const Model model = chain(2);
  const Plan planned = plan(model, {.replicas = 2, .batch = 8});
  Model dropping;
  const Value x = dropping.linear("fc", dropping.input("x", {2}), {.features = 2});
  dropping.mse(dropping.dropout("drop", x, rank == 0 ? 0.1F : 0.2F), dropping.target("y", {2}));
  EXPECT_ERROR(trainer_in(world, plan(dropping, {.replicas = 2})), InvalidArgument,
               "differ in the model");
  EXPECT_ERROR(trainer_in(world, plan(chain(2, 6 + rank), {.replicas = 2})), InvalidArgument,
               "differ in the model");
  EXPECT_ERROR(trainer_in(world, plan(model, {.replicas = 2, .batch = 8 + rank})), InvalidArgument,
               "the batch (rank 0: 8; rank 1: 9)");
  EXPECT_ERROR(trainer_in(world, plan(model, {.replicas = 2, .bucket_bytes = 4 + rank * 9999})),
               InvalidArgument, "differ in the plan");
  EXPECT_ERROR(trainer_in(world, planned, {.seed = 1U + rank}, Sgd{.lr = 1.0 + rank}),
               InvalidArgument, "the seed (rank 0: 1; rank 1: 2)", "rank 1: sgd, lr 2");
  EXPECT_ERROR(world.require_same_data(*synthetic_dataset(
                   {.rows = 9, .image_size = 4, .classes = 3, .seed = 1U + rank})),
               InvalidArgument, "differ in the data's values");
  EXPECT_ERROR(shard_of(plan(model, {.replicas = 3}), world), InvalidArgument, "a multiple of 2");

  Trainer trainer = trainer_in(world, planned);
  TensorMap weights = trainer.weights();
  weights.at("fc1.bias").values<float>()[0] += static_cast<float>(rank);
  EXPECT_ERROR(trainer.set_weights(weights), InvalidArgument, "differ in the weights");
  const TensorMap rows = random_batch(model, 8, 0);
  EXPECT_ERROR(trainer.step(views_of(rows)), DataError, "trains on 4 of the plan's 8");
  EXPECT_GT(trainer.step(own_rows(rows, planned, world)).loss(), 0);
}

TEST(Group, KnowsItsHostAndGathersBytesOfAnyLength) {
  const Processes world = join_world();
  EXPECT_EQ(world.local_rank(), world.rank());
  EXPECT_EQ(world.local_size(), 2);
  EXPECT_EQ(world.cores(), std::max(Processes().cores() / 2, 1));
  EXPECT_THAT(world.all_gather(std::string(world.rank() * 3UL, '\0')),
              testing::ElementsAre("", std::string(3, '\0')));
  EXPECT_ERROR(Processes::from_mpi({.timeout_seconds = 0}), InvalidArgument, "timeout");
}

/// Each row holds its number.
class RowNumbers final : public Dataset {
 public:
  [[nodiscard]] std::int64_t rows() const override { return 47; }
  [[nodiscard]] std::vector<Field> fields() const override { return {{"row", DType::uint8, {}}}; }
  void read(const RowRequest& request, std::span<const std::span<std::byte>> to) const override {
    to[0][0] = static_cast<std::byte>(request.row);
  }
};

TEST(Group, GetsDisjointShardsInANewOrderEachEpoch) {
  const Processes world = join_world();
  const Shard shard = shard_of(plan(chain(2), {.replicas = 2, .batch = 9}), world);
  const auto text_of = [](const Batch& batch) {
    return std::string(static_cast<const char*>(batch.at("row").data), batch.at("row").shape[0]);
  };
  Loader own(std::make_shared<RowNumbers>(), {.batch = 9, .workers = 2, .shard = shard});
  Loader whole(std::make_shared<RowNumbers>(), {.batch = 9});
  std::array<std::set<char>, 2> own_by_epoch;
  for (std::set<char>& mine : own_by_epoch) {
    std::set<char> seen;
    for (const Batch& batch : own) {
      const std::vector<std::string> shards = world.all_gather(text_of(batch));
      const std::string both = shards[0] + shards[1];
      EXPECT_EQ(both, text_of(whole.next()));
      seen.insert(both.begin(), both.end());
      mine.insert(shards[world.rank()].begin(), shards[world.rank()].end());
    }
    EXPECT_EQ(seen.size(), 45U);
  }
  EXPECT_NE(own_by_epoch[0], own_by_epoch[1]);
  EXPECT_ERROR(Loader(std::make_shared<RowNumbers>(), {.batch = 9, .shard = {5, 5}}),
               InvalidArgument, "not in a batch of 9");
}

constexpr double kShortTimeout = 1.5;

TEST(Group, SurvivesASaveAndAnEvaluationThatOutlastTheTimeout) {
  std::atomic<bool> failed = false;
  {
    const Processes world =
        join_world({kShortTimeout, [&](const ProcessFailure& /*failure*/) { failed = true; }});
    const auto dawdle = [&] {
      std::this_thread::sleep_for(std::chrono::duration<double>(1.4 * kShortTimeout));
    };
    const Model model = chain(2);
    const Plan planned = plan(model, {.replicas = 2, .batch = 8});
    Trainer trainer = trainer_in(world, planned, {}, Adam{.lr = 0.01}, kShortTimeout);
    const TensorMap rows = random_batch(model, 8, 0);
    const TemporaryFolder folder;
    const double before = trainer.step(own_rows(rows, planned, world)).loss();
    if (world.rank() == 0) {  // The other waits in its next step.
      EXPECT_EQ(trainer.evaluate(views_of(rows)).rows, 8);
      dawdle();
    }
    EXPECT_LT(trainer.step(own_rows(rows, planned, world)).loss(), before);
    if (world.rank() == 0) {  // The other waits to leave.
      dawdle();
    }
    trainer.save_weights(folder.file("weights"));
    EXPECT_EQ(std::filesystem::exists(folder.file("weights")), world.rank() == 0);
  }
  EXPECT_FALSE(failed);
}

// Last, since a failed group leaves its messages behind.
TEST(LostGroup, ARankThatStopsEarlyFailsTheStepThatNeedsIt) {
  std::string reason;
  {
    const Processes world = join_world(
        {kShortTimeout, [&](const ProcessFailure& failure) { reason += failure.message; }});
    const Model model = chain(2);
    const Plan planned = plan(model, {.replicas = 2, .batch = 8});
    Trainer trainer = trainer_in(world, planned);
    const TensorMap rows = random_batch(model, 8, 0);
    EXPECT_GT(trainer.step(own_rows(rows, planned, world)).loss(), 0);
    if (world.rank() == 0) {
      EXPECT_ERROR(trainer.step(own_rows(rows, planned, world)).loss(), DeviceError,
                   "step 2 failed", "rank 1 has stopped working");
      EXPECT_ERROR(trainer.weights(), DeviceError, "step 2 failed");
    }
  }
  EXPECT_THAT(reason, HasSubstr("rank 1 has stopped working while rank 0 still needs it"));
}

}  // namespace
}  // namespace millrace::test
