// Peer copies and collectives.

#include <cstdlib>
#include <numeric>

#include "backend/cuda/simulated.hpp"

namespace millrace::cuda {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Links : public Simulated {
 protected:
  static constexpr std::int64_t kCopyBytes = 4000;

  /// Copies from one GPU to the other, checks the result, and counts what went through the host.
  static std::int64_t staged_bytes(core::Device& from, core::Device& to) {
    Bench sender(from, {});
    Bench receiver(to, {});
    std::vector<float> values(kCopyBytes / 4);
    std::iota(values.begin(), values.end(), 1.0F);
    const float* source = sender.upload(values);
    float* destination = receiver.zeros(kCopyBytes / 4);
    sender.stream().synchronize();
    const simgpu::Counters before = simgpu::counters();
    receiver.stream().copy(to, destination, from, source, kCopyBytes);
    EXPECT_EQ(receiver.download(destination, kCopyBytes / 4), values);
    return (simgpu::counters() - before).bytes_staged;
  }
};

TEST_F(Links, OnlyTheConnectedPairBecomesDirect) {
  const Gpus gpus = open_gpus({0, 1, 2});
  gpus[0]->connect(*gpus[1]);
  const std::int64_t calls = simgpu::api_calls();
  gpus[1]->connect(*gpus[0]);
  EXPECT_EQ(simgpu::api_calls(), calls);
  EXPECT_EQ(staged_bytes(*gpus[0], *gpus[1]), 0);
  EXPECT_EQ(staged_bytes(*gpus[1], *gpus[0]), 0);
  EXPECT_EQ(staged_bytes(*gpus[1], *gpus[2]), kCopyBytes);
  EXPECT_THAT(warnings, testing::IsEmpty());
}

TEST_F(Links, ACorruptLinkIsNoticedAndCopiesGoThroughTheHost) {
  simgpu::reset({.devices = 2, .peer_access = simgpu::PeerAccess::corrupting});
  const Gpus gpus = open_gpus({0, 1});
  gpus[0]->connect(*gpus[1]);
  gpus[0]->connect(*gpus[1]);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("cuda:0 and cuda:1 corrupts")));
  EXPECT_EQ(staged_bytes(*gpus[0], *gpus[1]), kCopyBytes);
  EXPECT_EQ(staged_bytes(*gpus[1], *gpus[0]), kCopyBytes);
}

TEST_F(Links, AMachineWithoutPeerAccessNeedsNoWarning) {
  simgpu::reset({.devices = 2, .peer_access = simgpu::PeerAccess::none});
  const Gpus gpus = open_gpus({0, 1});
  gpus[0]->connect(*gpus[1]);
  EXPECT_EQ(staged_bytes(*gpus[0], *gpus[1]), kCopyBytes);
  EXPECT_THAT(warnings, testing::IsEmpty());
}

TEST_F(Links, TheOptionTurnsPeerAccessOff) {
  const Gpus gpus = open_gpus({0, 1}, false);
  gpus[0]->connect(*gpus[1]);
  EXPECT_EQ(staged_bytes(*gpus[0], *gpus[1]), kCopyBytes);
  EXPECT_THAT(warnings, testing::IsEmpty());
}

TEST_F(Links, AccessThatTheEmbeddingProgramEnabledStaysOn) {
  for (const auto links : {simgpu::PeerAccess::available, simgpu::PeerAccess::corrupting}) {
    for (const bool peer_access : {false, true}) {
      simgpu::reset({.devices = 2, .peer_access = links});
      ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
      ASSERT_EQ(cudaDeviceEnablePeerAccess(1, 0), cudaSuccess);
      if (const Gpus gpus = open_gpus({0, 1}, peer_access);
          links == simgpu::PeerAccess::available) {
        gpus[0]->connect(*gpus[1]);
      } else {
        EXPECT_ERROR(gpus[0]->connect(*gpus[1]), DeviceError, "that this process has enabled");
      }
      EXPECT_EQ(cudaGetLastError(), cudaSuccess);
      EXPECT_EQ(cudaDeviceDisablePeerAccess(1), cudaSuccess);
    }
  }
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("already enabled peer access")));
}

using Collectives = Simulated;

TEST_F(Collectives, RefuseTwoRanksOnOneGpu) {
  const Gpus gpus = open_gpus({0, 1, 0});
  core::Device* ranks[] = {gpus[0].get(), gpus[1].get(), gpus[2].get()};
  EXPECT_ERROR(gpus[0]->create_collective(ranks), InvalidArgument, "cuda:0", "NCCL", "stages");
  EXPECT_ERROR(gpus[0]->create_collective({ranks, 1}), InvalidArgument, "two or more");
  EXPECT_ERROR(gpus[0]->create_collective({ranks, 2})->run(core::Exchange::all_reduce, {}, 1),
               InvalidArgument, "0 parts");
}

TEST_F(Collectives, ThatShareAGpuRunInTurn) {
  const Gpus gpus = open_gpus({0, 1, 2});
  core::Device* left_ranks[] = {gpus[0].get(), gpus[1].get()};
  core::Device* right_ranks[] = {gpus[1].get(), gpus[2].get()};
  Bench benches[] = {{*gpus[0], {}}, {*gpus[1], {}}, {*gpus[1], {}}, {*gpus[2], {}}};
  std::vector<core::Collective::Part> parts;
  for (Bench& bench : benches) {
    parts.push_back({&bench.stream(), bench.upload(std::vector{1.0F + parts.size()})});
  }
  const auto left = gpus[0]->create_collective(left_ranks);
  const auto right = gpus[1]->create_collective(right_ranks);
  const simgpu::OperationId first = simgpu::next_operation();
  left->run(core::Exchange::all_reduce, {parts.data(), 2}, 1);
  right->run(core::Exchange::all_reduce, {parts.data() + 2, 2}, 1);
  std::vector<simgpu::OperationId> on_shared_gpu;
  for (const simgpu::Operation& operation : simgpu::operations(first)) {
    if (operation.kind == simgpu::Kind::collective && operation.device == 1) {
      on_shared_gpu.push_back(operation.id);
    }
  }
  ASSERT_EQ(on_shared_gpu.size(), 2U);
  EXPECT_TRUE(simgpu::ordered(on_shared_gpu[0], on_shared_gpu[1]));
  EXPECT_THAT(benches[0].download(parts[0].data, 1), ElementsAre(3));
  EXPECT_THAT(benches[3].download(parts[3].data, 1), ElementsAre(7));
}

TEST_F(Collectives, RefuseMigSlicesOfOneCardAndJoinThoseOfTwo) {
  simgpu::reset({.cards = "0.0,0.1,1.0"});
  const Gpus gpus = open_gpus({0, 1, 2});
  EXPECT_NE(gpus[0]->info().uuid, gpus[1]->info().uuid);
  core::Device* ranks[] = {gpus[0].get(), gpus[1].get(), gpus[2].get()};
  EXPECT_ERROR(gpus[0]->create_collective({ranks, 2}), InvalidArgument, "MIG slices", "2.31");
  EXPECT_NE(gpus[1]->create_collective({ranks + 1, 2}), nullptr);
}

TEST_F(Collectives, WarnOfBlockingLaunches) {
  const Gpus gpus = open_gpus({0, 1});
  core::Device* ranks[] = {gpus[0].get(), gpus[1].get()};
  setenv("CUDA_LAUNCH_BLOCKING", "1", 1);
  const auto collective = gpus[0]->create_collective(ranks);
  unsetenv("CUDA_LAUNCH_BLOCKING");
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("CUDA_LAUNCH_BLOCKING")));
}

TEST_F(Collectives, NeverCrossACorruptLink) {
  for (const bool peer_access : {true, false}) {
    simgpu::reset({.devices = 2, .peer_access = simgpu::PeerAccess::corrupting});
    const Gpus gpus = open_gpus({0, 1}, peer_access);
    core::Device* ranks[] = {gpus[0].get(), gpus[1].get()};
    // If the copies do not try the link, the test all-reduce meets it.
    EXPECT_ERROR(gpus[0]->create_collective(ranks), InvalidArgument, "NCCL_P2P_DISABLE=1",
                 peer_access ? "cuda:0 and cuda:1 corrupts" : "wrong sums");
    setenv("NCCL_P2P_DISABLE", "1", 1);
    EXPECT_NO_THROW(static_cast<void>(gpus[0]->create_collective(ranks)));
    unsetenv("NCCL_P2P_DISABLE");
  }
}

}  // namespace
}  // namespace millrace::cuda
