// Replicas that span processes. The job has two ranks, or four.

#include <array>
#include <atomic>
#include <cstdlib>
#include <limits>

#include <gmock/gmock.h>

#include <millrace/checkpoint.hpp>
#include <millrace/measure.hpp>
#include <millrace/safetensors.hpp>

#include "processes/ranks.hpp"
#include "support/networks.hpp"
#include "support/support.hpp"

namespace millrace::test {
namespace {

/// All that a caller can see of some training.
struct Record {
  std::vector<double> figures;
  TensorMap checkpoint;  ///< On rank 0.
  TensorMap outputs;
};

/// Counts the rows that are read.
class CountedRows final : public Dataset {
 public:
  [[nodiscard]] std::int64_t rows() const override { return inner_->rows(); }
  [[nodiscard]] std::vector<Field> fields() const override { return inner_->fields(); }
  [[nodiscard]] std::optional<std::int64_t> label(std::int64_t row) const override {
    std::array<std::byte, 192> image{};
    std::int64_t value = 0;
    inner_->read({row},
                 std::array{std::span<std::byte>(image),
                            std::span<std::byte>(std::as_writable_bytes(std::span(&value, 1)))});
    return value;
  }
  void read(const RowRequest& request, std::span<const std::span<std::byte>> to) const override {
    ++reads;
    inner_->read(request, to);
  }

  mutable std::atomic<int> reads = 0;

 private:
  std::shared_ptr<const Dataset> inner_ =
      synthetic_dataset({.rows = 37, .image_size = 8, .classes = 3});
};

class Spanning : public testing::Test {
 protected:
  /// Fills in the replicas, so that each process has `width` devices.
  [[nodiscard]] PlanOptions spread(PlanOptions options, int width = 1) const {
    options.processes_per_replica = options.stages / width;
    options.replicas = world.size() / options.processes_per_replica;
    return options;
  }

  [[nodiscard]] static Plan in_one_process(const Model& model, PlanOptions options) {
    options.processes_per_replica = 1;
    return plan(model, options);
  }

  /// Two steps, one that accumulates over two batches, an evaluation and a checkpoint.
  [[nodiscard]] Record record(const Processes& processes, const Model& model,
                              const Plan& planned) const {
    Trainer trainer = trainer_in(processes, planned, {.seed = 5, .clip_grad_norm = 0.5});
    std::vector<StepResult> steps;
    for (int step = 0; step < 4; ++step) {
      const TensorMap rows = random_batch(model, planned.options().batch, step);
      const Batch batch = own_rows(rows, planned, processes);
      steps.push_back(step == 2 ? trainer.forward_backward(batch, Accumulate::more)
                                : trainer.step(batch));
    }
    const TensorMap rows = random_batch(model, 11, 9);
    Evaluation scores = trainer.evaluate(views_of(rows));
    Record seen{{scores.loss, static_cast<double>(scores.correct),
                 static_cast<double>(scores.correct_in_top5.value_or(-1))},
                {},
                std::move(scores.outputs)};
    for (const StepResult& step : steps) {
      seen.figures.insert(seen.figures.end(), {step.loss(), step.accuracy().value_or(0),
                                               step.gradient_norm().value_or(0)});
    }
    save_checkpoint(trainer, folder.file("state"));
    if (processes.rank() == 0) {
      seen.checkpoint = read_safetensors(folder.file("state")).tensors;
    }
    return seen;
  }

  /// Rank 0 also trains alone. It has the simulated GPUs for four devices, but not for more.
  void expect_the_bits_of_one_process(const Model& model, const PlanOptions& options) const {
    SCOPED_TRACE(options.schedule + " on " + std::to_string(options.stages));
    const Record apart = record(world, model, plan(model, options));
    const std::string figures = testing::PrintToString(apart.figures);
    EXPECT_THAT(world.all_gather(figures), testing::Each(figures));
    if (world.rank() == 0) {
      const Record together = record({}, model, in_one_process(model, options));
      EXPECT_EQ(apart.figures, together.figures);
      EXPECT_TRUE(same_bits(apart.outputs, together.outputs));
      EXPECT_TRUE(same_bits(apart.checkpoint, together.checkpoint));
    }
  }

  void expect_file_trains(const std::filesystem::path& path) const {
    const Schedule schedule = read_schedule(path);
    const auto devices = static_cast<int>(schedule.devices.size());
    if (devices > 1 && devices != 3) {
      expect_the_bits_of_one_process(chain(8), spread({.stages = devices,
                                                       .batch = 4 * schedule.micro_batches + 1,
                                                       .schedule = path.filename(),
                                                       .custom_schedule = schedule},
                                                      std::max(devices / world.size(), 1)));
    }
  }

  Processes world = join_world();
  TemporaryFolder folder;
};

TEST_F(Spanning, EveryScheduleTrainsToTheBitsOfOneProcess) {
  bool other = false;
  for (const std::string& schedule : schedule_names()) {
    for (int stages = 2; stages <= world.size(); stages *= 2) {
      other = !other;
      expect_the_bits_of_one_process(small_resnet(), spread({.stages = stages,
                                                             .batch = 19,
                                                             .micro_batches = 4,
                                                             .schedule = schedule,
                                                             .recompute = other,
                                                             .shard_optimizer = schedule < "i",
                                                             .bucket_bytes = 512}));
    }
  }
}

TEST_F(Spanning, ScheduleFilesDoSoToo) {
  for (const auto& file :
       std::filesystem::directory_iterator(MILLRACE_TESTS_DIR "/plan/schedules")) {
    expect_file_trains(file);
  }
}

TEST_F(Spanning, PyTorchsScheduleFilesDoSoToo) {
  const char* files = std::getenv("MILLRACE_PYTORCH_SCHEDULES");
  if (files == nullptr) {
    GTEST_SKIP() << "MILLRACE_PYTORCH_SCHEDULES does not name a folder with PyTorch's files";
  }
  for (const char* name : {"zb1p_2rank_2stagep_compute.csv", "zb1p_2rank_2stagep_comms.csv",
                           "dualpipev_4rank_10mb.csv"}) {
    expect_file_trains(std::filesystem::path(files) / name);
  }
}

TEST_F(Spanning, SkipsLateInputsAndSharedStatisticsCross) {
  const int stages = world.size();
  expect_the_bits_of_one_process(unet(),
                                 spread({.stages = 4, .batch = 8, .micro_batches = 4}, 4 / stages));
  expect_the_bits_of_one_process(two_input_regressor(), spread({.stages = 2, .batch = 9}));
  // With four ranks, two replicas exchange batch norm's sums between their messages.
  expect_the_bits_of_one_process(small_resnet(), spread({.stages = 2, .batch = 8}));
  expect_the_bits_of_one_process(
      small_resnet(), spread({.stages = 2, .batch = 16, .micro_batches = 2, .norm_rows = 4}));
}

TEST_F(Spanning, RandomSchedulesCutsAndPlacementsEndWithTheSameBits) {
  const char* asked = std::getenv("MILLRACE_RANDOM_PIPELINES");
  for (int seed = 0; seed < (asked != nullptr ? std::stoi(asked) : 8); ++seed) {
    const int devices = seed % 2 == 0 ? 2 : 4;
    const Model model = random_dag(seed);
    const Schedule schedule = random_schedule(devices, seed);
    expect_the_bits_of_one_process(
        model, spread({.stages = devices,
                       .split_before = random_cuts(model, schedule.stages - 1, seed),
                       .batch = 6 * schedule.micro_batches + 1,
                       .schedule = "seed " + std::to_string(seed),
                       .custom_schedule = schedule,
                       .recompute = seed % 3 == 0,
                       .shard_optimizer = seed % 8 < 4,
                       .bucket_bytes = 600,
                       .neighbours = seed % 4 < 2 ? Neighbours::replicas : Neighbours::stages},
                      std::max(devices / world.size(), 1)));
  }
}

TEST_F(Spanning, ResumesAndLeavesCheckpointsOfOtherLayouts) {
  const Model model = chain(4);
  const std::string path = world.all_gather(folder.file("shared")).front();
  const Plan whole = plan(model, {.batch = 8, .micro_batches = 2});
  const Plan apart = plan(model, spread({.stages = world.size(), .batch = 8, .micro_batches = 2}));
  const auto leg = [&](const Processes& processes, const Plan& planned, bool resumes) {
    Trainer trainer = trainer_in(processes, planned);
    if (resumes) {
      load_checkpoint(trainer, path);
    }
    trainer.step(own_rows(random_batch(model, 8, trainer.steps()), planned, processes));
    save_checkpoint(trainer, path);
    return trainer.weights();
  };
  if (world.rank() == 0) {
    leg({}, whole, false);
  }
  static_cast<void>(world.all_gather(""));
  const TensorMap own = leg(world, apart, true);
  EXPECT_EQ(own.contains("fc0.weight"), world.rank() == 0);
  EXPECT_EQ(own.contains("fc3.weight"), world.rank() == world.size() - 1);
  if (world.rank() == 0) {
    const TensorMap resumed = leg({}, whole, true);
    leg({}, whole, false);
    leg({}, whole, true);
    EXPECT_TRUE(same_bits(resumed, leg({}, whole, true)));
  }
}

TEST_F(Spanning, OnlyTheFirstStageReadsRows) {
  const Model model = small_resnet();
  const PlanOptions options = spread({.stages = world.size(), .batch = 8, .micro_batches = 2});
  const auto data = std::make_shared<CountedRows>();
  Trainer trainer = trainer_in(world, plan(model, options));
  const TrainingResult result =
      train(trainer, {data, data}, {.steps = 3, .save = folder.file("w")});
  EXPECT_EQ(data->reads > 0, world.rank() == 0);
  ASSERT_EQ(result.scores.has_value(), world.rank() == 0);
  if (world.rank() == 0) {
    Trainer alone = trainer_in({}, in_one_process(model, options));
    const TrainingResult expected = train(alone, {data, data}, {.steps = 3});
    EXPECT_EQ(result.losses, expected.losses);
    EXPECT_EQ(to_json(result.scores.value()), to_json(expected.scores.value()));
    EXPECT_TRUE(same_bits(read_safetensors(folder.file("w")).tensors, alone.weights()));
  }
}

TEST_F(Spanning, WholeReplicasShareAnEvaluationWithTheFirstOnesStatistics) {
  const Model model = small_resnet();
  const Plan planned = plan(model, {.replicas = world.size(), .batch = 16, .micro_batches = 2});
  Trainer trainer = trainer_in(world, planned);
  trainer.step(own_rows(random_batch(model, 16, 0), planned, world));
  const auto data = std::make_shared<CountedRows>();
  const Scores alone = world.rank() == 0 ? score(trainer, data, {.keep_outputs = true}) : Scores();
  const Scores shared = score(trainer, data, {.keep_outputs = true, .joint = true});
  if (world.rank() == 0) {
    EXPECT_EQ(shared.rows, 37);
    EXPECT_EQ(to_json(shared), to_json(alone));
    EXPECT_TRUE(same_bits(shared.outputs, alone.outputs));
  }
}

TEST_F(Spanning, AllStopAtTheStepWhoseLossIsNotFinite) {
  const Model model = chain(4);
  const Plan planned = plan(model, spread({.stages = 2, .batch = 8}));
  Trainer trainer = trainer_in(world, planned);
  const auto run = [&] {
    for (int step = 1; step < 10; ++step) {
      TensorMap rows = random_batch(model, 8, step);
      rows.at("x").values<float>().back() = step == 3 ? std::numeric_limits<float>::quiet_NaN() : 0;
      trainer.step(own_rows(rows, planned, world));
    }
  };
  EXPECT_ERROR(run(), NumericError, "at step 3");
  EXPECT_NO_THROW(world.require_same({{"steps", std::to_string(trainer.steps())}}));
}

TEST_F(Spanning, OneTimelineShowsAllRanksInTheOrderOfCauseAndEffect) {
  const Model model = chain(4);
  const int stages = world.size();
  const Plan planned = plan(model, spread({.stages = stages, .batch = 6, .micro_batches = 3}));
  Trainer trainer = trainer_in(world, planned, {.traced_steps = 2});
  const TensorMap rows = random_batch(model, 6, 0);
  for (int step = 0; step < 3; ++step) {
    trainer.step(own_rows(rows, planned, world));
  }
  const Timeline timeline = trainer.timelines().at(1);
  EXPECT_EQ(std::ssize(timeline.devices), stages);
  EXPECT_THAT(timeline.source, testing::HasSubstr("aligned to within"));
  EXPECT_GT(timeline.clock_error, 0);
  int messages = 0;
  for (const Span& span : timeline.spans) {
    if (span.activity != Activity::transfer) {
      continue;
    }
    ++messages;
    EXPECT_EQ(std::abs(span.from - span.to), 1);
    EXPECT_EQ(span.bytes, 2 * 6 * 4);
    ASSERT_EQ(span.producers.size(), 1U);
    const Span& producer = timeline.spans[span.producers[0]];
    EXPECT_EQ(producer.device, span.from);
    if (device_kind() == "cpu") {  // The simulated GPUs' clocks are not real ones.
      EXPECT_LE(producer.end, span.end + 2 * timeline.clock_error);
    }
  }
  EXPECT_EQ(messages, 2 * 3 * (stages - 1));
}

TEST_F(Spanning, APlanForOtherProcessesIsRefused) {
  const Model model = chain(8);
  EXPECT_ERROR(shard_of(plan(model, {.stages = 2}), world), InvalidArgument,
               "processes_per_replica");
  EXPECT_ERROR(shard_of(plan(model, {.stages = 8, .processes_per_replica = 8}), world),
               InvalidArgument, "it needs 8");
  EXPECT_ERROR(plan(model, {.stages = 3, .processes_per_replica = 2}), InvalidArgument,
               "2 processes cannot divide");
}

}  // namespace
}  // namespace millrace::test
