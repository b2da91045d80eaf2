#pragma once

#include <nccl.h>

#include "simgpu/api/nccl_post.hpp"
#include "simgpu/machine/machine.hpp"

namespace simgpu {

enum class Pattern : std::uint8_t { all_reduce, reduce_scatter, all_gather, send, receive };

struct CollectiveCall {
  Pattern pattern = Pattern::all_reduce;
  ncclComm_t communicator = nullptr;
  const void* source = nullptr;
  void* destination = nullptr;
  std::size_t count = 0;  ///< Of one share, unless it is an all-reduce. A message counts bytes.
  ncclRedOp_t reduction = ncclSum;
  cudaStream_t stream = nullptr;
  int peer = -1;  ///< Of a send or a receive.
};

/// One collective, from its first rank's call on.
struct OpenCollective {
  std::shared_ptr<Rendezvous> rendezvous;
  std::shared_ptr<std::vector<CollectiveCall>> calls;  ///< By slot.
  CollectiveCall first;
  int missing_ranks = 0;
};

/// The ranks that were created from one id.
struct Clique {
  int ranks = 0;
  std::vector<int> local_ranks;  ///< Ascending.
  std::optional<Post> post;      ///< To the ranks in other processes, if there are any.
  std::vector<OpenCollective> collectives;
  /// Of its collectives and messages, in the order in which this process began them.
  std::vector<std::shared_ptr<Rendezvous>> meetings;
  bool blocking = true;
  /// What is left of the latest group's work, if the ranks are non-blocking. It is done while the
  /// host polls, and returns whether it has ended.
  std::function<bool()> in_progress;
};

struct Communicator : Object {
  std::shared_ptr<Clique> clique;
  int rank = 0;
  std::size_t slot = 0;  ///< Its place among the local ranks.
  std::size_t issued = 0;
  std::map<std::pair<int, int>, int> messages;  ///< How many it has issued, by sender and receiver.
  const Task* last = nullptr;
  bool finalized = false;
};

[[nodiscard]] Communicator& find_communicator(ncclComm_t handle);
/// Puts the calls of a group on their streams.
void issue_collectives(const std::vector<CollectiveCall>& calls);
void issue_message(const CollectiveCall& call);

// What those two share.

void check_stream(const CollectiveCall& call);
/// For `parts` ranks of this process.
[[nodiscard]] std::shared_ptr<Rendezvous> open_meeting(Clique& clique, std::size_t parts);
/// Reports a kernel that may overlap the GPU's last communication.
Task& enqueue_communication(const CollectiveCall& call, const char* name, std::size_t bytes);

}  // namespace simgpu
