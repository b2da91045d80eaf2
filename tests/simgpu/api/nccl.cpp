// NCCL's communicators and groups, whose ranks in this process all start together.

#include "simgpu/api/nccl.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <random>

namespace simgpu {
namespace {

struct RankRequest {
  ncclComm_t* result = nullptr;
  std::uint64_t id = 0;
  int ranks = 0;
  int rank = 0;
  int device = 0;
  bool blocking = true;
  std::uint64_t nonce = 0;  ///< Tells the ids of different processes apart.
};

/// Nothing takes effect before the outermost ncclGroupEnd.
struct Group {
  int depth = 0;
  bool failed = false;
  std::vector<RankRequest> requests;
  std::vector<CollectiveCall> collectives;
  std::vector<ncclComm_t> finalizing;
};

thread_local Group open_group;

ncclResult_t nccl_call(const char* name, Role role, const std::function<void()>& body) {
  return library_call(name, role, ncclUnhandledCudaError, body);
}

/// For a call that can join a group. If it fails, the whole group does.
ncclResult_t grouped_call(const char* name, const std::function<void()>& body) {
  const ncclResult_t result = nccl_call(name, Role::query, body);
  open_group.failed |= result != ncclSuccess && open_group.depth > 0;
  return result;
}

void require_group(int ranks) {
  require(open_group.depth > 0 || ranks == 1, ncclInvalidUsage,
          "a thread that drives several ranks must group their calls, or the first can block");
}

/// Otherwise a missing rank can only be a mistake.
bool has_other_processes() {
  return std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr ||
         std::getenv("SIMGPU_PROCESSES") != nullptr;
}

/// As in NCCL, a GPU is known by its card and its host, which NCCL_HOSTID replaces.
std::function<bool()> meet_other_processes(Clique& clique,
                                           const std::vector<RankRequest>& requests) {
  const Post& post = clique.post.emplace(text(requests.front().nonce, "-", requests.front().id),
                                         clique.ranks, clique.local_ranks);
  std::vector<std::string> gpus;
  gpus.reserve(requests.size());
  for (const RankRequest& request : requests) {
    gpus.push_back(text(setting("NCCL_HOSTID", ""), " ", machine().device(request.device).card));
  }
  post.send("init", gpus);
  return [post] {
    if (!post.arrived("init")) {
      return false;
    }
    const std::vector<std::string> all = post.receive("init");
    require(std::set(all.begin(), all.end()).size() == all.size(), ncclInvalidUsage,
            "duplicate GPU: two processes have a rank of one communicator on the same device");
    return true;
  };
}

Communicator& find_idle(ncclComm_t handle) {
  Communicator& communicator = find_communicator(handle);
  require(!communicator.clique->in_progress, ncclInvalidArgument,
          "the communicator's last call is still in progress");
  return communicator;
}

/// Waits for the work or, for non-blocking ranks, leaves it to ncclCommGetAsyncError.
ncclResult_t start(Clique& clique, const std::function<bool()>& work) {
  if (!clique.blocking) {
    clique.in_progress = work;
    return ncclInProgress;
  }
  while (!work()) {
    lock_machine().mutex()->pause();
  }
  return ncclSuccess;
}

void check_requests(const std::vector<RankRequest>& requests) {
  require_may_block();
  std::set<int> ranks;
  std::set<int> devices;
  for (const RankRequest& request : requests) {
    require(request.ranks == requests.front().ranks && ranks.insert(request.rank).second,
            ncclInvalidArgument, "the ranks disagree on their number, or one is repeated");
    require(devices.insert(machine().device(request.device).card).second, ncclInvalidUsage,
            "duplicate GPU: device ", request.device, " has two ranks of one communicator");
  }
  if (static_cast<int>(ranks.size()) < requests.front().ranks && has_other_processes()) {
    return;
  }
  require(static_cast<int>(ranks.size()) == requests.front().ranks, ncclInvalidUsage,
          "deadlock: a rank is missing from the group");
  require(machine().unused_nccl_ids.erase(requests.front().id) == 1, ncclInvalidArgument,
          "the id was used before, or does not come from ncclGetUniqueId");
}

ncclResult_t create_communicators(const std::vector<RankRequest>& requests) {
  ncclResult_t result = ncclSuccess;
  std::map<std::uint64_t, std::vector<RankRequest>> by_id;
  for (const RankRequest& request : requests) {
    by_id[request.id].push_back(request);
  }
  for (const auto& entry : by_id) {
    check_requests(entry.second);
  }
  for (auto& entry : by_id) {
    std::sort(entry.second.begin(), entry.second.end(),
              [](const RankRequest& a, const RankRequest& b) { return a.rank < b.rank; });
    const auto clique = std::make_shared<Clique>();
    clique->ranks = entry.second.front().ranks;
    for (const RankRequest& request : entry.second) {
      clique->local_ranks.push_back(request.rank);
    }
    clique->blocking = entry.second.front().blocking;
    result = start(
        *clique, std::ssize(entry.second) < clique->ranks
                     ? meet_other_processes(*clique, entry.second)
                     : [] { return true; });
    std::size_t slot = 0;
    for (const RankRequest& request : entry.second) {
      auto communicator = std::make_unique<Communicator>();
      communicator->clique = clique;
      communicator->rank = request.rank;
      communicator->slot = slot++;
      communicator->bytes = kCommunicatorBytes;
      *request.result =
          static_cast<ncclComm_t>(add_object(std::move(communicator), request.device));
    }
  }
  return result;
}

void flush(Communicator& communicator) {
  require_no_capture();
  communicator.finalized = true;
  if (communicator.last != nullptr) {
    host_wait(communicator.device, {communicator.last});
  }
}

ncclResult_t finalize(const std::vector<ncclComm_t>& handles) {
  ncclResult_t result = ncclSuccess;
  for (ncclComm_t handle : handles) {
    Communicator& communicator = find_communicator(handle);
    flush(communicator);
    Clique& clique = *communicator.clique;
    if (clique.post && communicator.slot == 0) {
      clique.post->send("finalize", std::vector<std::string>(clique.local_ranks.size()));
      result = start(clique, [post = *clique.post] {
        return post.arrived("finalize") && !post.receive("finalize").empty();
      });
    }
  }
  return result;
}

ncclResult_t communicate(const std::vector<CollectiveCall>& calls) {
  for (const CollectiveCall& call : calls) {
    require(call.peer < 0 || calls.size() == 1, ncclInvalidUsage,
            "a send or a receive is simulated only in a group of its own");
    const cudaError_t fault = machine().fault_of(find_communicator(call.communicator).device);
    if (fault != cudaSuccess) {
      throw Failure{fault};
    }
  }
  return start(*find_communicator(calls.front().communicator).clique, [calls] {
    calls.front().peer < 0 ? issue_collectives(calls) : issue_message(calls.front());
    return true;
  });
}

void submit_unless_grouped() {
  if (open_group.depth > 0) {
    return;
  }
  const Group group = std::exchange(open_group, {});
  if (group.failed || machine().injecting) {
    throw Failure{};
  }
  require(group.requests.empty() || group.collectives.empty(), ncclInvalidUsage,
          "a group cannot both create communicators and communicate");
  if (!group.requests.empty() || !group.collectives.empty()) {
    current_device();  // NCCL ends by setting the device that it found, which creates its context.
  }
  const ncclResult_t result = !group.requests.empty()      ? create_communicators(group.requests)
                              : !group.collectives.empty() ? communicate(group.collectives)
                                                           : finalize(group.finalizing);
  if (result != ncclSuccess) {
    throw Failure{cudaSuccess, result};
  }
}

bool reports_outage(const Clique& clique) {
  return machine().outage == Outage::reported && machine().blocked_threads > 0 &&
         !clique.meetings.empty() && clique.meetings.back()->cut_off;
}

ncclResult_t collective_call(const char* name, ncclDataType_t type, const CollectiveCall& call) {
  return grouped_call(name, [&] {
    require(type == (call.pattern < Pattern::send ? ncclFloat32 : ncclUint8) &&
                (call.reduction == ncclSum || call.reduction == ncclAvg),
            ncclInvalidArgument,
            "only sums and averages of fp32 and messages of bytes are simulated");
    require_group(find_idle(call.communicator).clique->ranks);
    if (call.count > 0) {
      open_group.collectives.push_back(call);
    }
    submit_unless_grouped();
  });
}

}  // namespace

extern "C" {

const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclRemoteError) {
    return "the network failed";
  }
  return result == ncclSuccess ? "no error" : "refused by the simulated GPU";
}

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION(2, 28, 9);
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* state) {
  return nccl_call(__func__, Role::query, [&] {
    const std::shared_ptr<Clique> clique = find_communicator(communicator).clique;
    if (clique->in_progress && !thread_state().watches) {
      const std::function<bool()> work = std::exchange(clique->in_progress, {});
      clique->in_progress = work() ? nullptr : work;
    }
    *state = clique->in_progress ? ncclInProgress : ncclSuccess;
    if (reports_outage(*clique)) {
      *state = ncclRemoteError;
    }
  });
}

const char* ncclGetLastError(ncclComm_t /*communicator*/) {
  return "";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return nccl_call(__func__, Role::query, [&] {
    const auto number = static_cast<std::uint64_t>(machine().calls);
    machine().unused_nccl_ids.insert(number);
    *id = {};
    std::memcpy(id->internal, &number, sizeof(number));
    const std::uint64_t nonce = std::random_device()();
    std::memcpy(id->internal + sizeof(number), &nonce, sizeof(nonce));
  });
}

ncclResult_t ncclGroupStart() {
  return nccl_call(__func__, Role::query, [] {
    ++open_group.depth;
    ++machine().open_nccl_groups;
  });
}

ncclResult_t ncclGroupEnd() {
  return nccl_call(__func__, Role::release, [] {
    require(open_group.depth > 0, ncclInvalidUsage, "no group is open");
    --open_group.depth;
    --machine().open_nccl_groups;
    open_group.failed |= machine().injecting;
    submit_unless_grouped();
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return grouped_call(__func__, [&] {
    *communicator = nullptr;
    require(rank >= 0 && rank < ranks, ncclInvalidArgument, "the rank is out of range");
    require_group(ranks);
    RankRequest request{
        communicator, 0, ranks, rank, current_device(), config == nullptr || config->blocking != 0};
    std::memcpy(&request.id, id.internal, sizeof(request.id));
    std::memcpy(&request.nonce, id.internal + sizeof(request.id), sizeof(request.nonce));
    open_group.requests.push_back(request);
    submit_unless_grouped();
  });
}

ncclResult_t ncclAllReduce(const void* source, void* destination, std::size_t count,
                           ncclDataType_t type, ncclRedOp_t reduction, ncclComm_t communicator,
                           cudaStream_t stream) {
  return collective_call(
      __func__, type,
      {Pattern::all_reduce, communicator, source, destination, count, reduction, stream});
}

ncclResult_t ncclReduceScatter(const void* source, void* destination, std::size_t count,
                               ncclDataType_t type, ncclRedOp_t reduction, ncclComm_t communicator,
                               cudaStream_t stream) {
  return collective_call(
      __func__, type,
      {Pattern::reduce_scatter, communicator, source, destination, count, reduction, stream});
}

ncclResult_t ncclAllGather(const void* source, void* destination, std::size_t count,
                           ncclDataType_t type, ncclComm_t communicator, cudaStream_t stream) {
  return collective_call(
      __func__, type,
      {Pattern::all_gather, communicator, source, destination, count, ncclSum, stream});
}

ncclResult_t ncclSend(const void* source, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return collective_call(
      __func__, type, {Pattern::send, communicator, source, nullptr, count, ncclSum, stream, peer});
}

ncclResult_t ncclRecv(void* destination, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return collective_call(
      __func__, type,
      {Pattern::receive, communicator, nullptr, destination, count, ncclSum, stream, peer});
}

ncclResult_t ncclCommFinalize(ncclComm_t communicator) {
  return grouped_call(__func__, [&] {
    const Communicator& target = find_idle(communicator);
    require(!target.finalized, ncclInvalidArgument, "the communicator was finalised");
    require_group(target.clique->ranks);
    open_group.finalizing.push_back(communicator);
    submit_unless_grouped();
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  return nccl_call(__func__, Role::release, [&] {
    Communicator& target = find_idle(communicator);
    if (!target.finalized) {
      flush(target);
    }
    remove_object(target);
  });
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  return nccl_call(__func__, Role::release, [&] {
    const Communicator& target = find_communicator(communicator);
    require(machine().open_nccl_groups == open_group.depth &&
                !(thread_state().watches && target.clique->blocking),
            ncclInvalidUsage,
            "an abort from another thread is safe only for a non-blocking communicator, and while "
            "no other thread is inside NCCL");
    target.clique->in_progress = nullptr;
    for (const OpenCollective& collective : target.clique->collectives) {
      if (!std::exchange(collective.rendezvous->aborted, true) && collective.missing_ranks > 0) {
        --machine().half_issued_collectives;
      }
    }
    for (const std::shared_ptr<Rendezvous>& meeting : target.clique->meetings) {
      meeting->aborted = true;
    }
    remove_object(target);
  });
}

}  // extern "C"
}  // namespace simgpu
