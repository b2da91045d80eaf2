// How an ensemble feeds its devices, as the simulated GPU records it.

#include <cmath>

#include <millrace/ensemble.hpp>

#include "train/simulated.hpp"

namespace millrace::test {
namespace {

TEST_F(Simulated, EightMembersTakeFourLaunchesEachAndUploadTheSameBytesAtOnce) {
  constexpr int kMembers = 8;
  constexpr std::int64_t kInputBytes = std::int64_t{16} * 1000 * 4;
  simgpu::reset({.devices = kMembers, .execution = simgpu::Execution::no_kernels});
  Model model;
  Value x = model.input("x", {1000});
  for (int layer = 0; layer < 10; ++layer) {
    x = model.linear("fc" + std::to_string(layer), x, {.features = 1000});
  }
  model.mse(x, model.labels("labels"));
  Ensemble ensemble(plan(model, {.batch = 16, .optimizer_states = 0}),
                    open_devices(default_devices()), kMembers, Sgd{});
  std::vector<simgpu::Counters> before;
  before.reserve(kMembers);
  for (int device = 0; device < kMembers; ++device) {
    before.push_back(simgpu::counters(device));
  }
  const simgpu::OperationId first = simgpu::next_operation();
  ensemble.step(views_of(random_batch(model, 16, 0)));

  std::vector<simgpu::Operation> uploads = simgpu::operations(first);
  std::erase_if(uploads, [](const simgpu::Operation& operation) {
    return operation.kind != simgpu::Kind::upload || operation.bytes != kInputBytes;
  });
  ASSERT_EQ(uploads.size(), kMembers);
  for (int device = 0; device < kMembers; ++device) {
    const simgpu::Counters used = simgpu::counters(device) - before[device];
    EXPECT_LE(used.graph_launches + used.kernel_launches, 4);
    EXPECT_GT(used.graph_launches, 0);
    EXPECT_EQ(used.allocations, 0);
    EXPECT_EQ(uploads[device].device, device);
    EXPECT_NE(uploads[device].source, nullptr);
    EXPECT_EQ(uploads[device].source, uploads[0].source);
    for (int other = 0; other < device; ++other) {
      EXPECT_TRUE(simgpu::concurrent(uploads[device].id, uploads[other].id));
    }
  }
}

TEST_F(Simulated, TheHostWaitsOnlyBeforeItFeedsTheFirstMember) {
  const Model model = chain(2);
  Ensemble ensemble(plan(model, {.batch = 4}), open_devices(default_devices()), 6, Adam{},
                    {.clip_grad_norm = 1});
  const TensorMap batch = random_batch(model, 4, 0);
  std::vector<simgpu::OperationId> starts;
  int waits = 0;
  for (int step = 0; step < 8; ++step) {
    const std::size_t earlier = simgpu::host_waits().size();
    starts.push_back(simgpu::next_operation());
    ensemble.step(views_of(batch));
    const std::vector<simgpu::HostWait> all = simgpu::host_waits();
    for (std::size_t i = earlier; i < all.size(); ++i, ++waits) {
      ASSERT_GT(step, 1);
      EXPECT_EQ(all[i].next_operation, starts[step]);
      EXPECT_TRUE(all[i].awaited.empty() || all[i].awaited.back() < starts[step - 2]);
    }
  }
  EXPECT_GT(waits, 0) << "the host must not run ahead without bound";
}

TEST_F(Simulated, NoMemberSeesABatchOverwrittenWhileCopiesAreDelayed) {
  simgpu::reset({.order = simgpu::Order::late_copies});
  Model model;
  model.cross_entropy(model.linear("fc", model.input("x", {2}), {.features = 2, .bias = false}),
                      model.labels("labels"));
  Ensemble ensemble(plan(model, {.batch = 2, .micro_batches = 2}), open_devices(default_devices()),
                    5, Sgd{0});
  const std::array<float, 4> identity{1, 0, 0, 1};
  for (int member = 0; member < ensemble.size(); ++member) {
    ensemble.member(member).set_weights(
        {{"fc.weight", Tensor(TensorView{identity.data(), DType::float32, {2, 2}})}});
  }
  // A row holds the step's number at its label, so the loss tells which batch arrived.
  std::vector<std::vector<StepResult>> results;
  for (int step = 1; step <= 10; ++step) {
    const std::array<std::int64_t, 2> labels{step % 2, 1 - step % 2};
    std::array<float, 4> x{};
    x[labels[0]] = x[2 + labels[1]] = static_cast<float>(step) / 4;
    results.push_back(ensemble.step({{"x", {x.data(), DType::float32, {2, 2}}},
                                     {"labels", {labels.data(), DType::int64, {2}}}}));
  }
  for (const std::vector<StepResult>& members : results) {
    for (const StepResult& step : members) {
      EXPECT_NEAR(step.loss(), std::log1p(std::exp(static_cast<double>(step.index()) / -4)), 1e-6);
    }
  }
}

TEST_F(Simulated, TheMemberThatDoesNotFitIsNamed) {
  const Plan planned = plan(chain(2), {.batch = 2, .workspace_bytes = 64 << 20});
  simgpu::reset(
      {.devices = 1, .memory_bytes = simgpu::kContextBytes + ((512 + 2 * 128 + 100) << 20)});
  EXPECT_ERROR(Ensemble(planned, open_devices("cuda:0"), 3), OutOfMemory, "member 2", "cuda:0",
               "fewer members");
}

}  // namespace
}  // namespace millrace::test
