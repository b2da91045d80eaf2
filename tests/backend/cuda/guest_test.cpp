// The backend in someone else's process: contexts, failures and captures.

#include <cstdlib>
#include <stdexcept>
#include <thread>

#include "backend/cuda/simulated.hpp"

namespace millrace::cuda {
namespace {

using testing::ElementsAre;

/// Uses every kind of vendor object on two devices, which may be one. Calls `between` as it goes.
void use_everything(core::Device& first, core::Device& second,
                    const std::function<void()>& between) {
  first.connect(second);
  Bench here(first, {});
  Bench there(second, {});
  between();
  const core::ConvShape shape{{1, 1, 1, 4}, 4, {}};
  here.ops().prepare_conv(shape, core::PassKind::weight_gradient);
  float* x = here.upload(std::vector{1.0F, 2.0F, 3.0F, 4.0F});
  float* dw = here.zeros(16);
  const auto graph = here.stream().capture([&] {
    here.ops().run(core::Convolution{shape, core::PassKind::weight_gradient, x, x, dw});
    here.ops().run(core::Linear{{1, 4, 4}, core::PassKind::weight_gradient, x, x, dw});
  });
  between();
  here.stream().launch(*graph);
  const auto ready = first.create_event(core::EventKind::ordering);
  here.stream().record(*ready);
  float* received = there.zeros(4);
  there.stream().wait(*ready);
  there.stream().copy(second, received, first, dw, 16);
  between();
  if (&first != &second) {
    core::Device* ranks[] = {&first, &second};
    const core::Collective::Part parts[] = {{&here.stream(), x}, {&there.stream(), there.zeros(4)}};
    const auto collective = first.create_collective(ranks);
    collective->run(core::Exchange::all_reduce, parts, 4);
    between();
  }
  EXPECT_THAT(there.download(received, 4), ElementsAre(2, 4, 6, 8));
  EXPECT_GT(first.free_bytes(), 0);
}

using Guest = Simulated;

TEST_F(Guest, AThreadWithoutAContextKeepsNoneAndDeviceZeroIsUntouched) {
  const auto unchanged = [] { EXPECT_EQ(simgpu::current_context(), std::nullopt); };
  {
    const Gpus gpus = open_gpus({1, 1, 2});
    EXPECT_EQ(gpus[0], gpus[1]);
    use_everything(*gpus[0], *gpus[1], unchanged);
    use_everything(*gpus[0], *gpus[2], unchanged);
  }
  unchanged();
  EXPECT_EQ(simgpu::counters(0).contexts, 0);
  EXPECT_EQ(simgpu::counters(3).contexts, 0);
}

TEST_F(Guest, TheCallersContextIsRestored) {
  ASSERT_EQ(cudaSetDevice(3), cudaSuccess);
  const auto unchanged = [] { EXPECT_EQ(simgpu::current_context(), 3); };
  {
    const Gpus gpus = open_gpus({0, 1});
    use_everything(*gpus[0], *gpus[1], unchanged);
  }
  unchanged();
}

TEST_F(Guest, AFailureOfAnyCallIsATypedErrorAndLeaksNothing) {
  int failures = 0;
  for (std::int64_t nth = 1;; ++nth) {
    SCOPED_TRACE(nth);
    simgpu::reset(h100s());
    simgpu::fail_call(nth);
    try {
      const Gpus gpus = open_gpus({1, 2});
      use_everything(*gpus[0], *gpus[1], [] {});
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), testing::HasSubstr("cuda:"));
      ++failures;
    }
    ASSERT_THAT(simgpu::violations(), testing::IsEmpty());
    ASSERT_EQ(simgpu::counters().live_handles, 0);
    ASSERT_EQ(simgpu::current_context(), std::nullopt);
    ASSERT_EQ(cudaGetLastError(), cudaSuccess);
    if (simgpu::failure_pending()) {
      break;
    }
  }
  EXPECT_GT(failures, 100);
}

TEST_F(Guest, AFaultInAKernelSurfacesAtTheNextWait) {
  const Gpus gpus = open_gpus({1});
  Bench bench(*gpus[0], {});
  simgpu::fail_kernel(1);
  bench.ops().run(core::Add{4, {bench.zeros(4)}, false, bench.zeros(4)});
  EXPECT_ERROR(bench.stream().synchronize(), DeviceError, "cuda:1", "IllegalAddress", "restart");
}

TEST_F(Guest, AFailedCaptureLeavesTheStreamUsable) {
  const Gpus gpus = open_gpus({0});
  Bench bench(*gpus[0], {});
  float* x = bench.upload(std::vector{-1.0F, 2.0F});
  float* y = bench.zeros(2);
  const auto rectify = [&] { bench.ops().run(core::Add{2, {x}, true, y}); };
  const auto interrupted = [&] {
    rectify();
    throw std::logic_error("from a layer");
  };
  EXPECT_ERROR(bench.stream().capture(interrupted), std::logic_error, "from a layer");
  simgpu::fail_captures();
  EXPECT_ERROR(bench.stream().capture(rectify), DeviceError, "cuda:0");
  EXPECT_THAT(bench.download(y, 2), ElementsAre(0, 0));
  rectify();
  EXPECT_THAT(bench.download(y, 2), ElementsAre(0, 2));
}

TEST_F(Guest, AnotherThreadMayAllocateDuringACapture) {
  const Gpus gpus = open_gpus({0});
  Bench bench(*gpus[0], {});
  float* x = bench.upload(std::vector{-1.0F, 2.0F});
  float* y = bench.zeros(2);
  core::Memory batch;
  const auto graph = bench.stream().capture([&] {
    std::jthread loader([&] { EXPECT_NO_THROW(batch = gpus[0]->allocate_pinned(64)); });
    loader.join();
    bench.ops().run(core::Add{2, {x}, true, y});
  });
  bench.stream().launch(*graph);
  EXPECT_THAT(bench.download(y, 2), ElementsAre(0, 2));
}

TEST_F(Guest, CopiesAndCollectivesGoBeforeCompute) {
  const Gpus gpus = open_gpus({0});
  const auto event = gpus[0]->create_event(core::EventKind::ordering);
  const auto priority_of = [&](core::StreamRole role) {
    gpus[0]->create_stream(role)->record(*event);
    return simgpu::operations().back().priority;
  };
  EXPECT_LT(priority_of(core::StreamRole::copy), priority_of(core::StreamRole::compute));
  EXPECT_LT(priority_of(core::StreamRole::communication), priority_of(core::StreamRole::compute));
}

TEST_F(Guest, SaysOnceThatItsStreamsOutnumberTheHardwareQueues) {
  const auto warnings_for = [&](std::size_t count) {
    warnings.clear();
    const Gpus gpus = open_gpus({0});
    std::vector<std::unique_ptr<core::Stream>> streams;
    while (streams.size() < count) {
      static_cast<void>(gpus[0]->create_stream(core::StreamRole::copy));  // This one goes again.
      streams.push_back(gpus[0]->create_stream(core::StreamRole::copy));
    }
    return warnings;
  };
  unsetenv("CUDA_DEVICE_MAX_CONNECTIONS");
  EXPECT_THAT(warnings_for(8), testing::IsEmpty());
  EXPECT_THAT(warnings_for(12), ElementsAre(testing::HasSubstr("CUDA_DEVICE_MAX_CONNECTIONS=32")));
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
  EXPECT_THAT(warnings_for(12), testing::IsEmpty());
  EXPECT_THAT(warnings_for(33), ElementsAre(testing::HasSubstr("fewer stages")));
  unsetenv("CUDA_DEVICE_MAX_CONNECTIONS");
}

TEST_F(Guest, RangesReachTheProfiler) {
  const Gpus gpus = open_gpus({0});
  Bench bench(*gpus[0], {});
  bench.stream().begin_range("stage 0 forward");
  float* x = bench.zeros(1);
  bench.stream().end_range();
  EXPECT_EQ(simgpu::operations().back().range, "stage 0 forward");
  bench.stream().fill_zero(x, 4);
  EXPECT_EQ(simgpu::operations().back().range, "");
}

TEST_F(Guest, RequestsBeyondTheHardwareAreRefused) {
  const Gpus gpus = open_gpus({0});
  EXPECT_ERROR(gpus[0]->allocate(std::int64_t{1} << 40), OutOfMemory, "cuda:0", "device memory");
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  EXPECT_ERROR(Bench(*gpus[0], {}, 1 << 20), InvalidArgument, "workspace", "4.0 MiB");
  Bench bench(*gpus[0], {});
  EXPECT_ERROR(
      bench.ops().run(core::Linear{
          {1, std::int64_t{1} << 31, 1}, core::PassKind::forward, nullptr, nullptr, nullptr}),
      InvalidArgument, "too large for cuBLAS");
}

}  // namespace
}  // namespace millrace::cuda
