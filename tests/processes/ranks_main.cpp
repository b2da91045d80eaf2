#include <mpi.h>

#include <algorithm>

#include <gmock/gmock.h>

#include "processes/ranks.hpp"

namespace millrace::test {
namespace {

std::string kind_under_test;

}  // namespace

const std::string& device_kind() {
  return kind_under_test;
}

Processes join_world(const ProcessOptions& options) {
  MPI_Barrier(MPI_COMM_WORLD);  // Or a short timeout could run out while a rank ends its last test.
  return Processes::from_mpi_communicator(MPI_Comm_c2f(MPI_COMM_WORLD), options);
}

Trainer trainer_in(const Processes& processes, const Plan& planned, TrainerOptions options,
                   const Optimizer& optimizer, double timeout_seconds) {
  const int count = planned.device_count() / processes.size();
  std::string list;
  for (int index = 0; index < count; ++index) {
    list += (index == 0 ? "" : ",") + device_kind() + ":" +
            std::to_string(processes.rank() * count + index);
  }
  options.processes = processes;
  return {planned, processes.open_devices(list, {.threads = 1, .timeout_seconds = timeout_seconds}),
          optimizer, options};
}

Batch own_rows(const TensorMap& rows, const Plan& planned, const Processes& processes) {
  const Shard shard = shard_of(planned, processes);
  Batch batch;
  for (const auto& [name, tensor] : rows) {
    if (!shard.fields || std::ranges::count(*shard.fields, name) > 0) {
      batch[name] = tensor.view().slice(shard.first, shard.rows);
    }
  }
  return batch;
}

}  // namespace millrace::test

int main(int argc, char** argv) {
  testing::InitGoogleMock(&argc, argv);
  millrace::test::kind_under_test = argc > 1 ? argv[1] : "cpu";
  int level = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
  const int status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
