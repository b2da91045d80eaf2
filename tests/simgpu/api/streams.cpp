// The CUDA runtime: streams and events.

#include "simgpu/machine/machine.hpp"

namespace simgpu {
namespace {

/// Asking this often, with nothing enqueued between, is waiting.
constexpr int kPollsThatWait = 3;

struct Event : Object {
  bool timing = false;
  const Task* record = nullptr;
  /// If it was last recorded in a capture, it stands for these nodes, and only while that lasts.
  std::weak_ptr<Capture> capture;
  std::vector<std::size_t> tips;
  OperationId polled_at = -1;
  int polls = 0;
};

Event& find_recorded_event(cudaEvent_t handle) {
  auto& event = find<Event>(handle, "event");
  require(event.record != nullptr, cudaErrorInvalidResourceHandle, "the event was never recorded");
  return event;
}

/// Makes the stream part of the event's capture, if it is not yet.
void wait_in_capture(Stream& stream, const Event& event) {
  const std::shared_ptr<Capture> capture = event.capture.lock();
  require(capture != nullptr && (!stream.capture || stream.capture == capture) &&
              stream.device == event.device,
          cudaErrorStreamCaptureIsolation,
          "a capture can wait only for its own events; others must stay outside a capture");
  if (!stream.capture) {
    stream.capture = capture;
    capture->branches.push_back(&stream);
    stream.lane = capture->branches.size();
    stream.tips.clear();
  }
  stream.tips.insert(stream.tips.end(), event.tips.begin(), event.tips.end());
}

void throw_fault(int device) {
  if (const cudaError_t fault = machine().fault_of(device); fault != cudaSuccess) {
    throw Failure{fault};
  }
}

/// Work runs here only while the host waits. So a thread that watches sees a task end only once the
/// host knows of it or is blocked: otherwise it could take work that has not been run for a stall.
bool looks_finished(const Task& task) {
  return task.finished &&
         (machine().blocked_threads > 0 || task.seen_by(machine().timeline.host_clock()));
}

}  // namespace

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return runtime_call(__func__, Role::work, [&] {
    if (least != nullptr) {
      *least = 0;
    }
    if (greatest != nullptr) {
      *greatest = -5;
    }
  });
}

// A priority promises no order, so it is only logged.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return runtime_call(__func__, Role::work, [&] {
    require(flags == cudaStreamNonBlocking, cudaErrorInvalidValue,
            "a blocking stream synchronises with the default stream");
    auto created = std::make_unique<Stream>();
    created->priority = priority;
    created->queue = machine().timeline.open_queue(current_device());
    *stream = static_cast<cudaStream_t>(add_object(std::move(created), current_device()));
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return runtime_call(__func__, Role::release, [&] {
    const Stream& target = find_stream(stream);
    require(!target.capture, cudaErrorStreamCaptureUnsupported, "the stream is still capturing");
    machine().timeline.close_queue(target.queue);
    for (const std::size_t queue : target.lane_queues) {
      machine().timeline.close_queue(queue);
    }
    remove_object(target);
  });
}

// Even one that is made to fail waits, as a real one has nothing left running when it fails.
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return runtime_call(__func__, Role::release, [&] {
    current_device();
    const Stream& target = find_stream(stream);
    require(!target.capture, cudaErrorStreamCaptureUnsupported, "the stream is capturing");
    require_no_capture();
    const Task* last = machine().timeline.last(target.queue);
    host_wait(target.device, last != nullptr ? std::vector{last} : std::vector<const Task*>{});
    throw_fault(target.device);
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return runtime_call(__func__, Role::work, [&] {
    require(flags == cudaEventWaitDefault, cudaErrorInvalidValue, "the flags must be 0");
    if (find_stream(stream).capture || !find<Event>(event, "event").capture.expired()) {
      wait_in_capture(find_stream(stream), find<Event>(event, "event"));
      return;
    }
    const Task* record = find_recorded_event(event).record;
    enqueue(find_stream(stream), {.kind = Kind::wait, .name = machine().call})->follow(record);
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return runtime_call(__func__, Role::work, [&] {
    auto created = std::make_unique<Event>();
    created->timing = (flags & cudaEventDisableTiming) == 0;
    *event = static_cast<cudaEvent_t>(add_object(std::move(created), current_device()));
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return runtime_call(__func__, Role::release, [&] { remove_object(find<Event>(event, "event")); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return runtime_call(__func__, Role::work, [&] {
    auto& recorded = find<Event>(event, "event");
    Stream& target = find_stream(stream);
    require(recorded.device == target.device, cudaErrorInvalidResourceHandle,
            "the event belongs to device ", recorded.device, " and the stream to device ",
            target.device);
    require(!target.capture || !recorded.timing, cudaErrorStreamCaptureUnsupported,
            "a captured event has no time, so timing events must stay outside a capture");
    recorded.capture = target.capture;
    recorded.tips = target.tips;
    recorded.record =
        target.capture ? nullptr : enqueue(target, {.kind = Kind::record, .name = machine().call});
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return runtime_call(__func__, Role::work, [&] {
    require_no_capture();
    const Event& awaited = find_recorded_event(event);
    host_wait(awaited.device, {awaited.record});
    throw_fault(awaited.device);
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return runtime_call(__func__, Role::work, [&] {
    require_no_capture();
    auto& polled = find<Event>(event, "event");
    if (thread_state().watches) {
      if (polled.record != nullptr && !looks_finished(*polled.record)) {
        throw Failure{cudaErrorNotReady};
      }
      return;
    }
    if (polled.record == nullptr || polled.record->finished) {
      if (polled.record != nullptr) {
        machine().timeline.observe({polled.record});
        check_sources(nullptr);
      }
      return;
    }
    polled.polls = polled.polled_at == next_operation() ? polled.polls + 1 : 1;
    polled.polled_at = next_operation();
    if (polled.polls < kPollsThatWait) {
      throw Failure{cudaErrorNotReady};
    }
    host_wait(polled.device, {polled.record});
    throw_fault(polled.device);
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return runtime_call(__func__, Role::work, [&] {
    const Event& first = find_recorded_event(start);
    const Event& second = find_recorded_event(end);
    require(first.timing && second.timing, cudaErrorInvalidResourceHandle,
            "an event was created without timing");
    require(first.device == second.device, cudaErrorInvalidResourceHandle,
            "the events belong to different devices");
    const Clock& seen = machine().timeline.host_clock();
    require(first.record->seen_by(seen) && second.record->seen_by(seen), cudaErrorNotReady,
            "the host has not waited for both events");
    *milliseconds =
        static_cast<float>((second.record->finish_seconds - first.record->finish_seconds) * 1e3);
  });
}

}  // extern "C"
}  // namespace simgpu
