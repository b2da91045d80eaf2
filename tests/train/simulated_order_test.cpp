// The executor on the simulated GPU: enough order, and no more than that.

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include <millrace/data.hpp>
#include <millrace/models.hpp>

#include "train/simulated.hpp"

namespace millrace::test {
namespace {

using simgpu::Kind;
using simgpu::Operation;

bool computes(const Operation& operation) {
  return operation.kind == Kind::kernel || operation.kind == Kind::convolution ||
         operation.kind == Kind::gemm;
}

double critical_path_of_a_step(const PlanOptions& options, double forward, double backward) {
  simgpu::reset({.execution = simgpu::Execution::no_kernels});
  const Model model = chain(8);
  const Plan planned = plan(model, options);
  Attribution attribution;
  Trainer trainer(planned, devices_for(planned), Adam{}, {});
  trainer.impl().executor.set_observer(&attribution);
  const simgpu::OperationId first = simgpu::next_operation();
  trainer.step(views_of(random_batch(model, options.batch, 0)));
  const auto cost = [&](const Operation& operation) {
    const auto found = attribution.first_of.find(operation.id);
    if (found == attribution.first_of.end() ||
        found->second->kind != planning::CommandKind::compute) {
      return 0.0;
    }
    return found->second->phase == planning::Phase::forward ? forward : backward;
  };
  return simgpu::critical_path(cost, first);
}

TEST_F(Simulated, TheCriticalPathIsThePipelinesIdealOne) {
  for (const int p : {2, 4}) {
    for (const int m : {1, 3, 9}) {
      PlanOptions options{.stages = p, .batch = m, .micro_batches = m};
      EXPECT_EQ(critical_path_of_a_step(options, 1, 2), (m + p - 1) * 3) << p << " " << m;
      EXPECT_EQ(critical_path_of_a_step(options, 1, 1), (m + p - 1) * 2) << p << " " << m;
      options.schedule = "gpipe";
      EXPECT_EQ(critical_path_of_a_step(options, 1, 2), (m + p - 1) * 3) << p << " " << m;
      options.schedule = "sequential";
      EXPECT_EQ(critical_path_of_a_step(options, 1, 2), m * p * 3) << p << " " << m;
    }
  }
}

TEST_F(Simulated, CopiesAndAllButTheLastBucketAreConcurrentWithCompute) {
  simgpu::reset({.execution = simgpu::Execution::no_kernels});
  const Model model = small_resnet();
  Recipe recipe = full_house();
  recipe.plan.batch = 24;
  recipe.plan.micro_batches = 6;
  recipe.plan.bucket_bytes = 1;
  const Plan planned = plan(model, recipe.plan);
  Attribution attribution;
  Trainer trainer(planned, devices_for(planned), Adam{}, {});
  const simgpu::OperationId first = simgpu::next_operation();
  trainer.step(views_of(random_batch(model, 24, 0)));
  trainer.impl().executor.set_observer(&attribution);
  trainer.step(views_of(random_batch(model, 24, 1)));

  const std::vector<Operation> log = simgpu::operations(first);
  const auto hidden_on = [&](const Operation& transfer, int device) {
    return std::any_of(log.begin(), log.end(), [&](const Operation& other) {
      return computes(other) && other.device == device && simgpu::concurrent(transfer.id, other.id);
    });
  };
  std::map<Kind, int> seen;
  std::map<int, std::vector<bool>> buckets_hidden;
  for (const Operation& operation : log) {
    if (operation.id < attribution.first_of.begin()->first) {
      continue;
    }
    ++seen[operation.kind];
    if (operation.kind == Kind::collective) {
      buckets_hidden[operation.device].push_back(hidden_on(operation, operation.device));
    } else if (operation.kind == Kind::upload) {
      EXPECT_TRUE(hidden_on(operation, operation.device)) << operation.range;
    } else if (operation.kind == Kind::peer_copy) {
      // The pipeline is full, and so both ends are busy, but for the first and last micro-batch.
      const planning::Command& copy = attribution.command_of(operation);
      const bool at_an_end = copy.micro_batch == 0 || copy.micro_batch == 5;
      const bool from = hidden_on(operation, copy.reads[0].device);
      const bool to = hidden_on(operation, copy.writes[0].device);
      EXPECT_TRUE(at_an_end ? from || to : from && to) << operation.range;
    }
  }
  EXPECT_GT(seen[Kind::upload], 24);
  EXPECT_GT(seen[Kind::peer_copy], 24);
  ASSERT_EQ(buckets_hidden.size(), 4);
  for (const auto& [device, hidden] : buckets_hidden) {
    ASSERT_GT(hidden.size(), 2);
    EXPECT_EQ(std::count(hidden.begin(), hidden.end() - 1, false), 0) << device;
  }
}

TEST_F(Simulated, EveryKernelHasRunBeforeTheFirstCollectiveAndThatBeforeAStep) {
  // A kernel's first launch can block, and so can the first use of a communicator.
  simgpu::reset({.execution = simgpu::Execution::no_kernels});
  const Model model = small_resnet();
  const Recipe recipe = full_house();
  Trainer trainer = make_trainer(model, recipe);
  const simgpu::OperationId first_step = simgpu::next_operation();
  trainer.step(views_of(random_batch(model, recipe.plan.batch, 0)));
  EXPECT_EQ(trainer.evaluate(views_of(random_batch(model, 3, 1))).total, 3);

  std::set<std::pair<int, std::string>> loaded;
  bool communicating = false;
  std::set<void*> in_use;  // By the trainer. The test all-reduce has other streams, and has ended.
  for (const int device : {0, 1, 2, 3}) {
    const int stream = planning::stream_of(device, planning::Lane::communication);
    in_use.insert(trainer.impl().resources.stream(stream).native_handle());
  }
  const auto reduces = [&](const Operation& operation) {
    return operation.kind == Kind::collective && in_use.contains(operation.stream);
  };
  const std::vector<Operation> operations = simgpu::operations();
  EXPECT_TRUE(std::any_of(operations.begin(), operations.begin() + first_step, reduces));
  for (const Operation& operation : operations) {
    communicating = communicating || reduces(operation);
    if (computes(operation)) {
      const bool first = loaded.emplace(operation.device, operation.name).second;
      ASSERT_FALSE(first && communicating) << operation.name << " on cuda:" << operation.device;
    }
  }
}

TEST_F(Simulated, EachBucketIsReducedBeforeTheNextPieceIsIssued) {
  for (const char* schedule : {"1f1b", "zb-h1"}) {
    PlanOptions options = full_house().plan;
    options.schedule = schedule;
    const Plan planned = plan(small_resnet(), options);
    const auto& commands =
        planned.program().segment(planning::SegmentKind::forward_backward).commands;
    std::map<int, int> pieces;  // This and the next are by device.
    std::map<int, int> buckets;
    for (const planning::Command& command : commands) {
      const int device = command.device();
      if (command.kind == planning::CommandKind::collective) {
        ++buckets[device];
      } else if (command.kind == planning::CommandKind::compute && command.first_instruction > 0) {
        EXPECT_EQ(buckets[device], ++pieces[device]) << schedule << " on device " << device;
      }
    }
    EXPECT_GT(pieces[1], 0);
    EXPECT_GT(pieces[3], 0);
  }
}

TEST_F(Simulated, FiftyRandomOrdersGiveTheSameBits) {
  const Model model = small_resnet();
  Recipe recipe = full_house();
  simgpu::reset({.order = simgpu::Order::serial});
  const TensorMap expected = train(model, recipe);
  for (std::uint64_t seed = 0; seed < 50; ++seed) {
    simgpu::reset(
        {.peer_access = seed % 4 < 2 ? simgpu::PeerAccess::available : simgpu::PeerAccess::none,
         .seed = seed});
    recipe.options.graphs = seed % 2 == 0;
    ASSERT_TRUE(same_bits(train(model, recipe), expected)) << "seed " << seed;
  }
}

TEST_F(Simulated, NoBatchIsOverwrittenWhileItsCopyIsDelayed) {
  // The prediction is the input, and the label is where that is largest: a loss near 0 if they
  // match.
  constexpr int kRows = 8;
  Model model;
  const Value x = model.linear("fc", model.relu("relu", model.input("x", {4})), {4, false});
  model.cross_entropy(x, model.labels("labels"));
  Tensor identity(DType::float32, {4, 4});
  for (std::size_t i = 0; i < 4; ++i) {
    identity.values<float>()[5 * i] = 1;
  }
  simgpu::reset({.order = simgpu::Order::late_copies});
  Trainer trainer =
      make_trainer(model, {{.stages = 2, .batch = kRows, .micro_batches = 4}, Sgd{0}});
  trainer.set_weights({{"fc.weight", identity}});
  std::vector<StepResult> results;
  for (int step = 0; step < 12; ++step) {
    TensorMap batch{{"x", Tensor(DType::float32, {kRows, 4})},
                    {"labels", random_labels({kRows}, 4, step)}};
    for (std::size_t row = 0; row < kRows; ++row) {
      batch.at("x").values<float>()[4 * row + batch.at("labels").values<std::int64_t>()[row]] =
          static_cast<float>(step + 1);
    }
    results.push_back(trainer.step(views_of(batch)));
  }
  for (std::size_t step = 0; step < results.size(); ++step) {
    EXPECT_EQ(results[step].accuracy(), 1);
    EXPECT_NEAR(results[step].loss(), std::log1p(3 * std::exp(-1.0 - step)), 1e-6);
  }
}

TEST_F(Simulated, ALoadersPinnedBuffersOutlastDelayedCopiesAndNeedNoMore) {
  const auto rows = synthetic_dataset({.rows = 24, .image_size = 2, .channels = 1, .classes = 4});
  const Model model = models::mlp({.image_size = 2,
                                   .channels = 1,
                                   .classes = 4,
                                   .input = rows->input_options(),
                                   .widths = {4}});
  simgpu::reset({.order = simgpu::Order::late_copies});
  const auto weights_after_training = [&](Residence residence) {
    const Devices devices = open_devices("cuda:0,cuda:1");
    Trainer trainer(plan(model, {.stages = 2, .batch = 8, .micro_batches = 2}), devices, Sgd{0.1});
    LoaderOptions options{.batch = 8, .workers = 2};
    if (residence == Residence::pinned) {
      options.devices = devices;
    }
    Loader loader(rows, options);
    const simgpu::Counters start = simgpu::counters();
    for (int step = 0; step < 20; ++step) {
      const Batch& batch = loader.next();
      EXPECT_EQ(batch.at("images").residence, residence);
      trainer.step(batch);
    }
    EXPECT_EQ((simgpu::counters() - start).allocations, 0);
    return trainer.weights();
  };
  EXPECT_TRUE(same_bits(weights_after_training(Residence::pinned),
                        weights_after_training(Residence::host)));
}

/// Confines each command to its declared ranges, and turns dead tensors into NaN.
class Confinement : public runtime::Observer {
 public:
  explicit Confinement(const runtime::Resources& resources) : resources_(resources) {}

  void before(planning::SegmentKind segment, const planning::Command& command) override {
    if (!command.runs_kernels()) {
      return;
    }
    void* stream = resources_.stream(command.stream).native_handle();
    const planning::Program& program = resources_.program();
    const std::int64_t first_dead = program.layout_of(command.device()).workspace;
    for (const planning::Range& range : command.writes) {
      const auto same = [&](const planning::Range& read) { return read.begin == range.begin; };
      const bool continues = command.first_instruction > 0 &&
                             command.kind == planning::CommandKind::compute &&
                             range.begin == program.activations(segment, command.stage).scratch;
      if (range.begin >= first_dead && !continues &&
          std::none_of(command.reads.begin(), command.reads.end(), same)) {
        simgpu::poison(stream, addresses({range})[0]);
      }
    }
    simgpu::restrict(stream, addresses(command.reads), addresses(command.writes));
  }

  void after(planning::SegmentKind /*segment*/, const planning::Command& command) override {
    simgpu::unrestrict(resources_.stream(command.stream).native_handle());
  }

 private:
  [[nodiscard]] std::vector<simgpu::Range> addresses(
      const std::vector<planning::Range>& ranges) const {
    std::vector<simgpu::Range> result;
    result.reserve(ranges.size());
    for (const planning::Range& range : ranges) {
      result.push_back({resources_.at(range.device, range.begin), range.bytes()});
    }
    return result;
  }

  const runtime::Resources& resources_;
};

TEST_F(Simulated, CommandsTouchOnlyTheirDeclaredRangesAndNoDeadTensor) {
  for (int seed = 0; seed < 4; ++seed) {
    const Model model = random_dag(seed);
    Recipe recipe = full_house();
    recipe.plan.batch = 13;
    recipe.plan.split_before = random_cuts(model, 1, seed);
    recipe.plan.recompute = seed % 2 == 1;
    recipe.plan.precision = seed < 2 ? Precision::fp32 : Precision::bf16;
    const Plan planned = plan(model, recipe.plan);
    Trainer trainer(planned, devices_for(planned), recipe.optimizer, recipe.options);
    Confinement confinement(trainer.impl().resources);
    trainer.impl().executor.set_observer(&confinement);
    for (int step = 0; step < recipe.steps; ++step) {
      trainer.step(views_of(random_batch(model, 13, step)));
      EXPECT_TRUE(std::isfinite(trainer.evaluate(views_of(random_batch(model, 4, 9))).loss));
    }
    EXPECT_TRUE(same_bits(trainer.weights(), train(model, recipe))) << "DAG " << seed;
  }
}

TEST_F(Simulated, WeightGradientsRunBesideTheNextKernelsWithoutARace) {
  const Model model = models::resnet18({.image_size = 32, .classes = 4});
  for (const bool graphs : {true, false}) {
    simgpu::reset({.execution = simgpu::Execution::no_kernels});
    Trainer trainer = make_trainer(model, {{.batch = 2}, Sgd{}, {.graphs = graphs}});
    simgpu::set_execution(simgpu::Execution::own_kernels);
    const simgpu::OperationId first = simgpu::next_operation();
    trainer.forward_backward(views_of(random_batch(model, 2, 0)));
    trainer.impl().executor.synchronize();
    int beside = 0;
    std::optional<simgpu::OperationId> open;
    for (const simgpu::Operation& operation : simgpu::operations(first)) {
      if (operation.name == "convolution_weight_gradient") {
        open = operation.id;
      } else if (open && operation.name == "convolution_input_gradient") {
        beside += simgpu::ordered(*open, operation.id) ? 0 : 1;
      }
    }
    EXPECT_GE(beside, 10) << "of 20 convolutions";
  }
}

}  // namespace
}  // namespace millrace::test
