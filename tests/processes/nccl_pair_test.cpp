// Two processes that exchange NCCL's ids through a socket pair of their own, without MPI. If there
// is one GPU they share it, which NCCL allows only by taking them for two hosts.

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include <millrace/trainer.hpp>

#include "support/networks.hpp"
#include "support/support.hpp"

namespace millrace::test {
namespace {

Processes over_socket(int rank, int socket) {
  const auto all_gather = [=](std::span<const std::byte> own, std::span<std::byte> all) {
    std::copy(own.begin(), own.end(), &all[rank * own.size()]);
    if (::send(socket, own.data(), own.size(), MSG_NOSIGNAL) != std::ssize(own) ||
        ::recv(socket, &all[(1 - rank) * own.size()], own.size(), MSG_WAITALL) != std::ssize(own)) {
      throw DeviceError("the other process has gone");
    }
  };
  return Processes(ProcessExchange{rank, 2, all_gather});
}

/// Without batch norm, replicas compute what one device does.
TensorMap weights_after(const Processes& processes, const std::string& devices,
                        PlanOptions options) {
  const Model model = chain(4, 64);
  options.stages = 2;
  options.batch = 16;
  const Plan planned = plan(model, options);
  Trainer trainer(planned, open_devices(devices), Sgd{.lr = 0.1, .momentum = 0.9},
                  {.clip_grad_norm = 1, .processes = processes});
  const Shard shard = shard_of(planned, processes);
  for (int step = 0; step < 5; ++step) {
    const TensorMap rows = random_batch(model, 16, step);
    Batch batch;
    for (const auto& [name, tensor] : rows) {
      batch[name] = tensor.view().slice(shard.first, shard.rows);
    }
    trainer.step(batch);
  }
  return trainer.weights();
}

using Check = std::function<void(const Processes&, const std::string& gpu)>;

void check_rank(int rank, int socket, const Check& check) {
  std::vector<DeviceInfo> gpus = list_devices();
  std::erase_if(gpus,
                [](const DeviceInfo& gpu) { return gpu.threads > 0 || !gpu.problem.empty(); });
  if (gpus.empty()) {
    GTEST_SKIP() << "this machine has no usable GPU";
  }
  if (gpus.size() == 1) {
    ::setenv("NCCL_HOSTID", rank == 0 ? "first" : "second", 1);
    ::setenv("NCCL_P2P_DISABLE", "1", 1);
    ::setenv("NCCL_SHM_DISABLE", "1", 1);
    ::setenv("NCCL_NET", "Socket", 1);
  }
  check(over_socket(rank, socket), gpus[rank % gpus.size()].name);
}

/// Both ranks are children, because a process cannot fork once it has used CUDA.
void in_two_processes(const Check& check) {
  constexpr int kSkipped = 77;
  ::setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  ::setenv("SIMGPU_PROCESSES", "2", 1);
  std::array<int, 2> sockets{};
  ASSERT_EQ(::socketpair(AF_UNIX, SOCK_STREAM, 0, sockets.data()), 0);
  std::array<pid_t, 2> children{};
  std::fflush(stdout);
  for (const int rank : {0, 1}) {
    children[rank] = ::fork();
    ASSERT_GE(children[rank], 0);
    if (children[rank] == 0) {
      ::close(sockets[1 - rank]);
      EXPECT_NO_THROW(check_rank(rank, sockets[rank], check));
      std::exit(testing::Test::HasFailure() ? 1 : testing::Test::IsSkipped() ? kSkipped : 0);
    }
  }
  std::ranges::for_each(sockets, ::close);
  std::array<int, 2> statuses{};
  for (const int rank : {0, 1}) {
    ::waitpid(children[rank], &statuses[rank], 0);
  }
  if (WEXITSTATUS(statuses[0]) == kSkipped) {
    GTEST_SKIP() << "this machine has no usable GPU";
  }
  EXPECT_EQ(statuses, (std::array{0, 0}));
}

TEST(NcclPair, ReplicasTrainAsOneDeviceDoes) {
  in_two_processes([](const Processes& pair, const std::string& gpu) {
    const std::string twice = gpu + "," + gpu;
    const TensorMap alone = weights_after({}, twice, {});
    for (const bool sharded : {false, true}) {
      EXPECT_TRUE(all_close(weights_after(pair, twice, {.replicas = 2, .shard_optimizer = sharded}),
                            alone, 1e-5))
          << "sharded " << sharded;
    }
    EXPECT_ERROR(weights_after(pair, "cpu:0,cpu:0", {.replicas = 2}), InvalidArgument,
                 "through MPI");
  });
}

TEST(NcclPair, APipelineTrainsToTheBitsOfOneProcess) {
  in_two_processes([](const Processes& pair, const std::string& gpu) {
    for (const std::string& schedule : schedule_names()) {
      PlanOptions options{.micro_batches = 4, .schedule = schedule};
      TensorMap alone = weights_after({}, gpu + "," + gpu, options);
      options.processes_per_replica = 2;
      const TensorMap own = weights_after(pair, gpu, options);
      std::erase_if(alone, [&](const auto& entry) { return !own.contains(entry.first); });
      EXPECT_FALSE(own.empty());
      EXPECT_TRUE(same_bits(own, alone)) << schedule;
    }
  });
}

}  // namespace
}  // namespace millrace::test
