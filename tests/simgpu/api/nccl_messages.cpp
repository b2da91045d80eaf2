// ncclSend and ncclRecv at their worst. Nothing is buffered, so each end keeps its stream until the
// other is at the head of its own. There are no tags, so they match by their order alone.

#include <cstring>

#include "simgpu/api/nccl.hpp"

namespace simgpu {
namespace {

/// Each end posts a letter when it is ready: the size that it expects and, from a sender, the
/// bytes.
struct Message {
  Post post;
  std::string topic;
  bool sends = true;
  int own = 0;
  int peer = 0;
  Span bytes;
  bool posted = false;

  [[nodiscard]] std::string header() const { return text(bytes.end - bytes.begin, " "); }

  bool meet(Task& task) {
    if (!std::exchange(posted, true)) {
      run_on_device(task, [&] {
        std::string letter = header();
        if (sends) {
          letter.append(reinterpret_cast<const char*>(touch(task, bytes, Access::read)),
                        bytes.end - bytes.begin);
        }
        post.send_one(topic, own, peer, letter);
      });
    }
    return machine().fault != cudaSuccess || post.has_one(topic, peer, own);
  }

  void run(Task& task) const {
    const std::string letter = post.receive_one(topic, peer, own);
    if (!letter.starts_with(header())) {
      device_fault(task, cudaErrorLaunchFailure, text("meets another size in rank ", peer));
    }
    std::byte* const data = touch(task, bytes, sends ? Access::read : Access::write);
    (sends ? task.bytes_read : task.bytes_written) = task.work->bytes;
    if (!sends) {
      std::memcpy(data, &letter[header().size()], bytes.end - bytes.begin);
    }
  }
};

}  // namespace

void issue_message(const CollectiveCall& call) {
  check_stream(call);
  Communicator& communicator = find_communicator(call.communicator);
  Clique& clique = *communicator.clique;
  require(clique.post && call.peer < clique.ranks &&
              std::ranges::count(clique.local_ranks, call.peer) == 0,
          ncclInvalidArgument, "only messages to ranks in other processes are simulated");
  const bool sends = call.pattern == Pattern::send;
  const Span bytes =
      Span::of(sends ? call.source : call.destination, static_cast<std::int64_t>(call.count));
  require_memory_of(communicator.device, bytes, "the buffer");
  const auto [from, to] =
      sends ? std::pair(communicator.rank, call.peer) : std::pair(call.peer, communicator.rank);
  const auto message = std::make_shared<Message>(
      Message{clique.post.value(), text("from", from, "-", communicator.messages[{from, to}]++),
              sends, communicator.rank, call.peer, bytes});
  Task& task = enqueue_communication(call, sends ? "ncclSend" : "ncclRecv", call.count);
  task.rendezvous = open_meeting(clique, 1);
  task.rendezvous->parts[0] = &task;
  task.rendezvous->meet = [message](const Rendezvous& met) { return message->meet(*met.parts[0]); };
  task.rendezvous->run = [message](const Rendezvous& met) { message->run(*met.parts[0]); };
}

}  // namespace simgpu
