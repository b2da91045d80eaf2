// The CUDA runtime: capture and graphs.

#include "simgpu/machine/machine.hpp"

namespace simgpu {
namespace {

struct Graph : Object {
  std::vector<std::shared_ptr<const Work>> nodes;
};

struct ExecutableGraph : Object {
  std::vector<std::shared_ptr<const Work>> nodes;
  const Task* previous_launch = nullptr;  ///< Its last node. A graph never overlaps itself.
};

}  // namespace

extern "C" {

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return runtime_call(__func__, Role::work, [&] {
    Stream& target = find_stream(stream);
    require(!target.capture, cudaErrorIllegalState, "the stream is already capturing");
    target.capture = Capture{mode, std::this_thread::get_id()};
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
    require(target.capture.has_value(), cudaErrorIllegalState, "the stream is not capturing");
    require(target.capture->mode == cudaStreamCaptureModeRelaxed ||
                target.capture->thread == std::this_thread::get_id(),
            cudaErrorStreamCaptureWrongThread, "another thread began the capture");
    Capture capture = std::move(*target.capture);
    target.capture.reset();
    std::erase(state.capturing, &target);
    if (capture.invalidated || state.captures_fail || state.injecting) {
      throw Failure{cudaErrorStreamCaptureInvalidated};
    }
    auto created = std::make_unique<Graph>();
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
    for (const std::shared_ptr<const Work>& node : graph.nodes) {
      Task* task = enqueue(target, node);
      task->in_graph = true;
      task->follow(graph.previous_launch);
      graph.previous_launch = task;
    }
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
