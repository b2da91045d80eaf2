// The CUDA runtime: capture and graphs.

#include <algorithm>

#include "simgpu/machine/machine.hpp"

namespace simgpu {
namespace {

struct Graph : Object {
  std::vector<GraphNode> nodes;
  std::vector<std::size_t> ends;  ///< What later work on the launching stream follows.
};

struct ExecutableGraph : Object {
  std::vector<GraphNode> nodes;
  std::vector<std::size_t> ends;
  const Task* previous_launch = nullptr;  ///< Its last node. A graph never overlaps itself.
};

/// Whether the stream that began the capture has waited for all the work of the others.
bool is_joined(const std::vector<GraphNode>& nodes, const std::vector<std::size_t>& ends) {
  std::vector<bool> reached(nodes.size(), false);
  for (const std::size_t end : ends) {
    reached[end] = true;
  }
  for (std::size_t node = nodes.size(); node-- > 0;) {
    for (const std::size_t earlier : nodes[node].after) {
      reached[earlier] = reached[earlier] || reached[node];
    }
  }
  return std::ranges::count(reached, false) == 0;
}

}  // namespace

extern "C" {

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return runtime_call(__func__, Role::work, [&] {
    Stream& target = find_stream(stream);
    require(!target.capture, cudaErrorIllegalState, "the stream is already capturing");
    target.capture = std::make_shared<Capture>(Capture{mode, std::this_thread::get_id()});
    target.lane = 0;
    target.tips.clear();
    machine().capturing.push_back(&target);
    ++machine().counters(target.device).captures;
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  const auto lock = lock_machine();
  const bool watched = std::exchange(thread_state().watches, *mode == cudaStreamCaptureModeRelaxed);
  *mode = watched ? cudaStreamCaptureModeRelaxed : cudaStreamCaptureModeGlobal;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return runtime_call(__func__, Role::release, [&] {
    Machine& state = machine();
    Stream& target = find_stream(stream);
    *graph = nullptr;
    require(target.capture != nullptr, cudaErrorIllegalState, "the stream is not capturing");
    require(target.lane == 0, cudaErrorStreamCaptureUnmatched, "another stream began the capture");
    require(target.capture->mode == cudaStreamCaptureModeRelaxed ||
                target.capture->thread == std::this_thread::get_id(),
            cudaErrorStreamCaptureWrongThread, "another thread began the capture");
    Capture capture = std::move(*target.capture);
    target.capture.reset();
    for (Stream* branch : capture.branches) {
      branch->capture.reset();
    }
    std::erase(state.capturing, &target);
    if (capture.invalidated || state.captures_fail || state.injecting) {
      throw Failure{cudaErrorStreamCaptureInvalidated};
    }
    if (!is_joined(capture.nodes, target.tips)) {
      throw Failure{cudaErrorStreamCaptureUnjoined};
    }
    auto created = std::make_unique<Graph>();
    created->ends = target.tips;
    created->nodes = std::move(capture.nodes);
    *graph = static_cast<cudaGraph_t>(add_object(std::move(created), target.device));
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  return runtime_call(__func__, Role::work, [&] {
    const auto& source = find<Graph>(graph, "graph");
    require_current(source, "graph");
    require_may_block();
    auto created = std::make_unique<ExecutableGraph>();
    created->nodes = source.nodes;
    created->ends = source.ends;
    created->bytes = kGraphNodeBytes * std::ssize(source.nodes);
    *executable = static_cast<cudaGraphExec_t>(add_object(std::move(created), source.device));
  });
}

cudaError_t cudaGraphUpload(cudaGraphExec_t executable, cudaStream_t stream) {
  return runtime_call(__func__, Role::work, [&] {
    require_current(find<ExecutableGraph>(executable, "executable graph"), "graph");
    require_current(find_stream(stream), "stream");
    require_may_block();
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return runtime_call(__func__, Role::work, [&] {
    auto& graph = find<ExecutableGraph>(executable, "executable graph");
    Stream& target = find_stream(stream);
    require_current(target, "stream");
    require_current(graph, "graph");
    require(!target.capture, cudaErrorStreamCaptureUnsupported, "not allowed during a capture");
    ++machine().counters(target.device).graph_launches;
    const Task* before = machine().timeline.last(target.queue);
    std::vector<const Task*> tasks;
    for (const GraphNode& node : graph.nodes) {
      Task* task = enqueue(target, node.work, node.lane);
      task->in_graph = true;
      if (node.after.empty()) {
        task->follow(before);
        task->follow(graph.previous_launch);
      }
      for (const std::size_t earlier : node.after) {
        task->follow(tasks[earlier]);
      }
      tasks.push_back(task);
    }
    if (std::ranges::any_of(graph.ends, [&](auto end) { return graph.nodes[end].lane > 0; })) {
      Task* join = enqueue(target, {.kind = Kind::wait, .name = machine().call});
      join->in_graph = true;
      for (const std::size_t end : graph.ends) {
        join->follow(tasks[end]);
      }
    }
    graph.previous_launch = machine().timeline.last(target.queue);
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return runtime_call(__func__, Role::release, [&] { remove_object(find<Graph>(graph, "graph")); });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return runtime_call(__func__, Role::release, [&] {
    remove_object(find<ExecutableGraph>(executable, "executable graph"));
  });
}

}  // extern "C"
}  // namespace simgpu
