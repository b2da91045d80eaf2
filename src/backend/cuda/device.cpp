#include "backend/cuda/device.hpp"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "backend/cuda/collective.hpp"
#include "backend/cuda/conv_plans.hpp"
#include "backend/cuda/cuda.hpp"
#include "backend/cuda/link.hpp"
#include "backend/cuda/ops.hpp"
#include "backend/cuda/stream.hpp"
#include "support/text.hpp"

namespace millrace::cuda {
namespace {

template <typename Allocate>
core::Memory allocate_with(const Context& context, std::int64_t bytes, const char* kind,
                           Allocate allocate, cudaError_t (*release)(void*)) {
  const Context::Scope scope(context);
  void* data = nullptr;
  const cudaError_t status = allocate(&data, std::max(bytes, core::kAlignment));
  if (status == cudaErrorMemoryAllocation) {
    tolerate(status);
    support::fail<OutOfMemory>(
        "cuda:{} cannot allocate {} of {} memory; free some, or use smaller micro-batches or more "
        "stages",
        context.ordinal(), support::format_bytes(bytes), kind);
  }
  check(status, context.ordinal(), "allocating memory");
  return context.own(static_cast<std::byte*>(data), release);
}

constexpr int kMostHardwareQueues = 32;

int hardware_queues() {
  const std::string setting = support::environment("CUDA_DEVICE_MAX_CONNECTIONS");
  const auto queues = std::strtol(setting.c_str(), nullptr, 10);
  return queues > 0 ? static_cast<int>(std::min<long>(queues, kMostHardwareQueues)) : 8;
}

}  // namespace

CudaDevice::CudaDevice(Gpu gpu, DeviceOptions options, std::shared_ptr<Watchdog> watchdog)
    : gpu_(std::move(gpu)),
      options_(std::move(options)),
      context_(gpu_.ordinal),
      watchdog_(std::move(watchdog)) {}

CudaDevice::~CudaDevice() {
  watchdog_->forget(*this);
}

void CudaDevice::start_watching() {
  if (!probe_) {
    probe_ = create_event(core::EventKind::ordering);
    watchdog_->watch(*this, context_);
  }
}

void CudaDevice::inspect(double /*seconds*/) {
  static_cast<void>(probe_->finished());
}

void CudaDevice::count_streams(int change) {
  const int streams = streams_ += change;
  if (change > 0 && streams > hardware_queues() && !warned_of_queues_.exchange(true)) {
    warn(fmt::format(
        "{} has more streams than its {} hardware queues, so work may wait for unrelated work; {}",
        gpu_.info.name, hardware_queues(),
        hardware_queues() < kMostHardwareQueues
            ? "set CUDA_DEVICE_MAX_CONNECTIONS=32 before the process first uses CUDA"
            : "put fewer stages or members on one GPU"));
  }
}

CudaDevice& CudaDevice::of(core::Device& device) {
  auto* gpu = dynamic_cast<CudaDevice*>(&device);
  if (gpu == nullptr) {
    support::fail("{} is not a GPU; use devices of one kind", device.info().name);
  }
  return *gpu;
}

std::int64_t CudaDevice::free_bytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  context_.call("cudaMemGetInfo", [&] { return cudaMemGetInfo(&free, &total); });
  return static_cast<std::int64_t>(free);
}

void CudaDevice::check_residence(const std::string& name, const TensorView& view) {
  cudaPointerAttributes found{};
  context_.call("cudaPointerGetAttributes",
                [&] { return cudaPointerGetAttributes(&found, view.data); });
  if (found.type == cudaMemoryTypeDevice &&
      (view.residence != Residence::gpu || view.gpu != found.device)) {
    support::fail<DataError>(
        "'{0}' lies on cuda:{1}, which its view does not say; set its residence to Residence::gpu "
        "and its gpu to {1}",
        name, found.device);
  }
  const bool plain = found.type == cudaMemoryTypeUnregistered;
  if ((plain && view.residence != Residence::host) ||
      (found.type == cudaMemoryTypeHost && view.residence == Residence::gpu)) {
    support::fail<DataError>(
        "'{}' lies in {} host memory, which its view does not say; set its residence to "
        "Residence::host{}",
        name, plain ? "plain" : "pinned", plain ? ", or pin it for these devices" : "");
  }
}

core::Memory CudaDevice::allocate(std::int64_t bytes) {
  return allocate_with(
      context_, bytes, "device",
      [](void** data, std::size_t size) { return cudaMalloc(data, size); }, cudaFree);
}

core::Memory CudaDevice::allocate_pinned(std::int64_t bytes) {
  return allocate_with(
      context_, bytes, "pinned host",
      [](void** data, std::size_t size) {
        return cudaHostAlloc(data, size, cudaHostAllocPortable);
      },
      cudaFreeHost);
}

std::unique_ptr<core::Stream> CudaDevice::create_stream(core::StreamRole role) {
  return make_stream(*this, role);
}

std::unique_ptr<core::Event> CudaDevice::create_event(core::EventKind kind) {
  return make_event(*this, kind);
}

std::unique_ptr<core::Ops> CudaDevice::create_ops(core::Stream& stream,
                                                  const core::OpsOptions& options) {
  const std::vector<Precision>& precisions = gpu_.info.precisions;
  if (std::find(precisions.begin(), precisions.end(), options.precision) == precisions.end()) {
    support::fail("{} ({}) is sm_{}, and {} needs sm_80 or later; use fp32", gpu_.info.name,
                  gpu_.info.description, gpu_.capability, to_string(options.precision));
  }
  if (std::ssize(options.workspace) < core::kMinimumWorkspace) {
    support::fail("a workspace of {} is too small for {}; give it at least {}",
                  support::format_bytes(std::ssize(options.workspace)), gpu_.info.name,
                  support::format_bytes(core::kMinimumWorkspace));
  }
  return make_ops(*this, stream, options);
}

void CudaDevice::connect(core::Device& peer) {
  CudaDevice& other = of(peer);
  if (other.gpu_.ordinal == gpu_.ordinal || connected_.contains(other.gpu_.ordinal)) {
    return;
  }
  if (open_link(*this, other, options_.peer_access && other.options_.peer_access) ==
      Route::around_corrupt_link) {
    corrupting_peer_ = other.gpu_.info.name;
    other.corrupting_peer_ = gpu_.info.name;
  }
  start_watching();
  other.start_watching();
  connected_.insert(other.gpu_.ordinal);
  other.connected_.insert(gpu_.ordinal);
}

std::unique_ptr<core::Collective> CudaDevice::create_collective(
    std::span<core::Device* const> ranks) {
  return make_collective(ranks, nullptr);
}

std::unique_ptr<core::Collective> CudaDevice::join_collective(std::span<core::Device* const> ranks,
                                                              core::Peers& peers) {
  return make_collective(ranks, &peers);
}

void CudaDevice::warn(const std::string& message) const {
  if (options_.on_warning) {
    options_.on_warning(message);
  }
}

ConvPlans& CudaDevice::conv_plans() {
  if (!conv_plans_) {
    conv_plans_ = std::make_unique<ConvPlans>(*this);
  }
  return *conv_plans_;
}

std::vector<std::shared_ptr<core::Device>> open(const std::vector<int>& ordinals,
                                                const DeviceOptions& options) {
  // All are checked first, so that a refusal leaves no context behind.
  std::map<int, Gpu> gpus;
  for (const int ordinal : ordinals) {
    gpus.try_emplace(ordinal, find_usable_gpu(ordinal));
  }
  const auto watchdog = std::make_shared<Watchdog>(options);
  std::map<int, std::shared_ptr<core::Device>> devices;
  std::vector<std::shared_ptr<core::Device>> entries;
  for (const int ordinal : ordinals) {
    std::shared_ptr<core::Device>& device = devices[ordinal];
    if (!device) {
      device = std::make_shared<CudaDevice>(gpus.at(ordinal), options, watchdog);
    }
    entries.push_back(device);
  }
  return entries;
}

}  // namespace millrace::cuda
