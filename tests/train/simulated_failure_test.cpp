// Machines that are unusual, broken or failing.

#include <gmock/gmock.h>

#include <millrace/ensemble.hpp>

#include "train/simulated.hpp"

namespace millrace::test {
namespace {

TEST_F(Simulated, RunningOnTheSecondGpuAloneNeverTouchesTheFirst) {
  const Model model = small_resnet();
  {
    Trainer trainer(plan(model, {.stages = 2, .batch = 8}), open_devices("cuda:1,cuda:1"));
    EXPECT_GT(trainer.step(views_of(random_batch(model, 8, 0))).loss(), 0);
    EXPECT_EQ(trainer.evaluate(views_of(random_batch(model, 3, 1))).total, 3);
    EXPECT_EQ(simgpu::current_context(), std::nullopt);
  }
  EXPECT_EQ(simgpu::counters(0).contexts, 0);
  EXPECT_EQ(simgpu::counters(1).contexts, 1);
  EXPECT_EQ(simgpu::current_context(), std::nullopt);
}

TEST_F(Simulated, ACorruptingPeerLinkIsNoticedAndBypassed) {
  const Model model = small_resnet();
  const Recipe recipe{{.stages = 2, .batch = 8}};
  const TensorMap expected = train(model, recipe);
  simgpu::reset({.peer_access = simgpu::PeerAccess::corrupting});
  std::string warnings;
  const Plan planned = plan(model, recipe.plan);
  const Devices devices =
      devices_for(planned, {.on_warning = [&](const std::string& text) { warnings += text; }});
  Trainer trainer(planned, devices, recipe.optimizer);
  for (int step = 0; step < recipe.steps; ++step) {
    trainer.step(views_of(random_batch(model, 8, step)));
  }
  EXPECT_TRUE(same_bits(trainer.weights(), expected));
  EXPECT_NE(warnings.find("through the host"), std::string::npos) << warnings;
}

TEST_F(Simulated, AFailedCaptureIsReportedAndTrainingGoesOnWithout) {
  const Model model = small_resnet();
  Recipe recipe = full_house();
  const TensorMap expected = train(model, recipe);
  simgpu::reset();
  simgpu::fail_captures();
  std::vector<std::string> warnings;
  recipe.options.suggest_precision = false;
  recipe.options.on_warning = [&](const std::string& text) { warnings.push_back(text); };
  EXPECT_TRUE(same_bits(train(model, recipe), expected));
  EXPECT_EQ(simgpu::counters().graph_launches, 0);
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_NE(warnings[0].find("graph"), std::string::npos);
}

TEST_F(Simulated, AKernelsFaultThrowsAtALaterCallAndNamesItsStep) {
  const Model model = chain(3);
  Trainer trainer = make_trainer(model, {{.stages = 2, .batch = 4}});
  const TensorMap batch = random_batch(model, 4, 0);
  const StepResult first = trainer.step(views_of(batch));
  trainer.synchronize();
  simgpu::fail_kernel(1);
  EXPECT_ERROR(trainer.step(views_of(batch)).loss(), DeviceError, "step 2", "illegal");
  EXPECT_ERROR(trainer.weights(), DeviceError, "step 2");
  EXPECT_GT(first.loss(), 0);
}

/// Breaks the machine after a good step. The next must throw, and everything must close.
void expect_a_named_end(const std::function<void()>& sabotage, const char* cause) {
  const Model model = small_resnet();
  const Recipe recipe = full_house();
  const Plan planned = plan(model, recipe.plan);
  std::vector<std::string> heard;
  {
    Trainer trainer(planned, devices_for(planned, {.timeout_seconds = 0.5,
                                                   .on_failure = [&](const std::string& text) {
                                                     heard.push_back(text);
                                                   }}));
    const TensorMap batch = random_batch(model, recipe.plan.batch, 0);
    const StepResult first = trainer.step(views_of(batch));
    trainer.synchronize();
    sabotage();
    EXPECT_ERROR(trainer.step(views_of(batch)).loss(), DeviceError, "step 2", cause);
    EXPECT_ERROR(trainer.weights(), DeviceError, cause);
    EXPECT_GT(first.loss(), 0);
  }
  EXPECT_THAT(heard, testing::ElementsAre(testing::HasSubstr(cause)));
}

TEST_F(Simulated, AFaultOnOneGpuEndsTheReplicasThatWaitForIt) {
  for (const int device : {0, 3}) {
    simgpu::reset();
    expect_a_named_end([&] { simgpu::fail_kernel(device); }, "cudaErrorIllegalAddress");
    EXPECT_EQ(simgpu::counters().live_handles, 0);
  }
}

TEST_F(Simulated, AnErrorOfNcclsOwnEndsTheStep) {
  expect_a_named_end([] { simgpu::fail_network(simgpu::Outage::reported, 2); },
                     "the network failed");
}

TEST_F(Simulated, ACollectiveThatStallsEndsTheStep) {
  expect_a_named_end([] { simgpu::fail_network(simgpu::Outage::silent, 2); },
                     "ncclAllReduce has not ended 0.5 s after all 2 ranks entered it");
}

TEST_F(Simulated, TheMemoryCheckCountsWhatTheLibrariesHaveTaken) {
  const Model model = small_resnet();
  const Recipe recipe{{.replicas = 2, .batch = 4, .workspace_bytes = 1 << 30}, Adam{}, {}, 1};
  const std::int64_t arena = plan(model, recipe.plan).memory()[0].total();
  // Three cuDNN handles, one of cuBLAS, a communicator, and the reserve for graphs and kernels.
  const std::int64_t enough = arena + simgpu::kContextBytes + 4 * simgpu::kLibraryHandleBytes +
                              simgpu::kCommunicatorBytes + (512 << 20);
  simgpu::reset({.memory_bytes = enough - 1});
  EXPECT_ERROR(train(model, recipe), OutOfMemory, "the plan needs", "512.0 MiB must stay");
  simgpu::reset({.memory_bytes = enough});
  EXPECT_NO_THROW(static_cast<void>(train(model, recipe)));
  EXPECT_GT(simgpu::counters().graph_launches, 0);
}

TEST_F(Simulated, SaysOnceThatFp32IsSlowWhereThereIsBf16) {
  const auto warnings_for = [](const char* gpu, const PlanOptions& options) {
    simgpu::reset({.profile = gpu});
    std::vector<std::string> warnings;
    const Ensemble members(
        plan(chain(2), options), open_devices("cuda:0,cuda:1"), 2, Adam{},
        {.on_warning = [&](const std::string& text) { warnings.push_back(text); }});
    return warnings;
  };
  EXPECT_THAT(warnings_for("h100", {}), testing::ElementsAre(testing::HasSubstr("to bf16")));
  EXPECT_THAT(warnings_for("h100", {.precision = Precision::tf32}), testing::IsEmpty());
  EXPECT_THAT(warnings_for("t4", {}), testing::IsEmpty());
}

TEST_F(Simulated, ReplicasOnOneGpuAndTensorsTooLargeForCudnnAreRefused) {
  EXPECT_ERROR(Trainer(plan(chain(2), {.replicas = 2}), open_devices("cuda:0,cuda:0")),
               InvalidArgument, "cuda:0", "NCCL");
  simgpu::reset({.execution = simgpu::Execution::no_kernels});
  Model model;
  const Value x =
      model.conv2d("wide", model.input("x", {512, 512, 1}), {.channels = 1024, .kernel = 1});
  model.mse(model.global_average_pool("average", x), model.labels("labels"));
  EXPECT_ERROR(make_trainer(model, {{.batch = 9}}), InvalidArgument, "'wide'", "cuDNN",
               "micro-batch");
}

/// Either the run throws one of the library's errors, or it got around the failure and is right.
void expect_clean_outcome(const Model& model, const Recipe& recipe, const TensorMap& expected,
                          std::int64_t nth) {
  try {
    EXPECT_TRUE(same_bits(train(model, recipe), expected)) << "failure " << nth;
  } catch (const Error& error) {
    EXPECT_STRNE(error.what(), "");
  }
  EXPECT_EQ(simgpu::violations(), std::vector<std::string>()) << "failure " << nth;
  EXPECT_EQ(simgpu::counters().live_handles, 0) << "failure " << nth;
  EXPECT_EQ(simgpu::current_context(), std::nullopt) << "failure " << nth;
}

Model tiny_convolution() {
  Model model;
  const Value x = model.conv2d("conv", model.input("x", {2, 2, 1}), {.channels = 2, .kernel = 2});
  model.cross_entropy(model.linear("fc", model.flatten("flat", x), {3}), model.labels("labels"));
  return model;
}

TEST_F(Simulated, AFailureOfAnyCallIsAnErrorWithNoHangOrLeak) {
  const Model model = tiny_convolution();
  const Recipe recipe{{.stages = 2, .replicas = 2, .batch = 2}, Sgd{}, {.clip_grad_norm = 1}, 1};
  const TensorMap expected = train(model, recipe);
  const std::int64_t calls = simgpu::api_calls();
  const int stride = simgpu::number_setting("MILLRACE_FAILURE_STRIDE", 37);
  for (std::int64_t nth = 1; nth <= calls && !HasFailure(); nth += stride) {
    simgpu::reset();
    simgpu::fail_call(nth);
    expect_clean_outcome(model, recipe, expected, nth);
  }
}

TEST_F(Simulated, RunningOutOfMemoryAtAnyAllocationIsARefusal) {
  const Model model = tiny_convolution();
  const Recipe recipe{{.stages = 2, .replicas = 2, .batch = 2}, Sgd{}, {}, 0};
  EXPECT_TRUE(same_bits(train(model, recipe), initial_weights(model, 0)));
  const std::int64_t allocations = simgpu::counters().allocations;
  for (std::int64_t nth = 1; nth <= allocations; ++nth) {
    simgpu::reset();
    simgpu::fail_allocation(nth);
    EXPECT_ERROR(train(model, recipe), OutOfMemory, "memory");
    EXPECT_EQ(simgpu::counters().live_handles, 0);
  }
}

}  // namespace
}  // namespace millrace::test
