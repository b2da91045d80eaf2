#include "core/device.hpp"
#include "support/text.hpp"

namespace millrace {

void core::check_exchange(Exchange exchange, std::size_t parts, std::int64_t count, int local_ranks,
                          int ranks) {
  if (parts != static_cast<std::size_t>(local_ranks)) {
    support::fail("a collective over {} ranks got {} parts; give one for each rank", local_ranks,
                  parts);
  }
  if (exchange != Exchange::all_reduce && count % ranks != 0) {
    support::fail("{} values do not divide into shares for {} ranks; pad them to a multiple", count,
                  ranks);
  }
}

std::unique_ptr<core::Collective> core::Device::join_collective(std::span<Device* const> /*ranks*/,
                                                                Peers& /*peers*/) {
  support::fail("{} cannot work with other processes; run all replicas in one", info().name);
}

void core::Collective::pass(const End& end) {
  support::fail("rank {} is not in another process; copy to it instead", end.peer);
}

void core::Device::check_residence(const std::string& name, const TensorView& view) {
  if (view.residence == Residence::gpu) {
    support::fail<DataError>("'{}' lies on cuda:{}, which {} cannot read; copy it to the host",
                             name, view.gpu, info().name);
  }
}

void core::Event::hold(CUstream_st* /*stream*/) {
  support::fail("the CPU device cannot be ordered against a CUDA stream; wait for it on the host");
}

void core::Stream::wait_for_foreign(CUevent_st* /*event*/) {
  support::fail("the CPU device cannot wait for a CUDA event; call cudaEventSynchronize first");
}

void core::Stream::copy_from_gpu(void* /*destination*/, int gpu, const void* /*source*/,
                                 std::int64_t /*bytes*/) {
  support::fail("the CPU device cannot read the memory of cuda:{}; copy it to the host", gpu);
}

void core::Stream::run_foreign(std::function<void()> pass) {  // NOLINT(*-value-param)
  pass();
}

std::shared_ptr<std::byte> Devices::allocate_pinned(std::int64_t bytes) const {
  if (bytes <= 0) {
    support::fail("{} bytes of pinned memory cannot be allocated; ask for 1 or more", bytes);
  }
  struct Pinned {
    std::shared_ptr<core::Device> device;
    core::Memory memory;
  };
  const std::shared_ptr<core::Device> device = slice(0, 1).entries_.front();
  const auto pinned = std::make_shared<Pinned>(Pinned{device, device->allocate_pinned(bytes)});
  return {pinned, pinned->memory.get()};
}

const DeviceInfo& Devices::info(int index) const {
  return slice(index, 1).entries_.front()->info();
}

Devices Devices::slice(int first, int count) const {
  if (first < 0 || count < 0 || count > size() - first) {
    support::fail("{} devices from entry {} were asked of a list of {}; open more devices", count,
                  first, size());
  }
  return Devices({entries_.begin() + first, entries_.begin() + first + count}, spare_cores_);
}

}  // namespace millrace
