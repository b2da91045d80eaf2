#include "runtime/local_part.hpp"

#include <algorithm>

#include "support/text.hpp"

namespace millrace::runtime {
namespace {

void require_divisible(const PlanOptions& options, int processes) {
  const int needed = options.replicas * options.processes_per_replica;
  if (options.processes_per_replica > 1 && processes != needed) {
    support::fail("the plan puts {} into {} processes each, so it needs {}, not {}; plan for {}",
                  support::counted(options.replicas, "replica"), options.processes_per_replica,
                  needed, processes, support::counted(processes, "process"));
  }
  if (needed % processes != 0) {
    support::fail(
        "{0} processes cannot divide a plan's {1}; plan for a multiple of {0}, or set "
        "PlanOptions::processes_per_replica to spread a replica's stages over them",
        processes, support::counted(options.replicas, "replica"));
  }
}

}  // namespace

LocalPart::LocalPart(const planning::Program& program, const Processes& processes) {
  require_divisible(program.options, processes.size());
  const int each = program.device_count() / processes.size();
  for (int device = 0; device < program.device_count(); ++device) {
    ranks.push_back(program.seat_of(device) / each);
  }
  first_device = static_cast<int>(std::ranges::find(ranks, processes.rank()) - ranks.begin());
  end_device = first_device + each;
  first_replica = first_device / program.devices_per_replica();
  end_replica = (end_device - 1) / program.devices_per_replica() + 1;
  for (int replica = first_replica; replica < end_replica; ++replica) {
    for (int stage = 0; stage < program.graph.stages(); ++stage) {
      if (const int device = program.device_of(replica, stage); owns(device)) {
        stages.push_back({replica, stage, device});
      }
    }
  }
  const planning::Rows last = program.rows[end_replica - 1].back();
  shard.first = program.rows[first_replica].front().first;
  shard.rows = last.first + last.count - shard.first;
  if (program.splits_replicas()) {
    std::vector<std::string>& fields = shard.fields.emplace();
    for (const Stage& own : stages) {
      for (const planning::HostPort& upload : program.evaluation[own.stage].uploads) {
        fields.push_back(program.network.nodes[upload.node].name);
      }
    }
  }
}

bool LocalPart::reads(const nn::Node& field) const {
  return !shard.fields || std::ranges::count(*shard.fields, field.name) > 0;
}

}  // namespace millrace::runtime
