#include <cblas.h>

#include <algorithm>

#include "backend/cpu/cpu.hpp"
#include "backend/cpu/host.hpp"
#include "backend/cpu/stream.hpp"
#include "support/support.hpp"

namespace millrace::cpu {
namespace {

std::vector<int> cores_of(core::Device& device, core::StreamRole role) {
  const auto stream = device.create_stream(role);
  std::vector<int> cores;
  dynamic_cast<Stream&>(*stream).enqueue([&] { cores = allowed_cores(); });
  stream->synchronize();
  return cores;
}

TEST(CpuDevice, DividesTheCoresAmongTheDistinctDevices) {
  const int cores = describe().threads;
  EXPECT_LE(cores, std::ssize(allowed_cores()));
  EXPECT_EQ(open({0, 0}, {}).front()->info().threads, cores);
  const auto devices = open({7, 2, 7}, {});
  EXPECT_EQ(devices[0], devices[2]);
  EXPECT_EQ(devices[0]->info().name, "cpu:7");
  EXPECT_EQ(devices[1]->info().name, "cpu:2");
  EXPECT_EQ(devices[1]->info().threads, std::max(1, cores / 2));
  EXPECT_EQ(open({0, 1}, {.threads = 5}).back()->info().threads, 5);
}

TEST(CpuDevice, PinsOnlyComputeThreadsAndOnlyWhenAsked) {
  const std::vector<int> allowed = allowed_cores();
  EXPECT_EQ(cores_of(*open({0}, {.threads = 1}).front(), core::StreamRole::compute), allowed);
  const auto pinned = open({0, 1}, {.threads = 1, .pin_threads = true});
  EXPECT_EQ(cores_of(*pinned[0], core::StreamRole::compute), std::vector{allowed[0]});
  EXPECT_EQ(cores_of(*pinned[1], core::StreamRole::compute),
            std::vector{allowed[1 % allowed.size()]});
  EXPECT_EQ(cores_of(*pinned[1], core::StreamRole::copy), allowed);
  EXPECT_EQ(allowed_cores(), allowed);
}

TEST(CpuDevice, RestoresTheCallersBlasThreadsWhenTheLastOneCloses) {
  if (openblas_get_parallel() == OPENBLAS_SEQUENTIAL) {
    GTEST_SKIP() << "this build of OpenBLAS has no thread setting";
  }
  const int original = openblas_get_num_threads();
  openblas_set_num_threads(3);
  auto first = open({0}, {});
  auto second = open({0, 1}, {});
  first.clear();
  EXPECT_EQ(openblas_get_num_threads(), 1);
  second.clear();
  EXPECT_EQ(openblas_get_num_threads(), 3);
  openblas_set_num_threads(original);
}

TEST(CpuDevice, RefusesImpossibleNamesAndThreadCounts) {
  EXPECT_ERROR(open({1024}, {}), InvalidArgument, "cpu:1024", "cpu:1023");
  EXPECT_ERROR(open({-1}, {}), InvalidArgument, "cpu:-1");
  EXPECT_ERROR(open({0}, {.threads = -2}), InvalidArgument, "-2 threads");
  EXPECT_ERROR(open({0}, {.threads = 257}), InvalidArgument, "257 threads", "256");
}

TEST(CpuDevice, RefusesWhatItsKernelsCannotDo) {
  const auto device = open({0}, {.threads = 1}).front();
  const auto memory = device->allocate(core::kMinimumWorkspace);
  const std::span workspace(memory.get(), core::kMinimumWorkspace);
  const auto stream = device->create_stream(core::StreamRole::compute);
  EXPECT_ERROR(device->create_ops(*stream, {Precision::bf16, workspace}), InvalidArgument, "cpu:0",
               "fp32 only", "bf16");
  EXPECT_ERROR(device->create_ops(*stream, {Precision::tf32, workspace}), InvalidArgument, "tf32");
  EXPECT_ERROR(device->create_ops(*stream, {Precision::fp32, workspace.first(1024)}),
               InvalidArgument, "workspace", "at least");
  const auto ops = device->create_ops(*stream, {Precision::fp32, workspace});
  EXPECT_ERROR(ops->prepare_conv({{1, 3, 3, 1 << 30}, 1, {3, 3}}, core::PassKind::forward),
               InvalidArgument, "BLAS", "narrower");
  EXPECT_ERROR(stream->capture([] {}), DeviceError, "graphs");
}

}  // namespace
}  // namespace millrace::cpu
