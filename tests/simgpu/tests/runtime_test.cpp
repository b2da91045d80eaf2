// Devices, ownership, copies, and injected failures.

#include <cuda.h>

#include <cmath>
#include <thread>

#include "simgpu/tests/fixture.hpp"

namespace simgpu::test {
namespace {

using Runtime = Simulated;
using RuntimeDeathTest = Simulated;

TEST_F(Runtime, QueriesCreateNoContextButWorkFallsBackOnDeviceZero) {
  cudaDeviceProp properties{};
  ok(cudaGetDeviceProperties(&properties, 3));
  EXPECT_EQ(properties.multiProcessorCount, 132);
  EXPECT_EQ(properties.major, 9);
  EXPECT_EQ(counters().contexts, 0);
  ok(cudaSetDevice(2));
  EXPECT_EQ(counters(0).contexts, 0);
  std::thread([] { pinned(1); }).join();
  EXPECT_EQ(counters(0).contexts, 1);
  EXPECT_EQ(current_context(), 2);
  refused(cudaSetDevice(4), "no device 4");
}

TEST_F(Runtime, TheDriverSavesAndRestoresContextsIncludingNone) {
  void* get = nullptr;
  void* set = nullptr;
  ok(cudaGetDriverEntryPointByVersion("cuCtxGetCurrent", &get, 12000, 0));
  ok(cudaGetDriverEntryPointByVersion("cuCtxSetCurrent", &set, 12000, 0));
  for (const std::optional<int> before : {std::optional<int>(), std::optional(3)}) {
    if (before) {
      ok(cudaSetDevice(*before));
    }
    CUcontext saved = nullptr;
    ok(reinterpret_cast<decltype(&cuCtxGetCurrent)>(get)(&saved));
    ok(cudaSetDevice(1));
    ok(reinterpret_cast<decltype(&cuCtxSetCurrent)>(set)(saved));
    EXPECT_EQ(current_context(), before);
  }
}

TEST_F(Runtime, DescribesMachinesThatCannotBeUsed) {
  int count = 0;
  reset({.devices = 0});
  EXPECT_EQ(cudaGetDeviceCount(&count), cudaErrorNoDevice);
  reset({.devices = 1, .driver_version = 12080});
  EXPECT_EQ(cudaGetDeviceCount(&count), cudaErrorInsufficientDriver);
  EXPECT_THROW(reset({.profile = "v100"}), std::invalid_argument);
}

TEST_F(Runtime, RefusesTheDefaultStreamAndStaleHandles) {
  float* data = on_device(1);
  refused(cudaMemsetAsync(data, 0, 4, nullptr), "default stream");
  cudaStream_t stream = nullptr;
  refused(cudaStreamCreateWithPriority(&stream, cudaStreamDefault, 0), "blocking stream");
  stream = new_stream();
  ok(cudaMemsetAsync(data, 0, 4, stream));
  ok(cudaStreamDestroy(stream));
  refused(cudaMemsetAsync(data, 0, 4, stream), "destroyed");
  ok(cudaFree(data));
  refused(cudaFree(data), "not a live allocation");
  EXPECT_EQ(counters().live_handles, 0);
}

TEST_F(Runtime, StreamsEventsAndMemoryBelongToOneDevice) {
  float* data = on_device(1, 0);
  cudaStream_t stream = new_stream(0);
  cudaStream_t other = new_stream(1);
  refused(launch(fill_kernel, 1, 1, stream, data, 1.0F), "device 1 is current");
  refused(cudaMemsetAsync(data, 0, 4, other), "belongs to device 0");
  refused(cudaEventRecord(new_event(1), stream), "event belongs to device 1");
  hand_over(stream, other);
}

TEST_F(Runtime, FreshMemoryIsNanEvenInAHugeArena) {
  const std::size_t count = std::size_t{4} << 30U;
  const float* arena = on_device(count);
  EXPECT_THAT(download(new_stream(), arena + count - 8, 8), Each(testing::IsNan()));
  EXPECT_TRUE(std::isnan(*pinned(1)));
}

TEST_F(Runtime, ChecksBothSidesOfACopy) {
  cudaStream_t stream = new_stream();
  float* data = on_device(8);
  float* host = pinned(8);
  float pageable[8] = {};
  refused(cudaMemcpyAsync(data, pageable, 32, cudaMemcpyHostToDevice, stream), "pageable");
  refused(cudaMemcpyAsync(data, host, 32, cudaMemcpyDeviceToHost, stream), "is device memory");
  refused(cudaMemcpyAsync(data + 1, host, 32, cudaMemcpyHostToDevice, stream), "past the end");
  refused(cudaMemcpyAsync(data + 1, data, 8, cudaMemcpyDeviceToDevice, stream), "overlap");
  refused(cudaMemcpyPeerAsync(on_device(8, 1), 2, data, 0, 32, stream), "belongs to device 1");
  void* local = nullptr;
  ok(cudaHostAlloc(&local, 32, cudaHostAllocDefault));
  refused(cudaMemcpyAsync(data, local, 32, cudaMemcpyHostToDevice, stream), "device 1 alone");
  ok(cudaMemcpyAsync(data, host, 32, cudaMemcpyHostToDevice, stream));
  ok(cudaStreamSynchronize(stream));
  EXPECT_EQ(counters(0).bytes_uploaded, 32);
}

TEST_F(Runtime, PeerCopiesAreStagedUnlessAccessIsEnabled) {
  for (const PeerAccess access : {PeerAccess::available, PeerAccess::corrupting}) {
    Config config = quiet();
    config.peer_access = access;
    reset(config);
    cudaStream_t stream = new_stream(0);
    const std::vector<float> values{1, 2, 3};
    const float* source = upload(stream, values);
    float* remote = on_device(3, 1);
    float* back = on_device(3, 0);
    const auto round_trip = [&] {
      ok(cudaMemcpyPeerAsync(remote, 1, source, 0, 12, stream));
      ok(cudaMemcpyPeerAsync(back + 1, 0, remote + 1, 1, 8, stream));
      return download(stream, back + 1, 2);
    };
    EXPECT_THAT(round_trip(), ElementsAre(2, 3));
    ok(cudaDeviceEnablePeerAccess(1, 0));
    EXPECT_EQ(cudaDeviceEnablePeerAccess(1, 0), cudaErrorPeerAccessAlreadyEnabled);
    EXPECT_EQ(cudaGetLastError(), cudaErrorPeerAccessAlreadyEnabled);
    ok(cudaGetLastError());
    EXPECT_EQ(round_trip() == std::vector<float>({2, 3}), access == PeerAccess::available);
    EXPECT_EQ(counters().bytes_peer, 40);
    EXPECT_EQ(counters().bytes_staged, 20);
  }
}

TEST_F(Runtime, AMachineWithoutPeerAccessRefusesToEnableIt) {
  reset({.devices = 2, .peer_access = PeerAccess::none, .print_violations = false});
  int answer = 1;
  ok(cudaDeviceCanAccessPeer(&answer, 0, 1));
  EXPECT_EQ(answer, 0);
  refused(cudaDeviceEnablePeerAccess(1, 0), "cannot reach");
}

TEST_F(Runtime, RunsOutOfMemoryAtTheLimitOrOnRequest) {
  reset({.devices = 1, .memory_bytes = kContextBytes + 1024});
  void* data = nullptr;
  ok(cudaMalloc(&data, 1000));
  EXPECT_EQ(cudaMalloc(&data, 25), cudaErrorMemoryAllocation);
  fail_allocation(2);
  ok(cudaMalloc(&data, 1));
  EXPECT_TRUE(failure_pending());
  EXPECT_EQ(cudaHostAlloc(&data, 1, 0), cudaErrorMemoryAllocation);
  EXPECT_FALSE(failure_pending());
}

TEST_F(Runtime, FailsTheChosenCallOnce) {
  fail_call(2);
  ok(cudaSetDevice(0));
  EXPECT_EQ(cudaSetDevice(0), cudaErrorUnknown);
  fail_call(1, "cudaFree");
  EXPECT_EQ(cudaFree(on_device(1)), cudaErrorUnknown);
  EXPECT_EQ(counters().live_handles, 0);
  EXPECT_EQ(api_calls(), 5);
}

TEST_F(Runtime, AnAsynchronousFaultShowsAtTheWaitAndStays) {
  cudaStream_t stream = new_stream();
  float* data = on_device(1);
  fail_kernel(0, 2);
  ok(launch(fill_kernel, 1, 1, stream, data, 1.0F));
  ok(cudaStreamSynchronize(stream));
  ok(launch(fill_kernel, 1, 1, stream, data, 1.0F));
  EXPECT_EQ(cudaStreamSynchronize(stream), cudaErrorIllegalAddress);
  EXPECT_EQ(cudaGetLastError(), cudaErrorIllegalAddress);
  EXPECT_EQ(cudaMemsetAsync(data, 0, 4, stream), cudaErrorIllegalAddress);
}

TEST_F(RuntimeDeathTest, AViolationThatNoTestTookFailsTheProcess) {
  const auto misuse_and_exit = [] {
    cudaStreamSynchronize(nullptr);
    reset();
    std::exit(0);
  };
  EXPECT_EXIT(misuse_and_exit(), testing::ExitedWithCode(1), "default stream");
}

TEST_F(RuntimeDeathTest, TheHostCannotUseADevicePointer) {
  volatile float* data = on_device(1);
  EXPECT_DEATH(*data = 1, "");
}

}  // namespace
}  // namespace simgpu::test
