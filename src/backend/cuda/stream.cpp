#include "backend/cuda/stream.hpp"

#include <optional>

#include <nvtx3/nvToolsExt.h>

namespace millrace::cuda {
namespace {

class CudaEvent final : public core::Event {
 public:
  CudaEvent(const CudaDevice& device, core::EventKind kind)
      : context_(device.context()), watchdog_(device.watchdog()) {
    const unsigned flags =
        cudaEventBlockingSync | (kind == core::EventKind::timing ? 0 : cudaEventDisableTiming);
    event_ = context_.create<cudaEvent_t>(
        "cudaEventCreateWithFlags",
        [&](cudaEvent_t* event) { return cudaEventCreateWithFlags(event, flags); },
        cudaEventDestroy);
  }

  static cudaEvent_t of(core::Event& event) { return dynamic_cast<CudaEvent&>(event).event_.get(); }

  bool finished() override {
    const Context::Scope scope(context_);
    const cudaError_t status = cudaEventQuery(event_.get());
    if (status == cudaErrorNotReady) {
      tolerate(status);
      return false;
    }
    check(status, context_.ordinal(), "enqueued work");
    watchdog_.require_healthy();
    return true;
  }

  void synchronize() override {
    context_.call("enqueued work", [&] { return cudaEventSynchronize(event_.get()); });
    watchdog_.require_healthy();
  }

  double seconds_since(core::Event& earlier) override {
    float milliseconds = 0;
    context_.call("cudaEventElapsedTime",
                  [&] { return cudaEventElapsedTime(&milliseconds, of(earlier), event_.get()); });
    return milliseconds * 1e-3;
  }

  // The default stream's handles stand for a stream of the caller's context, so that stays current.
  // On a thread without one, the runtime would create one on GPU 0.
  void hold(CUstream_st* stream) override {
    const bool named =
        stream != nullptr && stream != cudaStreamLegacy && stream != cudaStreamPerThread;
    std::optional<Context::Scope> scope;
    if (named && !context_.any_is_current()) {
      scope.emplace(context_);
    }
    check(cudaStreamWaitEvent(stream, event_.get(), cudaEventWaitDefault), context_.ordinal(),
          "cudaStreamWaitEvent on the caller's stream");
  }

 private:
  Context context_;
  const Watchdog& watchdog_;
  Owned<cudaEvent_t> event_;
};

struct CudaGraph final : core::Graph {
  Owned<cudaGraphExec_t> executable;
};

cudaError_t create_stream(cudaStream_t* stream, core::StreamRole role) {
  int least = 0;
  int greatest = 0;
  const cudaError_t status = cudaDeviceGetStreamPriorityRange(&least, &greatest);
  // Other GPUs wait for a copy or a collective, so its blocks go before the queued compute blocks.
  const int priority = role == core::StreamRole::compute ? least : greatest;
  return status != cudaSuccess
             ? status
             : cudaStreamCreateWithPriority(stream, cudaStreamNonBlocking, priority);
}

cudaError_t drain_and_destroy(cudaStream_t stream) {
  tolerate(cudaStreamSynchronize(stream));
  return cudaStreamDestroy(stream);
}

class CudaStream final : public core::Stream {
 public:
  CudaStream(CudaDevice& device, core::StreamRole role)
      : device_(device),
        context_(device.context()),
        stream_(context_.create<cudaStream_t>(
            "creating a stream", [&](cudaStream_t* stream) { return create_stream(stream, role); },
            drain_and_destroy)) {
    device_.count_streams(1);
  }

  ~CudaStream() override { device_.count_streams(-1); }

  void record(core::Event& event) override {
    context_.call("cudaEventRecord",
                  [&] { return cudaEventRecord(CudaEvent::of(event), stream_.get()); });
  }

  void wait(core::Event& event) override { wait_for_foreign(CudaEvent::of(event)); }

  void wait_for_foreign(CUevent_st* event) override {
    context_.call("cudaStreamWaitEvent",
                  [&] { return cudaStreamWaitEvent(stream_.get(), event, cudaEventWaitDefault); });
  }

  void synchronize() override {
    context_.call("enqueued work", [&] { return cudaStreamSynchronize(stream_.get()); });
    device_.watchdog().require_healthy();
  }

  void upload(void* destination, const void* host, std::int64_t bytes) override {
    copy_bytes(destination, host, bytes, cudaMemcpyHostToDevice);
  }

  void download(void* host, const void* source, std::int64_t bytes) override {
    copy_bytes(host, source, bytes, cudaMemcpyDeviceToHost);
  }

  void copy(core::Device& to, void* destination, core::Device& from, const void* source,
            std::int64_t bytes) override {
    copy_between(CudaDevice::of(to).context().ordinal(), destination,
                 CudaDevice::of(from).context().ordinal(), source, bytes);
  }

  void copy_from_gpu(void* destination, int gpu, const void* source, std::int64_t bytes) override {
    // Managed memory is no GPU's. DLPack names GPU 0 for it, which a peer copy would open.
    const bool local = gpu == context_.ordinal() || is_managed(source);
    copy_between(context_.ordinal(), destination, local ? context_.ordinal() : gpu, source, bytes);
  }

  void fill_zero(void* destination, std::int64_t bytes) override {
    if (bytes > 0) {
      context_.call("cudaMemsetAsync",
                    [&] { return cudaMemsetAsync(destination, 0, bytes, stream_.get()); });
    }
  }

  // The pass's own CUDA runtime finds the context through the driver. Its errors stay with it.
  void run_foreign(std::function<void()> pass) override {
    const Context::Scope scope(context_);
    pass();
  }

  std::unique_ptr<core::Graph> capture(const std::function<void()>& enqueue) override {
    const Owned<cudaGraph_t> captured = record_graph(enqueue);
    auto graph = std::make_unique<CudaGraph>();
    graph->executable = context_.create<cudaGraphExec_t>(
        "cudaGraphInstantiate",
        [&](cudaGraphExec_t* result) { return cudaGraphInstantiate(result, captured.get(), 0); },
        cudaGraphExecDestroy);
    // Otherwise the first launch would do this, perhaps while a collective waits for this GPU.
    context_.call("cudaGraphUpload",
                  [&] { return cudaGraphUpload(graph->executable.get(), stream_.get()); });
    return graph;
  }

  void launch(core::Graph& graph) override {
    context_.call("cudaGraphLaunch", [&] {
      return cudaGraphLaunch(dynamic_cast<CudaGraph&>(graph).executable.get(), stream_.get());
    });
  }

  void begin_range(const char* name) override { nvtxRangePushA(name); }
  void end_range() override { nvtxRangePop(); }
  void* native_handle() override { return stream_.get(); }

 private:
  [[nodiscard]] bool is_managed(const void* pointer) const {
    cudaPointerAttributes found{};
    context_.call("cudaPointerGetAttributes",
                  [&] { return cudaPointerGetAttributes(&found, pointer); });
    return found.type == cudaMemoryTypeManaged;
  }

  void copy_bytes(void* destination, const void* source, std::int64_t bytes, cudaMemcpyKind kind) {
    if (bytes > 0) {
      context_.call("cudaMemcpyAsync", [&] {
        return cudaMemcpyAsync(destination, source, bytes, kind, stream_.get());
      });
    }
  }

  void copy_between(int receiver, void* destination, int sender, const void* source,
                    std::int64_t bytes) {
    if (receiver == sender) {
      copy_bytes(destination, source, bytes, cudaMemcpyDeviceToDevice);
    } else if (bytes > 0) {
      context_.call("cudaMemcpyPeerAsync", [&] {
        return cudaMemcpyPeerAsync(destination, receiver, source, sender, bytes, stream_.get());
      });
    }
  }

  Owned<cudaGraph_t> record_graph(const std::function<void()>& enqueue) {
    const Context::Scope scope(context_);
    // In the global mode, another thread's allocation would spoil the capture.
    check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeThreadLocal),
          context_.ordinal(), "cudaStreamBeginCapture");
    cudaGraph_t handle = nullptr;
    try {
      enqueue();
    } catch (...) {
      tolerate(cudaStreamEndCapture(stream_.get(), &handle));
      const Owned<cudaGraph_t> abandoned = context_.own(handle, cudaGraphDestroy);
      throw;
    }
    const cudaError_t status = cudaStreamEndCapture(stream_.get(), &handle);
    Owned<cudaGraph_t> graph = context_.own(handle, cudaGraphDestroy);
    check(status, context_.ordinal(), "capturing a graph");
    return graph;
  }

  CudaDevice& device_;
  Context context_;
  Owned<cudaStream_t> stream_;
};

}  // namespace

std::unique_ptr<core::Stream> make_stream(CudaDevice& device, core::StreamRole role) {
  return std::make_unique<CudaStream>(device, role);
}

std::unique_ptr<core::Event> make_event(const CudaDevice& device, core::EventKind kind) {
  return std::make_unique<CudaEvent>(device, kind);
}

}  // namespace millrace::cuda
