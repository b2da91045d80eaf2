// A caller with GPU memory and streams of its own. The simulated GPU reports any race with them.

#include <cstring>
#include <thread>
#include <utility>

#include <cuda_runtime_api.h>

#include <millrace/ensemble.hpp>

#include "train/simulated.hpp"

namespace millrace::test {
namespace {

/// Someone else's CUDA code, on one GPU.
class Caller {
 public:
  explicit Caller(int gpu) : gpu_(gpu) {
    ok(cudaSetDevice(gpu));
    ok(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0));
    ok(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming));
  }
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  ~Caller() {
    ok(cudaStreamSynchronize(stream));
    for (const auto& entry : fields_) {
      ok(cudaFree(entry.second));
    }
    for (void* memory : pinned_) {
      ok(cudaFreeHost(memory));
    }
    ok(cudaEventDestroy(event_));
    ok(cudaStreamDestroy(stream));
  }

  static void ok(cudaError_t status) { EXPECT_EQ(status, cudaSuccess); }

  void* pinned(std::int64_t bytes) {
    ok(cudaHostAlloc(&pinned_.emplace_back(), bytes, cudaHostAllocPortable));
    return pinned_.back();
  }

  void write(void* destination, const void* host, std::int64_t bytes) {
    const void* source = std::memcpy(pinned(bytes), host, bytes);
    ok(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyHostToDevice, stream));
  }

  /// Enqueues copies into one buffer for each field, which every batch shares.
  Batch produce(const TensorMap& tensors) {
    Batch batch = views_of(tensors);
    for (auto& [name, view] : batch) {
      if (fields_[name] == nullptr) {
        ok(cudaMalloc(&fields_[name], 2 * view.bytes()));
      }
      write(fields_[name], view.data, view.bytes());
      view = {fields_[name], view.dtype, view.shape, Residence::gpu, gpu_};
    }
    return batch;
  }

  cudaEvent_t now() {
    ok(cudaEventRecord(event_, stream));
    return event_;
  }

  cudaStream_t stream = nullptr;

 private:
  int gpu_;
  cudaEvent_t event_ = nullptr;
  std::map<std::string, void*> fields_;
  std::vector<void*> pinned_;
};

TEST_F(Simulated, BatchesFromACallersStreamTrainToTheSameBitsWithoutTheHostWaiting) {
  const Model model = small_resnet();
  const Recipe recipe = full_house();
  const TensorMap expected = train(model, recipe);
  for (const simgpu::Order order : {simgpu::Order::random, simgpu::Order::late_copies}) {
    simgpu::reset({.order = order});
    Caller caller(2);
    Trainer trainer = make_trainer(model, recipe);
    const std::int64_t waits = simgpu::counters().host_waits;
    for (int step = 0; step < recipe.steps; ++step) {
      const Batch batch = caller.produce(random_batch(model, 11, step));
      trainer.run_after(caller.now());
      trainer.step(batch).wait_for_batch(caller.stream);
    }
    EXPECT_EQ(simgpu::counters().host_waits, waits);
    const TensorMap rows = random_batch(model, 5, 7);  // The last micro-batch is padded.
    const Batch on_gpu = caller.produce(rows);
    trainer.run_after(caller.now());
    EXPECT_EQ(trainer.evaluate(on_gpu).loss, trainer.evaluate(views_of(rows)).loss);
    EXPECT_TRUE(same_bits(trainer.weights(), expected));
    EXPECT_EQ(simgpu::current_context(), 2);
  }
}

TEST_F(Simulated, ACallerThatDoesNotOrderItsStreamRaces) {
  simgpu::reset({.print_violations = false});
  const Model model = chain(2);
  Caller caller(0);
  Trainer trainer = make_trainer(model, {{.batch = 4}});
  const Batch batch = caller.produce(random_batch(model, 4, 0));
  try {
    trainer.step(batch);
    Caller::ok(cudaStreamSynchronize(caller.stream));
    trainer.synchronize();
  } catch (const NumericError&) {  // It may have read the buffer before it was filled.
  }
  EXPECT_FALSE(simgpu::violations().empty());
}

TEST_F(Simulated, CommittedValuesReachTheBf16CopiesOfFrozenParametersToo) {
  const Model model = small_resnet();
  const TensorMap batch = random_batch(model, 4, 0);
  Recipe recipe{{.batch = 4, .precision = Precision::bf16}};
  recipe.plan.parameter_groups = {{.names = {"block.first"}, .frozen = true}};
  Trainer expected = make_trainer(model, recipe);
  expected.forward_backward(views_of(batch));
  expected.update();
  expected.synchronize();

  // The caller's "optimizer" copies the other trainer's result.
  Caller caller(0);
  recipe.options.seed = 1;
  Trainer trainer = make_trainer(model, recipe);
  trainer.forward_backward(views_of(batch));
  trainer.run_before(caller.stream);
  const std::vector<ParameterView> sources = expected.parameters();
  const std::vector<ParameterView> views = trainer.parameters();
  for (std::size_t i = 0; i < views.size(); ++i) {
    EXPECT_EQ(views[i].gpu, 0);
    EXPECT_EQ(views[i].gradients == nullptr, views[i].name.starts_with("block.first."));
    Caller::ok(cudaMemcpyAsync(views[i].values, sources[i].values, views[i].extent * sizeof(float),
                               cudaMemcpyDeviceToDevice, caller.stream));
  }
  trainer.run_after(caller.now());
  trainer.commit_parameters();
  trainer.forward_backward(views_of(batch));

  Trainer fresh = make_trainer(model, recipe);  // It draws the same dropout masks.
  fresh.step(views_of(batch));
  fresh.set_weights(expected.weights());
  fresh.forward_backward(views_of(batch));
  EXPECT_TRUE(same_bits(trainer.gradients(), fresh.gradients()));
}

TEST_F(Simulated, CommittingAtOnceWaitsForTheAllReduce) {
  const Model model = small_resnet();
  Recipe recipe = full_house();
  for (const bool sharded : {false, true}) {
    recipe.plan.shard_optimizer = sharded;
    Trainer trainer = make_trainer(model, recipe);
    const TensorMap batch = random_batch(model, 11, 0);
    trainer.forward_backward(views_of(batch));
    trainer.commit_parameters();
    trainer.step(views_of(batch));
    trainer.commit_parameters();
    EXPECT_EQ(trainer.step(views_of(batch)).index(), 3);
    trainer.synchronize();
  }
}

TEST_F(Simulated, AViewThatMisstatesItsMemoryIsRefusedAndTrainingGoesOn) {
  const Model model = chain(2);
  const TensorMap rows = random_batch(model, 4, 0);
  Caller caller(1);
  Trainer trainer = make_trainer(model, {{.batch = 4}});
  const Batch on_gpu = caller.produce(rows);
  const auto step = [&](const void* data, Residence residence, int gpu) {
    Batch batch = views_of(rows);
    batch.at("x") = {data, DType::float32, rows.at("x").shape(), residence, gpu};
    return trainer.step(batch);
  };
  const void* plain = rows.at("x").view().data;
  EXPECT_ERROR(step(on_gpu.at("x").data, Residence::host, 0), DataError, "'x' lies on cuda:1");
  EXPECT_ERROR(step(on_gpu.at("x").data, Residence::gpu, 0), DataError, "its gpu to 1");
  EXPECT_ERROR(step(plain, Residence::gpu, 0), DataError, "plain host memory");
  EXPECT_ERROR(step(plain, Residence::pinned, 0), DataError, "pin it");
  EXPECT_ERROR(step(caller.pinned(256), Residence::gpu, 0), DataError, "pinned host memory");
  EXPECT_ERROR(trainer.run_after(nullptr), InvalidArgument, "no event");
  EXPECT_EQ(step(plain, Residence::host, 0).index(), 1);
}

TEST_F(Simulated, ALabelOutOfRangeInGpuMemoryStopsTheRun) {
  const Model model = chain(2);
  for (const std::int64_t label : {std::int64_t{-1}, std::int64_t{4}, std::int64_t{1} << 32}) {
    TensorMap rows = random_batch(model, 4, 0);
    rows.at("labels").values<std::int64_t>()[2] = label;
    Caller caller(0);
    Trainer trainer = make_trainer(model, {{.batch = 4}});
    const Batch batch = caller.produce(rows);
    trainer.run_after(caller.now());
    EXPECT_ERROR(trainer.step(batch).loss(), NumericError, "labels outside the model's classes");
  }
}

TEST_F(Simulated, EvaluationRefusesALabelOutOfRangeInGpuMemoryAndGoesOn) {
  const Model model = chain(2);
  TensorMap rows = random_batch(model, 7, 0);
  Caller caller(1);
  Trainer trainer = make_trainer(model, {{.batch = 4}});
  const double expected = trainer.evaluate(views_of(rows)).loss;
  const auto evaluate = [&] {
    const Batch batch = caller.produce(rows);
    trainer.run_after(caller.now());
    return trainer.evaluate(batch).loss;
  };
  const std::int64_t label = std::exchange(rows.at("labels").values<std::int64_t>()[6], 4);
  EXPECT_ERROR(evaluate(), DataError, "row 6 of 'labels' holds the label 4");
  rows.at("labels").values<std::int64_t>()[6] = label;
  EXPECT_EQ(evaluate(), expected);
}

TEST_F(Simulated, AnEnsembleScoresItsAverageAgainstTargetsInGpuMemory) {
  for (const Model& model : {chain(2), two_input_regressor()}) {
    const TensorMap rows = random_batch(model, 5, 0);
    Caller caller(2);
    Ensemble ensemble(plan(model, {.batch = 4}), open_devices("cuda:0,cuda:1"), 2);
    const Batch batch = caller.produce(rows);
    for (int member = 0; member < ensemble.size(); ++member) {
      ensemble.member(member).run_after(caller.now());
    }
    const double loss = ensemble.evaluate(batch).average.loss;
    EXPECT_EQ(loss, ensemble.evaluate(views_of(rows)).average.loss);
  }
}

TEST_F(Simulated, HoldingAStreamFromAThreadWithoutAContextOpensNoOtherGpu) {
  const Model model = chain(2);
  const Caller caller(1);
  Trainer trainer(plan(model, {.batch = 4}), open_devices("cuda:1"));
  const std::int64_t contexts = simgpu::counters().contexts;
  std::thread([&] {
    trainer.step(views_of(random_batch(model, 4, 0))).wait_for_batch(caller.stream);
    trainer.run_before(caller.stream);
    EXPECT_EQ(simgpu::current_context(), std::nullopt);
  }).join();
  EXPECT_EQ(simgpu::counters().contexts, contexts);
}

TEST_F(Simulated, PinnedMemoryOutlivesTheUploadsThatFollowAFailedStep) {
  simgpu::reset({.order = simgpu::Order::late_copies});
  const Model model = chain(2);
  const Plan planned = plan(model, {.batch = 4});
  const Devices devices = devices_for(planned);
  Trainer trainer(planned, devices);
  const TensorMap rows = random_batch(model, 4, 0);
  std::weak_ptr<std::byte> latest;
  std::vector<StepResult> results;
  for (int step = 0; step < 2; ++step) {
    Batch batch = views_of(rows);
    const std::shared_ptr<std::byte> memory = devices.allocate_pinned(batch.at("x").bytes());
    std::memset(memory.get(), 0xFF, batch.at("x").bytes());  // NaN.
    batch.at("x") = {memory.get(), DType::float32, {4, 6}, Residence::pinned, 0, memory};
    latest = memory;
    results.push_back(trainer.step(batch));
  }
  EXPECT_ERROR(results[0].loss(), NumericError, "step 1");
  EXPECT_ERROR(results[1].wait_for_batch(), NumericError, "step 1");
  EXPECT_FALSE(latest.expired());
}

}  // namespace
}  // namespace millrace::test
