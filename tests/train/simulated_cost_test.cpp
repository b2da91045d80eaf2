// What a step costs in calls and bytes, as the simulated GPU counts them.

#include <millrace/models.hpp>

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

#include "train/simulated.hpp"

namespace millrace::test {
namespace {

Model resnet50_on_bytes(int size) {
  return models::resnet50({.image_size = size, .input = {.dtype = DType::uint8}});
}

/// The counts for one step, once the executor has cycled through its pinned blocks.
simgpu::Counters steady_step(const Model& model, const Recipe& recipe, int earlier_steps) {
  Trainer trainer = make_trainer(model, recipe);
  const TensorMap batch = random_batch(model, recipe.plan.batch, 0);
  for (int step = 0; step < earlier_steps; ++step) {
    trainer.step(views_of(batch));
  }
  trainer.synchronize();
  const simgpu::Counters before = simgpu::counters();
  trainer.step(views_of(batch));
  trainer.synchronize();
  return simgpu::counters() - before;
}

TEST_F(Simulated, ASteadyStepAllocatesNothingAndNeverWaitsForItself) {
  const Model model = small_resnet();
  const Recipe recipe = full_house();
  Trainer trainer = make_trainer(model, recipe);
  const TensorMap batch = random_batch(model, recipe.plan.batch, 0);
  const simgpu::Counters start = simgpu::counters();
  std::vector<simgpu::OperationId> step_starts;
  int waits = 0;
  for (int step = 0; step < 8; ++step) {
    const std::size_t earlier_waits = simgpu::host_waits().size();
    step_starts.push_back(simgpu::next_operation());
    trainer.step(views_of(batch));
    const std::vector<simgpu::HostWait> all = simgpu::host_waits();
    for (std::size_t i = earlier_waits; i < all.size(); ++i, ++waits) {
      // It leaves the step before alone too, so the devices always have work queued.
      ASSERT_GT(step, 0);
      EXPECT_TRUE(all[i].awaited.empty() || all[i].awaited.back() < step_starts[step - 1]);
    }
  }
  EXPECT_GT(waits, 0) << "the host must not run ahead without bound";
  const simgpu::Counters used = simgpu::counters() - start;
  EXPECT_EQ(used.allocations, 0);
  EXPECT_EQ(used.captures, 0);
  EXPECT_EQ(used.convolution_plans, 0);
  EXPECT_EQ(used.kernel_launches, 0);
}

/// Memory that notes which threads read it, by a fault on each page.
class WatchedPages {
 public:
  explicit WatchedPages(std::size_t bytes)
      : bytes_(bytes),
        data_(::mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    struct sigaction action {};
    action.sa_flags = SA_SIGINFO;
    action.sa_sigaction = [](int /*signal*/, siginfo_t* info, void* /*context*/) {
      ++(::gettid() == ::getpid() ? on_main_thread : on_other_threads);
      const auto page = reinterpret_cast<std::uintptr_t>(info->si_addr) & ~std::uintptr_t{4095};
      if (::mprotect(reinterpret_cast<void*>(page), 4096, PROT_READ) != 0) {
        std::abort();
      }
    };
    ::sigaction(SIGSEGV, &action, &earlier_);
  }
  WatchedPages(const WatchedPages&) = delete;
  ~WatchedPages() {
    ::sigaction(SIGSEGV, &earlier_, nullptr);
    ::munmap(data_, bytes_);
  }

  [[nodiscard]] const void* data() const { return data_; }

  static inline std::atomic<int> on_main_thread = 0;
  static inline std::atomic<int> on_other_threads = 0;

 private:
  std::size_t bytes_;
  void* data_;
  struct sigaction earlier_ {};
};

TEST_F(Simulated, ALargePageableBatchIsCopiedByOtherThreadsBeforeTheCallReturns) {
  simgpu::reset({.execution = simgpu::Execution::no_kernels});
  Model model;
  model.cross_entropy(model.linear("fc", model.input("x", {1 << 16}), {2}), model.labels("labels"));
  Trainer trainer = make_trainer(model, {{.batch = 32, .micro_batches = 4}});
  const Tensor labels(DType::int64, {32});
  const WatchedPages rows(8 << 20);
  trainer.step({{"x", {rows.data(), DType::float32, {32, 1 << 16}}}, {"labels", labels.view()}});
  EXPECT_EQ(WatchedPages::on_main_thread, 0);
  EXPECT_GE(WatchedPages::on_other_threads, (8 << 20) / 4096);
}

TEST_F(Simulated, ResNet50UploadsItsBatchAndTakesThreeLaunches) {
  simgpu::reset({.execution = simgpu::Execution::no_kernels});
  const simgpu::Counters step =
      steady_step(resnet50_on_bytes(224), {{.batch = 8, .precision = Precision::bf16}}, 1);
  EXPECT_EQ(step.graph_launches + step.kernel_launches, 3);
  EXPECT_LE(step.graph_launches + step.kernel_launches + step.copies, 10);
  EXPECT_NEAR(static_cast<double>(step.bytes_uploaded) / (8 * (224 * 224 * 3 + 8)), 1, 0.01);
  EXPECT_EQ(step.bytes_downloaded, 8 * (4 + 4) + 4);  // Each row's loss and hit, and one flag.
}

TEST_F(Simulated, GraphsDoNotMultiplyWithTheMicroBatches) {
  const auto captures = [](int micro_batches) {
    simgpu::reset({.execution = simgpu::Execution::no_kernels});
    const Trainer trainer = make_trainer(
        chain(4), {{.stages = 3, .batch = 2 * micro_batches, .micro_batches = micro_batches}});
    return simgpu::counters().captures;
  };
  EXPECT_EQ(captures(64), captures(4));
}

TEST_F(Simulated, PlannedMemoryIsWhatIsAllocated) {
  const Trainer trainer = make_trainer(small_resnet(), full_house());
  for (int device = 0; device < 4; ++device) {
    EXPECT_EQ(simgpu::counters(device).live_bytes, trainer.plan().memory()[device].total());
  }
}

TEST_F(Simulated, ResNet50MovesUnder330MegabytesPerImageAsItsPlanSays) {
  constexpr std::int64_t kRows = 4;
  const Model model = resnet50_on_bytes(224);
  simgpu::reset({.execution = simgpu::Execution::no_kernels});
  Trainer trainer = make_trainer(model, {{.batch = kRows, .precision = Precision::bf16}, Adam{}});
  simgpu::set_execution(simgpu::Execution::own_kernels);
  const auto bytes_of = [&](const std::function<void()>& work) {
    const simgpu::Counters before = simgpu::counters();
    work();
    trainer.impl().executor.synchronize();
    const simgpu::Counters used = simgpu::counters() - before;
    return static_cast<double>(used.kernel_bytes_read + used.kernel_bytes_written +
                               used.vendor_bytes_read + used.vendor_bytes_written);
  };
  const double counted =
      bytes_of([&] { trainer.forward_backward(views_of(random_batch(model, kRows, 0))); }) / kRows;
  EXPECT_NEAR(bytes_of([&] { trainer.update(); }) / 25'557'032, 34, 0.5);  // Adam's bytes.
  // The plan leaves out that pooling windows overlap: each pixel is in 2.25 of them. So the stem is
  // read 1.25 more times, and both halves of its backward pass ask 9 times for the two terms and
  // the winners, which have 5/8 of its size.
  const double overlap = (1.25 + 2 * 8 * 5.0 / 8) * 112 * 112 * 64 * 2;
  const double planned = trainer.plan().stages()[0].bytes_per_row;
  RecordProperty("bytes_per_image", std::to_string(counted) + " for " + std::to_string(planned));
  EXPECT_NEAR((planned + overlap) / counted, 1, 0.02);

  const StageInfo large = plan(model, {.batch = 256, .precision = Precision::bf16}).stages()[0];
  EXPECT_LE(large.bytes_per_row, 330e6);
  EXPECT_LE(large.bytes_per_row_with_l2, 300e6);
}

TEST_F(Simulated, AStepOfResNet50TakesAtMost380KernelsAsItsPlanSays) {
  simgpu::reset({.execution = simgpu::Execution::no_kernels});
  const Model model = resnet50_on_bytes(224);
  Trainer trainer = make_trainer(model, {{.batch = 16, .precision = Precision::bf16}});
  const simgpu::OperationId first = simgpu::next_operation();
  trainer.step(views_of(random_batch(model, 16, 0)));
  trainer.synchronize();
  std::int64_t kernels = 0;
  std::int64_t norm_launches = 0;
  for (const simgpu::Operation& operation : simgpu::operations(first)) {
    kernels += operation.kind <= simgpu::Kind::gemm ? 1 : 0;
    const bool sums =
        operation.name.starts_with("batch_norm") || operation.name.starts_with("bias_");
    norm_launches += sums ? 1 : 0;
  }
  RecordProperty("kernels", std::to_string(kernels));
  // The plan counts two launches for each pass of 49 norms and for the gradient of one bias. A GPU
  // may save one of the two.
  constexpr std::int64_t kPlanned = 2 * (2 * 49 + 1);
  EXPECT_LE(norm_launches, kPlanned);
  EXPECT_EQ(trainer.plan().kernels_per_step(), kernels - norm_launches + kPlanned);
  EXPECT_LE(trainer.plan().kernels_per_step(), 380);
}

}  // namespace
}  // namespace millrace::test
