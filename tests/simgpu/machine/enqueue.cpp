// The host's side of a stream: adding work, and waiting for it.

#include "simgpu/machine/machine.hpp"

namespace simgpu {

Stream& find_stream(const void* handle) {
  require(handle != nullptr && handle != cudaStreamLegacy && handle != cudaStreamPerThread,
          cudaErrorInvalidResourceHandle, "the default stream must not be used");
  return find<Stream>(handle, "stream");
}

Task* enqueue(Stream& stream, std::shared_ptr<const Work> work, std::size_t lane) {
  if (stream.capture) {
    if (stream.capture->invalidated) {
      throw Failure{cudaErrorStreamCaptureInvalidated};
    }
    // Stricter than CUDA: a graph stays on one device, which one GPU can test.
    const Kind kind = work->kind;
    require(kind == Kind::kernel || kind == Kind::convolution || kind == Kind::gemm ||
                kind == Kind::fill || kind == Kind::device_copy || kind == Kind::poison,
            cudaErrorStreamCaptureUnsupported,
            "host copies, peer copies and collectives must stay outside a capture");
    std::vector<GraphNode>& nodes = stream.capture->nodes;
    nodes.push_back({std::move(work), stream.lane, std::exchange(stream.tips, {nodes.size()})});
    return nullptr;
  }
  Timeline& timeline = machine().timeline;
  while (stream.lane_queues.size() < lane) {
    stream.lane_queues.push_back(timeline.open_queue(stream.device));
  }
  Task& task =
      timeline.append(lane == 0 ? stream.queue : stream.lane_queues[lane - 1], std::move(work));
  task.stream = stream.handle;
  task.priority = stream.priority;
  task.range = current_range();
  if (task.work->kind != Kind::poison) {
    task.restriction = stream.restriction;
  }
  return &task;
}

Task* enqueue(Stream& stream, Work work) {
  return enqueue(stream, std::make_shared<const Work>(std::move(work)));
}

void enqueue_launch(Stream& stream, Work work) {
  require_current(stream, "stream");
  Device& device = machine().device(stream.device);
  const void* code = work.kernel != nullptr ? work.kernel : work.name;
  require(device.loaded_kernels.contains(code) || machine().half_issued_collectives == 0,
          cudaErrorLaunchFailure,
          "a kernel's first launch can block, and a collective is only half issued");
  device.loaded_kernels.insert(code);
  if (enqueue(stream, std::move(work)) != nullptr) {
    ++device.counters.kernel_launches;
  }
}

void host_wait(int device, const std::vector<const Task*>& targets) {
  Machine& state = machine();
  const std::vector<const Task*> stuck = state.timeline.run_until(targets);
  ++state.counters(device).host_waits;
  state.host_waits.push_back({state.call, next_operation(), state.timeline.observe(targets)});
  check_sources(nullptr);
  if (!stuck.empty()) {
    std::string list;
    for (const Task* task : stuck) {
      list += text(list.empty() ? "" : "; ", task->describe());
    }
    state.fault = cudaErrorLaunchTimeout;
    report(text(state.call, ": deadlock among ", list));
  }
}

void require_no_capture() {
  if (thread_state().watches) {
    return;
  }
  for (Stream* stream : machine().capturing) {
    Capture& capture = *stream->capture;
    if (capture.mode == cudaStreamCaptureModeGlobal ||
        (capture.mode == cudaStreamCaptureModeThreadLocal &&
         capture.thread == std::this_thread::get_id())) {
      capture.invalidated = true;
      misuse({cudaErrorStreamCaptureUnsupported}, "not allowed during a capture");
    }
  }
}

void require_may_block() {
  require_no_capture();
  require(machine().half_issued_collectives == 0, cudaErrorLaunchFailure,
          "this call can block, and a collective is only half issued");
}

}  // namespace simgpu
