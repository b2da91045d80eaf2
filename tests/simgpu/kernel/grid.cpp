// A block's threads as fibers. A fiber runs thread after thread, and is left only when one has to
// wait, so a kernel that never synchronises needs no switch. Each warp runs as far as it can before
// the next starts, which is what exposes a missing barrier.

#include "simgpu/kernel/grid.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <deque>
#include <numeric>

#include "simgpu/kernel/context.hpp"
#include "simgpu/machine/machine.hpp"

namespace simgpu {
namespace {

constexpr unsigned kWarpLanes = 32;
constexpr std::size_t kStackBytes = 256 << 10;

struct ThreadPlace {
  uint3 index;
  unsigned number;
};

struct Fiber {
  Mapping stack{kStackBytes, Mapping::Content::zeros};
  Context context;
};

struct Warp {
  struct Lane {
    Context* context;
    std::uint64_t value;
    std::uint64_t result;
    unsigned source;
    unsigned mask;
  };

  unsigned present = 0;
  unsigned waiting = 0;
  std::array<Lane, kWarpLanes> lanes{};
};

inline Context& pop_context(std::vector<Context*>& stack) {
  Context& top = *stack.back();
  stack.pop_back();
  // A block's stacks do not fit the first-level cache.
  if (stack.size() >= 3) {
    stack[stack.size() - 3]->prefetch();
  }
  return top;
}

class Scheduler {
 public:
  KernelFault run(const Launch& launch, std::uint64_t seed, bool first_block);
  void barrier(int site);
  std::uint64_t exchange(unsigned mask, std::uint64_t value, unsigned source);
  void raise(cudaError_t status, const std::string& what);

 private:
  static void enter();
  [[gnu::always_inline]] void switch_to(Context& next) {
    std::exchange(running_, &next)->switch_to(next);
  }
  void order_threads(std::mt19937_64& random);
  bool start_block();
  [[noreturn]] void work();
  [[gnu::always_inline]] void suspend();
  Context& idle_fiber();
  void restart(Fiber& fiber, std::size_t index);

  void become(const ThreadPlace* place) {
    place_ = place;
    threadIdx = place->index;
    current_lane = place->number % kWarpLanes;
  }

  std::deque<Fiber> fibers_;
  std::vector<Context*> idle_;
  std::vector<Context*> ready_;
  std::vector<Context*> at_barrier_;
  Context host_;
  Context* running_ = &host_;
  const ThreadPlace* place_ = nullptr;

  const Launch* launch_ = nullptr;
  std::vector<ThreadPlace> threads_;
  std::array<Warp, 32> warps_;
  std::uint64_t blocks_ = 0;
  std::uint64_t blocks_started_ = 0;
  std::uint64_t block_offset_ = 0;
  bool blocks_descend_ = false;
  std::size_t started_ = 0;
  std::size_t exited_ = 0;
  int barrier_site_ = 0;
  bool stuck_ = false;
  KernelFault fault_;
};

// Never destroyed, because static objects may still run kernels.
Scheduler* the_scheduler = nullptr;

void Scheduler::enter() {
  the_scheduler->work();
}

void Scheduler::restart(Fiber& fiber, std::size_t index) {
  // Staggered, or the tops of all stacks would share a few cache sets.
  fiber.context.start<enter>(fiber.stack.data(), kStackBytes - index * 576 % kPageBytes);
  idle_.push_back(&fiber.context);
}

Context& Scheduler::idle_fiber() {
  if (idle_.empty()) {
    Fiber& added = fibers_.emplace_back();
    restart(added, fibers_.size());
  }
  return pop_context(idle_);
}

void Scheduler::order_threads(std::mt19937_64& random) {
  const unsigned count = blockDim.x * blockDim.y * blockDim.z;
  std::vector<unsigned> warps((count + kWarpLanes - 1) / kWarpLanes);
  std::iota(warps.begin(), warps.end(), 0);
  std::shuffle(warps.begin(), warps.end(), random);
  threads_.clear();
  for (const unsigned warp : warps) {
    const auto scramble = static_cast<unsigned>(random() % kWarpLanes);
    warps_[warp].present = 0;
    warps_[warp].waiting = 0;
    for (unsigned step = 0; step < kWarpLanes; ++step) {
      const unsigned number = warp * kWarpLanes + (step ^ scramble);
      if (number < count) {
        const unsigned row = number / blockDim.x;
        threads_.push_back({{number % blockDim.x, row % blockDim.y, row / blockDim.y}, number});
        warps_[warp].present |= 1U << (step ^ scramble);
      }
    }
  }
}

bool Scheduler::start_block() {
  if (blocks_started_ == blocks_ || fault_.status != cudaSuccess) {
    return false;
  }
  const std::uint64_t turn = (block_offset_ + blocks_started_++) % blocks_;
  const std::uint64_t number = blocks_descend_ ? blocks_ - 1 - turn : turn;
  const std::uint64_t row = number / gridDim.x;
  blockIdx = {static_cast<unsigned>(number % gridDim.x), static_cast<unsigned>(row % gridDim.y),
              static_cast<unsigned>(row / gridDim.y)};
  started_ = 0;
  exited_ = 0;
  return true;
}

void Scheduler::work() {
  for (;;) {
    while (ready_.empty() &&
           (started_ < threads_.size() || (exited_ == threads_.size() && start_block()))) {
      // Every other block runs backwards, so that each pair of threads is tried in both orders.
      const std::size_t turn = started_++;
      become(&threads_[blocks_started_ % 2 == 0 ? turn : threads_.size() - 1 - turn]);
      launch_->thread();
      ++exited_;
    }
    idle_.push_back(running_);
    suspend();
  }
}

inline void Scheduler::suspend() {
  const ThreadPlace* place = place_;
  Context* next = &host_;
  if (!ready_.empty()) {
    next = &pop_context(ready_);
  } else if (started_ < threads_.size()) {
    next = &idle_fiber();
  } else {
    stuck_ = exited_ < threads_.size();
  }
  switch_to(*next);
  place_ = place;
}

void Scheduler::barrier(int site) {
  if (at_barrier_.empty()) {
    barrier_site_ = site;
  } else if (site != barrier_site_) {
    raise(cudaErrorLaunchFailure,
          text("has threads at different barriers, on lines ", barrier_site_, " and ", site));
  }
  if (at_barrier_.size() + 1 == threads_.size()) {
    std::swap(ready_, at_barrier_);
    return;
  }
  at_barrier_.push_back(running_);
  suspend();
  become(place_);
}

std::uint64_t Scheduler::exchange(unsigned mask, std::uint64_t value, unsigned source) {
  Warp& warp = warps_[place_->number / kWarpLanes];
  const unsigned own = 1U << current_lane;
  mask &= warp.present;
  if ((mask & own) == 0) {
    raise(cudaErrorLaunchFailure, "shuffles with a mask that leaves out the calling lane");
    return value;
  }
  Warp::Lane& lane = warp.lanes[current_lane];
  lane = {running_, value, 0, source, mask};
  warp.waiting |= own;
  if ((warp.waiting & mask) != mask) {
    suspend();
    become(place_);
    return lane.result;
  }
  warp.waiting &= ~mask;
  for (unsigned left = mask; left != 0; left &= left - 1) {
    Warp::Lane& member = warp.lanes[static_cast<std::size_t>(std::countr_zero(left))];
    if (member.mask != mask) {
      raise(cudaErrorLaunchFailure, "shuffles with masks that differ between lanes");
    }
    // A lane that takes no part gives an undefined value.
    member.result = ((mask >> member.source) & 1U) != 0 ? warp.lanes[member.source].value : ~0ULL;
    if (&member != &lane) {
      ready_.push_back(member.context);
    }
  }
  return lane.result;
}

void Scheduler::raise(cudaError_t status, const std::string& what) {
  if (fault_.status == cudaSuccess) {
    fault_ = {status, text(what, " (block ", blockIdx.x, ",", blockIdx.y, ",", blockIdx.z,
                           ", thread ", place_->number, ")")};
  }
}

KernelFault Scheduler::run(const Launch& launch, std::uint64_t seed, bool first_block) {
  std::mt19937_64 random(seed);
  launch_ = &launch;
  gridDim = launch.grid;
  blockDim = launch.block;
  order_threads(random);
  blocks_ = first_block ? 1 : std::uint64_t{gridDim.x} * gridDim.y * gridDim.z;
  blocks_started_ = 0;
  block_offset_ = random() % blocks_;
  blocks_descend_ = random() % 2 == 0;
  fault_ = {};
  start_block();
  switch_to(idle_fiber());
  if (stuck_) {
    raise(cudaErrorLaunchFailure, "has a barrier or shuffle that only some of the threads reach");
    at_barrier_.clear();
    idle_.clear();
    for (std::size_t index = 0; index < fibers_.size(); ++index) {
      restart(fibers_[index], index);
    }
  }
  return fault_;
}

}  // namespace

KernelFault run_grid(const Launch& launch, std::uint64_t seed, bool first_block) {
  if (the_scheduler == nullptr) {
    the_scheduler = new Scheduler;
  }
  return the_scheduler->run(launch, seed, first_block);
}

void raise_fault(cudaError_t status, const std::string& what) {
  the_scheduler->raise(status, what);
}

void block_barrier(int site) {
  the_scheduler->barrier(site);
}

std::uint64_t warp_exchange(unsigned mask, std::uint64_t value, unsigned source) {
  return the_scheduler->exchange(mask, value, source);
}

}  // namespace simgpu
