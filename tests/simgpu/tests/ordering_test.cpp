// Streams, events, races, the log, graphs and the checking mode.

#include <nvtx3/nvToolsExt.h>

#include <random>
#include <set>
#include <thread>

#include "simgpu/tests/fixture.hpp"

namespace simgpu::test {
namespace {

class Ordering : public Simulated {
 protected:
  void SetUp() override { start(Order::random, 1); }

  void start(Order order, std::uint64_t seed) {
    Config config = quiet();
    config.order = order;
    config.seed = seed;
    reset(config);
    first = new_stream();
    second = new_stream();
    data = on_device(64);
  }

  void finish() {
    ok(cudaStreamSynchronize(first));
    ok(cudaStreamSynchronize(second));
  }

  cudaGraphExec_t end_capture() {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    ok(cudaStreamEndCapture(first, &graph));
    ok(cudaGraphInstantiate(&executable, graph, 0ULL));
    ok(cudaGraphDestroy(graph));
    return executable;
  }

  cudaStream_t first = nullptr;
  cudaStream_t second = nullptr;
  float* data = nullptr;
};

TEST_F(Ordering, NothingRunsUntilTheHostWaitsOrKeepsAsking) {
  cudaEvent_t event = new_event();
  refused(cudaStreamWaitEvent(first, event), "never recorded");
  ok(launch(fill_kernel, 1, 1, first, data, 1.0F));
  ok(cudaEventRecord(event, first));
  EXPECT_EQ(cudaEventQuery(event), cudaErrorNotReady);
  EXPECT_FALSE(operations()[0].finished);
  while (cudaEventQuery(event) == cudaErrorNotReady) {
  }
  EXPECT_TRUE(operations()[0].finished);
  EXPECT_EQ(counters().host_waits, 1);
}

TEST_F(Ordering, SeedsVaryTheOrderAndTheRaceIsReportedInEach) {
  std::set<float> winners;
  for (std::uint64_t seed = 0; seed < 16; ++seed) {
    start(Order::random, seed);
    ok(launch(fill_kernel, 1, 1, first, data, 1.0F));
    ok(launch(fill_kernel, 1, 1, second, data, 2.0F));
    finish();
    winners.insert(download(first, data, 1)[0]);
    expect_violation("races with fill_kernel");
  }
  EXPECT_THAT(winners, ElementsAre(1, 2));
}

TEST_F(Ordering, AReusedBufferNeedsBothEdges) {
  for (const bool consumed_edge : {true, false}) {
    start(Order::serial, 1);
    ok(launch(fill_kernel, 1, 4, first, data, 1.0F));
    hand_over(first, second);
    ok(launch(increment_kernel, 1, 4, second, data, data + 4));
    if (consumed_edge) {
      hand_over(second, first);
    }
    ok(launch(fill_kernel, 1, 4, first, data, 5.0F));
    EXPECT_THAT(download(second, data + 4, 4), Each(2));
    finish();
    EXPECT_EQ(violations().size(), consumed_edge ? 0 : 1);
  }
}

TEST_F(Ordering, AWaitBindsToTheRecordBeforeIt) {
  cudaEvent_t event = new_event();
  ok(cudaEventRecord(event, first));
  ok(cudaStreamWaitEvent(second, event));
  ok(launch(fill_kernel, 1, 1, first, data, 1.0F));
  ok(cudaEventRecord(event, first));
  ok(launch(increment_kernel, 1, 1, second, data, data + 1));
  finish();
  expect_violation("races");
}

TEST_F(Ordering, RacesAreReportedExactlyWhenUnorderedRangesConflict) {
  std::mt19937 random(7);
  int racy_programs = 0;
  for (std::uint64_t round = 0; round < 200; ++round) {
    start(Order::random, round);
    struct Copy {
      OperationId id;
      unsigned from;
      unsigned to;
    };
    const auto near = [](unsigned a, unsigned b) { return a < b + 3 && b < a + 3; };
    std::vector<Copy> copies;
    bool racy = false;
    for (int step = 0; step < 8; ++step) {
      if (random() % 2 == 0) {
        std::swap(first, second);
      }
      if (random() % 3 == 0) {
        hand_over(second, first);
      }
      const Copy copy{next_operation(), static_cast<unsigned>(random() % 61),
                      static_cast<unsigned>(random() % 61)};
      ok(launch(increment_kernel, 1, 3, first, data + copy.from, data + copy.to));
      for (const Copy& other : copies) {
        racy |= !ordered(other.id, copy.id) &&
                (near(copy.to, other.to) || near(copy.to, other.from) || near(copy.from, other.to));
      }
      copies.push_back(copy);
    }
    finish();
    EXPECT_EQ(!violations().empty(), racy) << round;
    racy_programs += racy ? 1 : 0;
  }
  EXPECT_THAT(racy_programs, testing::AllOf(testing::Gt(20), testing::Lt(180)));
}

TEST_F(Ordering, APinnedSourceIsTheDevicesUntilTheHostHasWaited) {
  for (const int progress : {0, 1, 2}) {
    start(Order::serial, 1);
    float* host = pinned(1);
    *host = 1;
    ok(cudaMemcpyAsync(data, host, 4, cudaMemcpyHostToDevice, first));
    if (progress > 0) {
      // Waiting for the other stream happens to run the copy, but does not prove it.
      ok(launch(fill_kernel, 1, 1, second, data + 1, 0.0F));
      ok(cudaStreamSynchronize(progress == 1 ? second : first));
    }
    *host = 2;
    EXPECT_THAT(download(first, data, 1), ElementsAre(progress == 0 ? 2 : 1));
    if (progress < 2) {
      expect_violation("changed the pinned source");
    }
  }
}

TEST_F(Ordering, StagingThroughPinnedMemoryIsNoChangeByTheHost) {
  float* host = pinned(1);
  ok(launch(fill_kernel, 1, 1, first, data, 3.0F));
  ok(cudaMemcpyAsync(host, data, 4, cudaMemcpyDeviceToHost, first));
  hand_over(first, second);
  ok(cudaMemcpyAsync(data + 1, host, 4, cudaMemcpyHostToDevice, second));
  EXPECT_THAT(download(second, data + 1, 1), ElementsAre(3));
}

TEST_F(Ordering, LateCopiesRunOnlyWhenNeeded) {
  start(Order::late_copies, 1);
  upload(first, std::vector<float>{1});
  for (int step = 0; step < 50; ++step) {
    ok(launch(fill_kernel, 1, 1, second, data, 1.0F));
  }
  download(second, data, 1);
  EXPECT_FALSE(operations()[0].finished);
}

TEST_F(Ordering, FreeingDoesNotWaitForAnotherDevicesCopy) {
  cudaStream_t remote = new_stream(1);
  ok(cudaMemcpyPeerAsync(on_device(1, 1), 1, data, 0, 4, remote));
  ok(cudaFree(data));
  refused(cudaStreamSynchronize(remote), "freed");
}

TEST_F(Ordering, TheLogShowsOverlapAndWhatTheHostWaitedFor) {
  nvtxRangePushA("forward");
  ok(launch(fill_kernel, 2, 4, first, data, 1.0F));  // 0
  nvtxRangePop();
  ok(launch(fill_kernel, 1, 1, second, data + 8, 1.0F));  // 1
  hand_over(first, second);                               // 2 and 3
  ok(launch(fill_kernel, 1, 1, second, data, 1.0F));      // 4
  ok(cudaStreamSynchronize(first));
  ok(cudaStreamSynchronize(second));
  ok(launch(fill_kernel, 1, 1, first, data, 1.0F));  // 5
  EXPECT_TRUE(concurrent(0, 1));
  EXPECT_TRUE(ordered(0, 4) && ordered(4, 5) && !ordered(4, 0));
  EXPECT_EQ(critical_path([](const Operation& o) { return o.kind == Kind::kernel ? 1 : 0; }), 3);
  EXPECT_THAT(host_waits()[0].awaited, ElementsAre(0, 2));
  EXPECT_THAT(host_waits()[1].awaited, ElementsAre(1, 3, 4));
  const std::vector<Operation> log = operations();
  EXPECT_EQ(log[0].name, "fill_kernel");
  EXPECT_EQ(log[0].range, "forward");
  EXPECT_EQ(log[0].blocks, 2);
  EXPECT_EQ(log[0].bytes_written, 32);
  EXPECT_EQ(log[1].range, "");
}

TEST_F(Ordering, TheVirtualClockFollowsWaits) {
  cudaEvent_t events[] = {new_event(0, 0), new_event(0, 0), new_event(0, 0)};
  ok(cudaEventRecord(events[0], first));
  ok(launch(fill_kernel, 1, 1, first, data, 1.0F));
  ok(cudaEventRecord(events[1], first));
  hand_over(first, second);
  ok(launch(fill_kernel, 1, 1, second, data, 1.0F));
  ok(cudaEventRecord(events[2], second));
  float one = 0;
  float two = 0;
  refused(cudaEventElapsedTime(&one, events[0], events[1]), "has not waited");
  ok(cudaEventSynchronize(events[2]));
  ok(cudaEventElapsedTime(&one, events[0], events[1]));
  ok(cudaEventElapsedTime(&two, events[0], events[2]));
  EXPECT_GT(one, 0);
  EXPECT_FLOAT_EQ(two, 2 * one);
  cudaEvent_t untimed = new_event();
  ok(cudaEventRecord(untimed, first));
  refused(cudaEventElapsedTime(&one, events[0], untimed), "without timing");
}

TEST_F(Ordering, AGraphRunsOnlyWhenLaunchedWithFrozenArguments) {
  float value = 1;
  ok(cudaStreamBeginCapture(first, cudaStreamCaptureModeThreadLocal));
  ok(launch(fill_kernel, 1, 1, first, data, value));
  ok(launch(increment_kernel, 1, 1, first, data, data));
  cudaGraphExec_t graph = end_capture();
  EXPECT_EQ(next_operation(), 0);
  value = 10;
  ok(cudaGraphLaunch(graph, first));
  ok(cudaGraphLaunch(graph, second));
  EXPECT_THAT(download(second, data, 1), ElementsAre(2));
  EXPECT_EQ(counters().graph_launches, 2);
  EXPECT_EQ(counters().kernel_launches, 0);
  refused(cudaGraphLaunch(graph, new_stream(1)), "graph belongs to device 0");
}

TEST_F(Ordering, AGraphsBranchesRunBesideEachOtherAndMustBeJoined) {
  cudaEvent_t event = new_event();
  cudaStream_t branch = new_stream();
  const auto run = [&](float* written_beside, bool joins) {
    ok(cudaStreamBeginCapture(first, cudaStreamCaptureModeThreadLocal));
    ok(launch(fill_kernel, 1, 1, first, data, 1.0F));
    ok(cudaEventRecord(event, first));
    ok(cudaStreamWaitEvent(branch, event, 0));
    ok(launch(increment_kernel, 1, 1, branch, data, written_beside));
    ok(launch(increment_kernel, 1, 1, first, data, data + 1));
    if (joins) {
      ok(cudaEventRecord(event, branch));
      ok(cudaStreamWaitEvent(first, event, 0));
    }
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    const cudaError_t status = cudaStreamEndCapture(first, &graph);
    if (status == cudaSuccess) {
      ok(cudaGraphInstantiate(&executable, graph, 0));
      ok(cudaGraphLaunch(executable, first));
      ok(launch(fill_kernel, 1, 1, first, written_beside, 0.0F));
      ok(cudaStreamSynchronize(first));
    }
    return status;
  };
  EXPECT_EQ(run(data + 2, false), cudaErrorStreamCaptureUnjoined);
  ok(run(data + 2, true));
  expect_clean();
  ok(run(data + 1, true));
  expect_violation("race");
}

TEST_F(Ordering, MisuseSpoilsACaptureUntilItEnds) {
  cudaEvent_t event = new_event(0, cudaEventDefault);
  cudaEvent_t earlier = new_event();
  ok(cudaEventRecord(earlier, first));
  void* memory = pinned(1);
  const std::function<cudaError_t()> calls[] = {
      [&] { return cudaMalloc(&memory, 4); },
      [&] { return cudaStreamSynchronize(first); },
      [&] { return cudaEventRecord(event, first); },
      [&] { return cudaStreamWaitEvent(first, earlier, 0); },
      [&] { return cudaMemcpyAsync(data, memory, 4, cudaMemcpyHostToDevice, first); },
      [&] { return cudaMemcpyPeerAsync(data, 0, data + 1, 0, 4, first); },
      [&] { return cudaStreamBeginCapture(first, cudaStreamCaptureModeRelaxed); }};
  for (const auto& call : calls) {
    ok(cudaStreamBeginCapture(first, cudaStreamCaptureModeThreadLocal));
    refused(call(), "captur");
    EXPECT_EQ(launch(fill_kernel, 1, 1, first, data, 1.0F), cudaErrorStreamCaptureInvalidated);
    cudaGraph_t graph = nullptr;
    EXPECT_EQ(cudaStreamEndCapture(first, &graph), cudaErrorStreamCaptureInvalidated);
    ok(launch(fill_kernel, 1, 1, first, data, 1.0F));
  }
}

TEST_F(Ordering, OnlyAGlobalCaptureForbidsOtherThreadsToAllocate) {
  cudaGraph_t graph = nullptr;
  void* memory = nullptr;
  ok(cudaStreamBeginCapture(first, cudaStreamCaptureModeThreadLocal));
  std::thread([&] {
    ok(cudaMalloc(&memory, 4));
    refused(cudaStreamEndCapture(first, &graph), "another thread");
  }).join();
  ok(cudaStreamEndCapture(first, &graph));
  ok(cudaStreamBeginCapture(first, cudaStreamCaptureModeGlobal));
  std::thread([&] { refused(cudaMalloc(&memory, 4), "during a capture"); }).join();
  EXPECT_EQ(cudaStreamEndCapture(first, &graph), cudaErrorStreamCaptureInvalidated);
  fail_captures();
  ok(cudaStreamBeginCapture(first, cudaStreamCaptureModeThreadLocal));
  EXPECT_EQ(cudaStreamEndCapture(first, &graph), cudaErrorStreamCaptureInvalidated);
}

TEST_F(Ordering, ARestrictionHoldsForWhatIsEnqueuedUnderIt) {
  ok(cudaStreamBeginCapture(first, cudaStreamCaptureModeThreadLocal));
  ok(launch(increment_kernel, 1, 4, first, data, data + 8));
  cudaGraphExec_t graph = end_capture();
  const auto run = [&](const std::vector<Range>& reads, const std::vector<Range>& writes) {
    restrict(first, reads, writes);
    ok(cudaGraphLaunch(graph, first));
    unrestrict(first);
    ok(launch(fill_kernel, 1, 64, first, data, 0.0F));
    finish();
  };
  run({{data + 2, 8}, {data, 8}}, {{data + 8, 16}});
  expect_clean();
  run({{data, 16}}, {{data + 8, 15}});
  expect_violation("leaves its declared ranges: it writes bytes 47 to 48");
  run({{data + 1, 12}}, {{data + 8, 16}});
  expect_violation("reads bytes 0 to 4");
  run({{data, 256}}, {});
  expect_violation("writes bytes 32 to 48");
}

TEST_F(Ordering, PoisonTakesItsTurnInTheStream) {
  ok(launch(fill_kernel, 1, 1, first, data, 1.0F));
  ok(launch(increment_kernel, 1, 1, first, data, data + 1));
  poison(first, {data, 4});
  EXPECT_THAT(download(first, data, 2), ElementsAre(testing::IsNan(), 2));
}

}  // namespace
}  // namespace simgpu::test
