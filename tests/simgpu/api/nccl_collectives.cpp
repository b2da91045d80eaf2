// How the ranks' calls are matched, ordered and summed.

#include <algorithm>
#include <cstring>

#include "simgpu/api/nccl.hpp"

namespace simgpu {
namespace {

Span floats_at(const void* data, std::size_t count) {
  return Span::of(data, static_cast<std::int64_t>(count * sizeof(float)));
}

const char* name_of(Pattern pattern) {
  if (pattern == Pattern::all_reduce) {
    return "ncclAllReduce";
  }
  return pattern == Pattern::reduce_scatter ? "ncclReduceScatter" : "ncclAllGather";
}

Span source_of(const CollectiveCall& call, std::size_t ranks) {
  return floats_at(call.source, call.count * (call.pattern == Pattern::reduce_scatter ? ranks : 1));
}

Span destination_of(const CollectiveCall& call, std::size_t ranks) {
  return floats_at(call.destination,
                   call.count * (call.pattern == Pattern::all_gather ? ranks : 1));
}

/// What every rank would hold after an all-reduce or an all-gather. As in a ring, each share of the
/// buffer starts its sum at another rank. So with more than two ranks the rounding depends on how
/// the data was cut into calls.
std::vector<float> whole_result(const CollectiveCall& call, std::vector<const float*> sources) {
  const std::size_t ranks = sources.size();
  const std::size_t count = call.count * (call.pattern == Pattern::all_reduce ? 1 : ranks);
  const float divisor = call.reduction == ncclAvg ? static_cast<float>(ranks) : 1;
  std::vector<float> result(count);
  for (std::size_t share = 0; share < ranks; ++share) {
    if (call.pattern == Pattern::all_gather) {
      std::memcpy(&result[share * call.count], sources[share], call.count * sizeof(float));
      continue;
    }
    for (std::size_t at = count * share / ranks; at < count * (share + 1) / ranks; ++at) {
      float sum = sources[0][at];
      for (std::size_t rank = 1; rank < ranks; ++rank) {
        sum += sources[rank][at];
      }
      result[at] = sum / divisor;
    }
    std::rotate(sources.begin(), sources.begin() + 1, sources.end());
  }
  return result;
}

/// One collective's part in this process.
struct Meeting {
  int ranks = 0;
  std::vector<int> local_ranks;
  std::optional<Post> post;
  std::string topic;
  std::shared_ptr<std::vector<CollectiveCall>> calls;
  bool posted = false;

  /// Ends what a rank sends, so that the others can check that it made the same call.
  [[nodiscard]] std::string signature() const {
    const CollectiveCall& call = calls->front();
    return text(" ", name_of(call.pattern), " of ", call.count);
  }

  [[nodiscard]] const std::byte* read_source(const Rendezvous& rendezvous, std::size_t slot) const {
    return touch(*rendezvous.parts[slot], source_of((*calls)[slot], ranks), Access::read);
  }

  bool meet(const Rendezvous& rendezvous) {
    if (!std::exchange(posted, true)) {
      run_on_device(*rendezvous.parts[0], [&] {
        std::vector<std::string> letters;
        for (std::size_t slot = 0; slot < calls->size(); ++slot) {
          const Span source = source_of((*calls)[slot], ranks);
          letters.emplace_back(reinterpret_cast<const char*>(read_source(rendezvous, slot)),
                               source.end - source.begin) += signature();
        }
        post->send(topic, letters);
      });
    }
    return machine().fault != cudaSuccess || post->arrived(topic);
  }

  void run(const Rendezvous& rendezvous) const {
    const std::vector<std::string> letters =
        post ? post->receive(topic) : std::vector<std::string>();
    std::vector<const float*> sources(ranks);
    for (std::size_t rank = 0; rank < letters.size(); ++rank) {
      if (!letters[rank].ends_with(signature())) {
        device_fault(*rendezvous.parts[0], cudaErrorLaunchFailure,
                     text("meets another operation or count in rank ", rank));
      }
      sources[rank] = reinterpret_cast<const float*>(letters[rank].data());
    }
    std::vector<std::byte*> destinations;
    for (std::size_t slot = 0; slot < calls->size(); ++slot) {
      Task& task = *rendezvous.parts[slot];
      sources[local_ranks[slot]] = reinterpret_cast<const float*>(read_source(rendezvous, slot));
      destinations.push_back(touch(task, destination_of((*calls)[slot], ranks), Access::write));
      task.bytes_read = task.work->bytes;
      task.bytes_written = task.work->bytes;
    }
    const CollectiveCall& call = calls->front();
    std::vector<float> result = whole_result(call, sources);
    if (machine().config.peer_access == PeerAccess::corrupting &&
        setting("NCCL_P2P_DISABLE", "0") != "1") {
      result[result.size() / 2] += 1;
    }
    const bool scatters = call.pattern == Pattern::reduce_scatter;
    for (std::size_t slot = 0; slot < calls->size(); ++slot) {
      std::memcpy(destinations[slot], &result[scatters ? local_ranks[slot] * call.count : 0],
                  (scatters ? call.count : result.size()) * sizeof(float));
    }
  }
};

void check_call(const CollectiveCall& call) {
  const Communicator& communicator = find_communicator(call.communicator);
  check_stream(call);
  const Span source = source_of(call, communicator.clique->ranks);
  const Span destination = destination_of(call, communicator.clique->ranks);
  require_memory_of(communicator.device, source, "the source");
  require_memory_of(communicator.device, destination, "the destination");
  const std::size_t share = communicator.rank * call.count * sizeof(float);
  const bool in_place = source.begin + (call.pattern == Pattern::reduce_scatter ? share : 0) ==
                        destination.begin + (call.pattern == Pattern::all_gather ? share : 0);
  require(in_place || !source.overlaps(destination), ncclInvalidArgument,
          "source and destination overlap without being the same, or the rank's own share");
}

OpenCollective& next_collective(Communicator& communicator, const CollectiveCall& call) {
  Clique& clique = *communicator.clique;
  if (communicator.issued == clique.collectives.size()) {
    const std::size_t ranks = clique.local_ranks.size();
    auto calls = std::make_shared<std::vector<CollectiveCall>>(ranks);
    const std::shared_ptr<Rendezvous> rendezvous = open_meeting(clique, ranks);
    const auto meeting = std::make_shared<Meeting>(
        Meeting{clique.ranks, clique.local_ranks, clique.post, text(communicator.issued), calls});
    rendezvous->run = [meeting](const Rendezvous& met) { meeting->run(met); };
    if (clique.post) {
      rendezvous->meet = [meeting](const Rendezvous& met) { return meeting->meet(met); };
    }
    clique.collectives.push_back({rendezvous, calls, call, static_cast<int>(ranks)});
    ++machine().half_issued_collectives;
  }
  return clique.collectives[communicator.issued];
}

Task& issue_rank(const CollectiveCall& call) {
  Communicator& communicator = find_communicator(call.communicator);
  OpenCollective& collective = next_collective(communicator, call);
  const std::size_t shares = call.pattern == Pattern::all_reduce ? 1 : communicator.clique->ranks;
  Task& task =
      enqueue_communication(call, name_of(call.pattern), shares * call.count * sizeof(float));
  task.rendezvous = collective.rendezvous;
  collective.rendezvous->parts[communicator.slot] = &task;
  (*collective.calls)[communicator.slot] = call;
  ++communicator.issued;
  if (--collective.missing_ranks == 0 && !collective.rendezvous->aborted) {
    --machine().half_issued_collectives;
  }
  return task;
}

/// Issues some ranks of one collective. None of them can end before the others have started.
void issue_together(const std::vector<CollectiveCall>& calls) {
  for (const CollectiveCall& call : calls) {
    const Communicator& communicator = find_communicator(call.communicator);
    const auto& open = communicator.clique->collectives;
    const CollectiveCall& first =
        communicator.issued < open.size() ? open[communicator.issued].first : calls.front();
    require(call.count == first.count && call.reduction == first.reduction &&
                call.pattern == first.pattern,
            ncclInvalidUsage, "the ranks disagree on the count (", call.count, " and ", first.count,
            "), the reduction or the operation");
  }
  std::vector<Task*> tasks;
  std::vector<const Task*> earlier;
  for (const CollectiveCall& call : calls) {
    tasks.push_back(&issue_rank(call));
    earlier.insert(earlier.end(), tasks.back()->predecessors.begin(),
                   tasks.back()->predecessors.end());
  }
  for (Task* task : tasks) {
    for (const Task* predecessor : earlier) {
      task->follow(predecessor);
    }
  }
}

/// The calls that make up the same collective as `calls[index]`, if each is its device's first.
std::vector<std::size_t> leading_collective(const std::vector<CollectiveCall>& calls,
                                            std::size_t index) {
  const Communicator& wanted = find_communicator(calls[index].communicator);
  std::vector<std::size_t> members;
  std::set<int> devices;
  std::set<int> ranks;
  for (std::size_t at = 0; at < calls.size(); ++at) {
    const Communicator& other = find_communicator(calls[at].communicator);
    const bool leads = devices.insert(other.device).second;
    if (other.clique == wanted.clique && other.issued == wanted.issued &&
        ranks.insert(other.rank).second) {
      if (!leads) {
        return {};
      }
      members.push_back(at);
    }
  }
  return members;
}

}  // namespace

Communicator& find_communicator(ncclComm_t handle) {
  return find<Communicator>(handle, "communicator");
}

void check_stream(const CollectiveCall& call) {
  const Communicator& communicator = find_communicator(call.communicator);
  const Stream& stream = find_stream(call.stream);
  require(!communicator.finalized, ncclInvalidArgument, "the communicator was finalised");
  require(!stream.capture, ncclInvalidUsage, "collectives must stay outside a capture");
  require(stream.device == communicator.device, ncclInvalidArgument,
          "the stream belongs to device ", stream.device, " and the communicator to device ",
          communicator.device);
}

std::shared_ptr<Rendezvous> open_meeting(Clique& clique, std::size_t parts) {
  const auto& rendezvous = clique.meetings.emplace_back(std::make_shared<Rendezvous>());
  rendezvous->parts.resize(parts);
  std::int64_t& countdown = machine().collectives_until_outage;
  machine().network_down |= countdown > 0 && --countdown == 0;
  rendezvous->cut_off = machine().network_down;
  return rendezvous;
}

Task& enqueue_communication(const CollectiveCall& call, const char* name, std::size_t bytes) {
  Task& task =
      *enqueue(find_stream(call.stream),
               {.kind = Kind::collective, .name = name, .bytes = static_cast<std::int64_t>(bytes)});
  task.follow(std::exchange(find_communicator(call.communicator).last, &task));
  Device& device = machine().device(task.device);
  ++device.counters.collectives;
  const Task* previous = std::exchange(device.last_collective, &task);
  if (previous != nullptr && !previous->seen_by(task.clock)) {
    report(text(task.describe(), " is not ordered after ", previous->describe(),
                ": collectives that share a GPU need one order, or they can deadlock"));
  }
  return task;
}

void issue_collectives(const std::vector<CollectiveCall>& calls) {
  std::for_each(calls.begin(), calls.end(), check_call);
  std::vector<CollectiveCall> left = calls;
  while (!left.empty()) {
    std::vector<std::size_t> members;
    for (std::size_t index = 0; index < left.size() && members.empty(); ++index) {
      members = leading_collective(left, index);
    }
    require(!members.empty(), ncclInvalidUsage, "the ranks issue collectives in different orders");
    std::vector<CollectiveCall> together;
    for (const std::size_t member : members) {
      const auto position = left.begin() + static_cast<std::ptrdiff_t>(member - together.size());
      together.push_back(*position);
      left.erase(position);
    }
    issue_together(together);
  }
}

}  // namespace simgpu
