#include "backend/cuda/collective.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <exception>
#include <list>
#include <thread>

#include "backend/cuda/collective_checks.hpp"
#include "backend/cuda/stream.hpp"
#include "core/peers.hpp"
#include "support/text.hpp"

namespace millrace::cuda {
namespace {

/// Finding the topology of a large cluster takes minutes, so it gets this many timeouts.
constexpr double kStartUpPatience = 10;
/// A collective is enqueued within microseconds, so the first polls do not sleep.
constexpr int kEagerPolls = 2000;

const char* function_of(core::Exchange exchange) {
  if (exchange == core::Exchange::all_reduce) {
    return "ncclAllReduce";
  }
  return exchange == core::Exchange::reduce_scatter ? "ncclReduceScatter" : "ncclAllGather";
}

/// The communicators are non-blocking ones, since only those can be aborted from another thread.
class NcclCollective final : public core::Collective, private Watchdog::Subject {
 public:
  NcclCollective(std::vector<CudaDevice*> devices, core::Peers* peers)
      : devices_(std::move(devices)),
        peers_(peers),
        watchdog_(devices_.front()->watchdog()),
        communicators_(devices_.size(), nullptr) {
    const core::Place process = peers != nullptr ? peers->place() : core::Place{};
    first_rank_ = process.index * static_cast<int>(devices_.size());
    ranks_ = process.count * static_cast<int>(devices_.size());
    watchdog_.watch(*this, devices_.front()->context());
  }

  ~NcclCollective() override {
    const bool finalized = finalize();
    watchdog_.forget(*this);
    const auto lock = watchdog_.lock();
    tolerate(in_group([&](std::size_t rank) {
      release(rank, finalized ? ncclCommDestroy : ncclCommAbort);
      return ncclSuccess;
    }));
    abort();  // If not even the group could be opened.
    for (const Call& call : calls_) {
      arrive(call);
    }
  }

  /// Separate from the constructor, so that the destructor cleans up after a failure.
  void initialise() {
    ncclUniqueId id{};
    if (first_rank_ == 0) {
      const auto lock = watchdog_.lock();
      devices_.front()->context().call("ncclGetUniqueId", [&] { return ncclGetUniqueId(&id); });
    }
    if (peers_ != nullptr) {
      std::vector<ncclUniqueId> ids(peers_->place().count);
      peers_->all_gather(std::as_bytes(std::span(&id, 1)), std::as_writable_bytes(std::span(ids)));
      id = ids.front();
    }
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    make({.name = "ncclCommInitRank", .patience = kStartUpPatience}, {}, [&](std::size_t rank) {
      return ncclCommInitRankConfig(&communicators_[rank], ranks_, id,
                                    first_rank_ + static_cast<int>(rank), &config);
    });
    initialised_ = true;
  }

  void run(core::Exchange exchange, std::span<const Part> parts, std::int64_t count) override {
    core::check_exchange(exchange, parts.size(), count, static_cast<int>(devices_.size()), ranks_);
    launch({.name = function_of(exchange)}, parts,
           [&](std::size_t rank) { return enqueue(exchange, rank, parts[rank], count); });
  }

  void pass(const End& end) override {
    const auto own = static_cast<std::size_t>(end.own);
    launch({.name = end.sends ? "ncclSend" : "ncclRecv", .first = own, .ranks = 2},
           std::array{Part{end.stream}}, [&](std::size_t rank) {
             if (rank != own) {
               return ncclSuccess;
             }
             cudaStream_t stream = handle_of(*end.stream);
             return end.sends ? ncclSend(end.data.data(), end.data.size(), ncclUint8, end.peer,
                                         communicators_[rank], stream)
                              : ncclRecv(end.data.data(), end.data.size(), ncclUint8, end.peer,
                                         communicators_[rank], stream);
           });
  }

 private:
  /// One for each of this process's ranks.
  using Events = std::vector<std::unique_ptr<core::Event>>;

  /// A joint call that has not been seen to end. One that runs on the host has no events.
  struct Call {
    const char* name = "";
    Events entered;
    Events ended;
    std::size_t first = 0;  ///< The ranks of this process that take part.
    std::size_t count = 0;
    int ranks = 0;            ///< In all processes, if not all take part.
    double patience = 1;      ///< How many timeouts the call may take.
    std::int64_t number = 0;  ///< See core::Arrivals.
    bool issued = false;
    double stalled_seconds = 0;
  };

  /// Puts a call on the streams of `parts`, which are those of this process's ranks from its first.
  template <typename Function>
  void launch(Call call, std::span<const Part> parts, Function function) {
    call.entered = take_events();
    call.ended = take_events();
    call.count = parts.size();
    for (std::size_t part = 0; part < parts.size(); ++part) {
      const CudaDevice::LastCollective& last = devices_[call.first + part]->last_collective();
      if (last.stream != nullptr && last.stream != parts[part].stream->native_handle()) {
        parts[part].stream->wait(*last.event);
      }
      parts[part].stream->record(*call.entered[call.first + part]);
    }
    make(std::move(call), parts, function);
  }

  ncclResult_t enqueue(core::Exchange exchange, std::size_t rank, const Part& part,
                       std::size_t count) const {
    ncclComm_t communicator = communicators_[rank];
    cudaStream_t stream = handle_of(*part.stream);
    if (exchange == core::Exchange::all_reduce) {
      return ncclAllReduce(part.data, part.data, count, ncclFloat32, ncclSum, communicator, stream);
    }
    const std::size_t share = count / ranks_;
    float* own = part.data + (first_rank_ + rank) * share;
    return exchange == core::Exchange::reduce_scatter
               ? ncclReduceScatter(part.data, own, share, ncclFloat32, ncclSum, communicator,
                                   stream)
               : ncclAllGather(own, part.data, share, ncclFloat32, communicator, stream);
  }

  Events take_events() {
    Events events;
    if (const auto lock = watchdog_.lock(); !spare_events_.empty()) {
      events = std::move(spare_events_.back());
      spare_events_.pop_back();
    }
    while (events.size() < devices_.size()) {
      events.push_back(devices_[events.size()]->create_event(core::EventKind::ordering));
    }
    return events;
  }

  /// Calls `function` for each rank, and waits until NCCL has done its part on the host.
  template <typename Function>
  void make(Call request, std::span<const Part> parts, Function function) {
    try {
      auto lock = watchdog_.lock();
      watchdog_.require_healthy();
      request.number = peers_ != nullptr ? peers_->arrivals->expect() : 0;
      Call& call = calls_.emplace_back(std::move(request));
      check(in_group(function), devices_.front()->gpu().ordinal, call.name);
      for (int polls = 0; in_progress(call.name); ++polls) {
        lock.unlock();
        polls < kEagerPolls ? std::this_thread::yield()
                            : std::this_thread::sleep_for(std::chrono::microseconds(200));
        lock.lock();
        watchdog_.require_healthy();
      }
      // Only now has the work reached the streams. A full stream blocks, so the lock is released.
      lock.unlock();
      for (std::size_t part = 0; part < parts.size(); ++part) {
        CudaDevice::LastCollective& last = devices_[call.first + part]->last_collective();
        parts[part].stream->record(*call.ended[call.first + part]);
        parts[part].stream->record(*last.event);
        last.stream = parts[part].stream->native_handle();
      }
      lock.lock();
      call.issued = true;
    } catch (const DeviceError& error) {
      watchdog_.fail(error.what());  // Some ranks may have started, and would wait for the rest.
      throw;
    }
  }

  /// Calls `function` for each rank with its GPU current. Outside a group, the first call would
  /// wait for ranks that this thread has yet to reach. Returns the first failure.
  template <typename Function>
  ncclResult_t in_group(Function function) noexcept {
    // NCCL ends a group by going back to the current device, which must not default to device 0.
    const Context::Scope outer(devices_.front()->context(), std::nothrow);
    ncclResult_t status = ncclGroupStart();
    if (status != ncclSuccess) {
      return status;
    }
    for (std::size_t rank = 0; rank < devices_.size() && status == ncclSuccess; ++rank) {
      const Context::Scope scope(devices_[rank]->context(), std::nothrow);
      status = function(rank);
      status = status == ncclInProgress ? ncclSuccess : status;
    }
    const ncclResult_t ended = ncclGroupEnd();
    return status != ncclSuccess ? status : ended;
  }

  /// Throws what NCCL's own threads have failed with.
  bool in_progress(const char* what) const {
    bool busy = false;
    for (std::size_t rank = 0; rank < devices_.size() && communicators_[rank] != nullptr; ++rank) {
      const int ordinal = devices_[rank]->gpu().ordinal;
      ncclResult_t state = ncclSuccess;
      check(ncclCommGetAsyncError(communicators_[rank], &state), ordinal, what);
      check(state, ordinal, what);
      busy = busy || state == ncclInProgress;
    }
    return busy;
  }

  void arrive(const Call& call) const {
    if (peers_ != nullptr) {
      peers_->arrivals->arrive(call.number);
    }
  }

  void inspect(double seconds) override {
    if (peers_ != nullptr) {
      peers_->require_alive();
    }
    const auto all_finished = [&](const Events& events) {
      return std::ranges::all_of(
          std::span(events).subspan(calls_.front().first, calls_.front().count),
          [](const auto& event) { return event->finished(); });
    };
    for (; !calls_.empty() && all_finished(calls_.front().entered); calls_.pop_front()) {
      Call& call = calls_.front();
      arrive(call);
      if (!call.issued || !all_finished(call.ended)) {
        count_stall(call, seconds);
        break;
      }
      spare_events_.push_back(std::move(call.entered));
      spare_events_.push_back(std::move(call.ended));
    }
    in_progress(calls_.empty() ? "NCCL" : calls_.front().name);
  }

  /// For a call that this process has entered. Waiting for another process to do so is no stall.
  void count_stall(Call& call, double seconds) const {
    if (peers_ != nullptr && !peers_->arrivals->all_arrived(call.number)) {
      return;
    }
    const double limit = call.patience * devices_.front()->options().timeout_seconds;
    if ((call.stalled_seconds += seconds) >= limit) {
      support::fail<DeviceError>(
          "{}: {} has not ended {} s after all {} ranks entered it, so NCCL's network or a link "
          "between the GPUs has failed; set NCCL_DEBUG=INFO to see which it uses, or raise the "
          "timeout",
          devices_.front()->info().name, call.name, limit, call.ranks > 0 ? call.ranks : ranks_);
    }
  }

  void release(std::size_t rank, ncclResult_t (*function)(ncclComm_t)) noexcept {
    if (communicators_[rank] != nullptr) {
      const Context::Scope scope(devices_[rank]->context(), std::nothrow);
      tolerate(function(std::exchange(communicators_[rank], nullptr)));
    }
  }

  void abort() noexcept override {
    for (std::size_t rank = 0; rank < devices_.size(); ++rank) {
      release(rank, ncclCommAbort);
    }
  }

  /// Shuts the communicators down in order. Returns false if they must be aborted instead.
  bool finalize() noexcept {
    try {
      // It would wait for the other processes, which may know nothing of what is being thrown.
      if (peers_ != nullptr && std::uncaught_exceptions() > 0) {
        peers_->arrivals->arrive(peers_->arrivals->expect());  // In step with those that do call.
        return false;
      }
      if (initialised_) {
        make({"ncclCommFinalize"}, {},
             [&](std::size_t rank) { return ncclCommFinalize(communicators_[rank]); });
      }
      return initialised_;
    } catch (const std::exception&) {
      return false;
    }
  }

  std::vector<CudaDevice*> devices_;
  core::Peers* peers_;
  Watchdog& watchdog_;
  int first_rank_ = 0;  ///< Ranks are counted over all processes.
  int ranks_ = 0;
  bool initialised_ = false;

  // The watchdog's lock guards the rest.
  std::vector<ncclComm_t> communicators_;
  std::list<Call> calls_;  ///< Oldest first. Each starts only when the one before has ended.
  std::vector<Events> spare_events_;
};

}  // namespace

std::unique_ptr<core::Collective> make_collective(std::span<core::Device* const> ranks,
                                                  core::Peers* peers) {
  if (ranks.size() * (peers != nullptr ? peers->place().count : 1) < 2) {
    support::fail("a collective needs two or more devices, and got {}", ranks.size());
  }
  std::vector<CudaDevice*> devices;
  for (core::Device* rank : ranks) {
    devices.push_back(&CudaDevice::of(*rank));
  }
  require_distinct_gpus(devices, peers);
  if (support::environment("CUDA_LAUNCH_BLOCKING") == "1") {
    devices.front()->warn(
        "CUDA_LAUNCH_BLOCKING=1 can deadlock the all-reduce between replicas; unset it, or debug "
        "with one replica");
  }
  require_sound_links(devices);
  for (CudaDevice* device : devices) {
    device->start_watching();
    std::unique_ptr<core::Event>& event = device->last_collective().event;
    if (!event) {
      event = device->create_event(core::EventKind::ordering);
    }
  }
  auto collective = std::make_unique<NcclCollective>(devices, peers);
  collective->initialise();
  require_right_sums(*collective, devices, peers);
  return collective;
}

}  // namespace millrace::cuda
