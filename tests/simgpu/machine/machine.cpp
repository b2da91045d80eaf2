#include "simgpu/machine/machine.hpp"

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <stdexcept>
#include <utility>

namespace simgpu {
namespace {

constexpr std::size_t kMostPrintedViolations = 20;

/// What survives a reset. It is never destroyed, because static objects may still hold devices.
struct Process {
  MachineMutex mutex;
  std::unique_ptr<Machine> machine;
  std::uint64_t generation = 1;
  Address next_handle = 0x1000;
  std::vector<std::string> violations;
};

Process& process() {
  static Process& state = *new Process;
  return state;
}

void print_violation(const std::string& violation) {
  std::fprintf(stderr, "simgpu: %s\n", violation.c_str());
}

/// Runs after the static destructors, which may misuse the machine too.
__attribute__((destructor)) void fail_on_untaken_violations() {
  const std::vector<std::string> left = violations();
  if (left.empty()) {
    return;
  }
  std::fflush(nullptr);
  print_violation(text("violations that no test expected: ", left.size()));
  for (std::size_t index = 0; index < left.size() && index < kMostPrintedViolations; ++index) {
    print_violation(left[index]);
  }
  std::_Exit(EXIT_FAILURE);
}

bool failure_is_due(Machine& state, const char* name) {
  ++state.calls;
  return state.calls_until_failure > 0 &&
         (state.failing_function.empty() || state.failing_function == name) &&
         --state.calls_until_failure == 0;
}

std::vector<Device> devices_of(const Config& config) {
  std::vector<Device> devices;
  std::istringstream cards(config.cards);
  for (std::string card; std::getline(cards, card, ',');) {
    const std::size_t dot = card.find('.');
    devices.push_back(
        {std::stoi(card), dot == std::string::npos ? 0 : 1 + std::stoi(card.substr(dot + 1))});
  }
  for (int card = 0; config.cards.empty() && card < std::min(config.devices, 65); ++card) {
    devices.push_back({card});
  }
  if (config.devices < 0 || devices.size() > 64) {
    throw std::invalid_argument("the simulated machine has 0 to 64 GPUs");
  }
  return devices;
}

}  // namespace

thread_local int MachineMutex::depth_ = 0;

void MachineMutex::lock() {
  if (depth_++ == 0) {
    mutex_.lock();
  }
}

void MachineMutex::unlock() {
  if (--depth_ == 0) {
    mutex_.unlock();
  }
}

void MachineMutex::pause() {
  Machine& state = machine();
  const std::pair call(state.call, state.injecting);
  mutex_.unlock();
  std::this_thread::sleep_for(std::chrono::milliseconds(1));
  mutex_.lock();
  std::tie(state.call, state.injecting) = call;
}

Machine::Machine(const Config& settings)
    : config(settings),
      profile(settings.profile),
      timeline(settings.order, settings.seed),
      devices(devices_of(settings)) {
  config.devices = static_cast<int>(devices.size());
  if (!devices.empty()) {
    devices.back().kernels_until_fault = number_setting("SIMGPU_FAIL_KERNEL", 0);
  }
  collectives_until_outage = number_setting("SIMGPU_FAIL_COLLECTIVE", 0);
}

std::int64_t Machine::free_bytes(int ordinal) {
  const Device& gpu = device(ordinal);
  return std::max<std::int64_t>(
      0, memory_bytes() - kContextBytes - gpu.object_bytes - gpu.counters.live_bytes);
}

cudaError_t Machine::fault_of(int ordinal) {
  return fault != cudaSuccess || ordinal == kNoDevice ? fault : device(ordinal).fault;
}

int Machine::compute_capability() const {
  return config.compute_capability != 0 ? config.compute_capability
                                        : profile.integer("deviceVer") / 10;
}

std::int64_t Machine::memory_bytes() const {
  return config.memory_bytes != 0 ? config.memory_bytes : profile.number("totalGlobalMem");
}

Counters& Machine::counters(int ordinal) {
  return ordinal == kNoDevice ? host_counters : device(ordinal).counters;
}

std::unique_lock<MachineMutex> lock_machine() {
  return std::unique_lock(process().mutex);
}

Machine& machine() {
  if (!process().machine) {
    process().machine = std::make_unique<Machine>(Config{});
  }
  return *process().machine;
}

void reset(const Config& config) {
  const auto lock = lock_machine();
  process().machine = std::make_unique<Machine>(config);
  ++process().generation;
}

ThreadState& thread_state() {
  thread_local ThreadState state;
  if (state.generation != process().generation) {
    state = {process().generation};
  }
  return state;
}

std::vector<std::string> violations() {
  const auto lock = lock_machine();
  return std::exchange(process().violations, {});
}

void report(const std::string& violation) {
  if (machine().config.print_violations && process().violations.size() < kMostPrintedViolations) {
    print_violation(violation);
  }
  process().violations.push_back(violation);
}

void misuse(Failure failure, const std::string& what) {
  report(text(machine().call, ": ", what));
  for (Stream* stream : machine().capturing) {
    stream->capture->invalidated |= stream->capture->thread == std::this_thread::get_id();
  }
  throw Failure(failure);
}

std::optional<Failure> attempt(const char* name, Role role, const std::function<void()>& body) {
  const auto lock = lock_machine();
  Machine& state = machine();
  state.call = name;
  state.injecting = !thread_state().watches && failure_is_due(state, name);
  if (state.injecting && role != Role::release) {
    return Failure{};
  }
  try {
    if (role == Role::work) {
      if (const cudaError_t fault = state.fault_of(current_device()); fault != cudaSuccess) {
        return Failure{fault};
      }
    }
    body();
  } catch (const Failure& failure) {
    return failure;
  }
  return state.injecting ? std::optional(Failure{}) : std::nullopt;
}

cudaError_t runtime_call(const char* name, Role role, const std::function<void()>& body) {
  const auto lock = lock_machine();
  const std::optional<Failure> failure = attempt(name, role, body);
  if (failure && failure->status != cudaErrorNotReady) {
    thread_state().last_error = failure->status;
  }
  return failure ? failure->status : cudaSuccess;
}

void create_context(int device) {
  machine().counters(device).contexts = 1;
}

int current_device() {
  int& context = thread_state().context;
  if (context == kNoDevice) {
    if (machine().devices.empty()) {
      throw Failure{cudaErrorNoDevice};
    }
    context = 0;
    create_context(context);
  }
  return context;
}

void require_current(const Object& object, const char* what) {
  const int device = current_device();
  require(object.device == device, cudaErrorInvalidResourceHandle, "the ", what,
          " belongs to device ", object.device, ", but device ", device, " is current");
}

void* add_object(std::unique_ptr<Object> object, int device) {
  if (object->bytes > 0) {
    if (object->bytes > machine().free_bytes(device)) {
      throw Failure{cudaErrorMemoryAllocation};
    }
    machine().device(device).object_bytes += object->bytes;
  }
  process().next_handle += 16;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a handle is opaque and never dereferenced.
  void* handle = reinterpret_cast<void*>(process().next_handle);
  object->handle = handle;
  object->device = device;
  machine().objects.emplace(handle, std::move(object));
  ++machine().counters(device).live_handles;
  return handle;
}

void remove_object(const Object& object) {
  --machine().counters(object.device).live_handles;
  if (object.bytes > 0) {
    machine().device(object.device).object_bytes -= object.bytes;
  }
  const void* handle = object.handle;
  machine().objects.erase(handle);
}

}  // namespace simgpu
