#include "runtime/groups.hpp"

#include "support/text.hpp"

namespace millrace::runtime {
namespace {

/// "stage 1 of replica 0", for each rank.
std::vector<std::string> roles_of(const planning::Program& program, const LocalPart& local,
                                  int processes) {
  std::vector<std::string> roles(processes);
  for (int replica = 0; program.splits_replicas() && replica < program.options.replicas;
       ++replica) {
    std::map<int, std::vector<std::string>> stages;
    for (int stage = 0; stage < program.graph.stages(); ++stage) {
      stages[local.ranks[program.device_of(replica, stage)]].push_back(std::to_string(stage));
    }
    for (const auto& [rank, own] : stages) {
      roles[rank] = fmt::format("stage{} {} of replica {}", own.size() > 1 ? "s" : "",
                                support::join(own), replica);
    }
  }
  return roles;
}

}  // namespace

Groups::Groups(const planning::Program& program, const LocalPart& local, const Devices& devices,
               const Processes& processes)
    : program_(program), local_(local), job_(processes.size() > 1 ? processes.peers() : nullptr) {
  const auto join = [&](int first, int stride, core::Peers* peers) {
    std::vector<core::Device*> ranks;
    for (int entry = first; entry < devices.size(); entry += stride) {
      ranks.push_back(devices.entries()[entry].get());
    }
    return peers != nullptr ? ranks[0]->join_collective(ranks, *peers)
                            : ranks[0]->create_collective(ranks);
  };
  if (job_ != nullptr) {
    job_->set_roles(roles_of(program, local, processes.size()));
  }
  if (program.splits_replicas()) {
    whole_job_ = join(0, 1, job_);
    std::vector<int> ranks(program.options.replicas);
    for (int replica = 0; replica < std::ssize(ranks); ++replica) {
      ranks[replica] = local.ranks[program.device_of(replica, local.stages[0].stage)];
    }
    same_stages_ = core::make_subgroup(*processes.peers(), std::move(ranks));
  }
  const bool reduces = !program.segment(planning::SegmentKind::reduce).commands.empty();
  const bool gathers_results = job_ != nullptr && !whole_job_ && !program.options.inference_only;
  for (int position = 0; (reduces || gathers_results) && position < program.part_width();
       ++position) {
    by_position_.push_back(
        join(position, program.part_width(), same_stages_ ? same_stages_.get() : job_));
  }
}

void Groups::skip(std::int64_t count) const {
  if (count > 0) {
    job_->arrivals->skip(count);
  }
}

}  // namespace millrace::runtime
