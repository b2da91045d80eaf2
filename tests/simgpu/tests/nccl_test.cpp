#include <nccl.h>

#include "simgpu/tests/fixture.hpp"

namespace simgpu::test {
namespace {

class Nccl : public Simulated {
 protected:
  using Ranks = std::vector<ncclComm_t>;

  void SetUp() override {
    Simulated::SetUp();
    for (int device = 0; device < 3; ++device) {
      streams.push_back(new_stream(device));
      const auto scale = static_cast<float>(device + 1);
      buffers.push_back(upload(streams.back(), std::vector{scale, 10 * scale}, device));
    }
    ok(create(ranks, {0, 1, 2}));
  }

  ncclResult_t create(Ranks& result, const std::vector<int>& devices, bool new_id = true) {
    result.resize(devices.size());
    if (new_id) {
      ok(ncclGetUniqueId(&id));
    }
    ok(ncclGroupStart());
    for (std::size_t rank = 0; rank < devices.size(); ++rank) {
      ok(cudaSetDevice(devices[rank]));
      ok(ncclCommInitRankConfig(&result[rank], static_cast<int>(devices.size()), id,
                                static_cast<int>(rank), &config));
    }
    return ncclGroupEnd();
  }

  ncclResult_t reduce(const Ranks& group, std::size_t rank, std::size_t count = 2) {
    return ncclAllReduce(buffers[rank], buffers[rank], count, ncclFloat32, ncclSum, group[rank],
                         streams[rank]);
  }

  ncclResult_t reduce_group(const Ranks& group, const std::vector<std::size_t>& members) {
    ok(ncclGroupStart());
    for (const std::size_t rank : members) {
      ok(reduce(group, rank));
    }
    return ncclGroupEnd();
  }

  std::vector<cudaStream_t> streams;
  std::vector<float*> buffers;
  ncclUniqueId id{};
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  Ranks ranks;
};

TEST_F(Nccl, SumsOnEveryRankAfterAllHaveStarted) {
  ok(reduce_group(ranks, {2, 0, 1}));
  EXPECT_TRUE(ordered(2, 4));
  for (std::size_t rank = 0; rank < 3; ++rank) {
    EXPECT_THAT(download(streams[rank], buffers[rank], 2), ElementsAre(6, 60));
  }
  refused(ncclCommFinalize(ranks[0]), "must group");
  ok(ncclGroupStart());
  for (ncclComm_t rank : ranks) {
    ok(ncclCommFinalize(rank));
  }
  ok(ncclGroupEnd());
  refused(reduce_group(ranks, {0, 1, 2}), "finalised");
  ok(ncclCommDestroy(ranks[0]));
}

TEST_F(Nccl, WorkReachesTheStreamOnlyAtTheGroupsEnd) {
  ok(ncclGroupStart());
  ok(reduce_group(ranks, {0, 1, 2}));
  ok(cudaEventRecord(new_event(), streams[0]));
  ok(ncclGroupEnd());
  EXPECT_EQ(operations()[3].kind, Kind::record);
  EXPECT_EQ(operations()[4].kind, Kind::collective);
}

TEST_F(Nccl, RefusesDuplicateDevicesAndUsedIds) {
  Ranks other;
  refused(create(other, {0, 1}, false), "used before");
  refused(create(other, {1, 1}), "duplicate GPU");
  ok(ncclGroupStart());
  ok(ncclCommInitRankConfig(other.data(), 2, id, 0, &config));
  refused(ncclGroupEnd(), "rank is missing");
}

TEST_F(Nccl, ComparesTheRanksCalls) {
  refused(reduce(ranks, 0), "must group");
  ok(ncclGroupStart());
  ok(reduce(ranks, 0));
  ok(reduce(ranks, 1, 1));
  ok(reduce(ranks, 2));
  refused(ncclGroupEnd(), "disagree on the count");
  std::swap(buffers[0], buffers[1]);
  refused(reduce_group(ranks, {0, 1, 2}), "belongs to device 1");
  std::swap(streams[0], streams[1]);
  refused(reduce_group(ranks, {0, 1, 2}), "stream belongs to device 1");
}

TEST_F(Nccl, CommunicatorsThatShareAGpuNeedOneOrder) {
  Ranks other;
  ok(create(other, {0, 1}));
  ok(ncclGroupStart());
  ok(reduce_group(ranks, {0, 2}));
  ok(reduce_group(other, {0, 1}));
  ok(reduce_group(ranks, {1}));
  refused(ncclGroupEnd(), "different orders");
  ok(reduce_group(ranks, {0, 1, 2}));
  ok(reduce_group(other, {0, 1}));
  expect_clean();
  streams[0] = new_stream(0);
  ok(reduce_group(ranks, {0, 1, 2}));
  expect_violation("need one order");
}

TEST_F(Nccl, NothingMayBlockWhileACollectiveIsHalfIssued) {
  float* spare = on_device(1);
  ok(launch(fill_kernel, 1, 1, streams[0], spare, 1.0F));
  ok(reduce_group(ranks, {0}));
  void* memory = nullptr;
  refused(cudaMalloc(&memory, 4), "half issued");
  refused(cudaFree(spare), "half issued");
  refused(launch(increment_kernel, 1, 1, streams[0], spare, spare), "first launch");
  ok(launch(fill_kernel, 1, 1, streams[0], spare, 1.0F));
  ok(reduce_group(ranks, {1, 2}));
  EXPECT_THAT(download(streams[0], buffers[0], 2), ElementsAre(6, 60));
}

TEST_F(Nccl, ADeadlockIsReportedInsteadOfHanging) {
  ok(reduce_group(ranks, {0}));
  hand_over(streams[0], streams[1]);
  ok(reduce_group(ranks, {1, 2}));
  refused(cudaStreamSynchronize(streams[2]), "deadlock among ncclAllReduce");
}

TEST_F(Nccl, AbortingReleasesTheRanksThatWait) {
  ok(reduce_group(ranks, {0}));
  for (ncclComm_t rank : ranks) {
    ok(ncclCommAbort(rank));
  }
  EXPECT_THAT(download(streams[0], buffers[0], 2), ElementsAre(1, 10));
}

TEST_F(Nccl, ANonBlockingCallReachesTheStreamOnlyOnceItIsPolled) {
  config.blocking = 0;
  Ranks other;
  ncclResult_t state = ncclInternalError;
  EXPECT_EQ(create(other, {0, 1}), ncclInProgress);
  refused(reduce(other, 0), "still in progress");
  ok(ncclCommGetAsyncError(other[0], &state));
  EXPECT_EQ(reduce_group(other, {0, 1}), ncclInProgress);
  EXPECT_EQ(counters().collectives, 0);
  ok(ncclCommGetAsyncError(other[0], &state));
  EXPECT_EQ(state, ncclSuccess);
  EXPECT_THAT(download(streams[0], buffers[0], 2), ElementsAre(3, 30));
}

TEST_F(Nccl, AFaultStaysOnItsGpuWhileTheOthersWaitForAnAbort) {
  fail_kernel(1);
  ok(cudaSetDevice(1));
  ok(launch(fill_kernel, 1, 1, streams[1], buffers[1], 1.0F));
  ok(reduce_group(ranks, {0, 1, 2}));
  EXPECT_EQ(cudaStreamSynchronize(streams[1]), cudaErrorIllegalAddress);
  EXPECT_FALSE(operations()[4].finished);
  ok(ncclCommAbort(ranks[0]));
  ok(cudaSetDevice(0));
  EXPECT_THAT(download(streams[0], buffers[0], 2), ElementsAre(1, 10));
}

}  // namespace
}  // namespace simgpu::test
