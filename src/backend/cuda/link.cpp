#include "backend/cuda/link.hpp"

#include <algorithm>

#include "core/random.hpp"
#include "support/text.hpp"

namespace millrace::cuda {
namespace {

constexpr std::int64_t kPatternBytes = 256 << 10;

bool reaches(const CudaDevice& from, const CudaDevice& to) {
  const std::vector<std::string>& peers = from.info().peers;
  return std::find(peers.begin(), peers.end(), to.info().name) != peers.end();
}

enum class Access : std::uint8_t { off, ours, someone_elses };

/// It stays off if the GPU cannot reach the other, or has all the peers that it can have.
Access enable_access(const CudaDevice& from, const CudaDevice& to) {
  if (!reaches(from, to)) {
    return Access::off;
  }
  const Context::Scope scope(from.context());
  const cudaError_t status = cudaDeviceEnablePeerAccess(to.gpu().ordinal, 0);
  if (status == cudaErrorPeerAccessAlreadyEnabled || status == cudaErrorTooManyPeers) {
    tolerate(status);
    return status == cudaErrorTooManyPeers ? Access::off : Access::someone_elses;
  }
  check(status, from.gpu().ordinal, "cudaDeviceEnablePeerAccess");
  return Access::ours;
}

/// Without access, the driver stages a copy through the host.
void disable_access(const CudaDevice& from, const CudaDevice& to, Access access) {
  if (access == Access::ours) {
    from.context().call("cudaDeviceDisablePeerAccess",
                        [&] { return cudaDeviceDisablePeerAccess(to.gpu().ordinal); });
  }
}

/// Sends random bytes one way, pushed by the sender's stream and then pulled by the receiver's.
bool delivers(CudaDevice& from, CudaDevice& to) {
  const core::Memory sent = from.allocate_pinned(kPatternBytes);
  const core::Memory received = to.allocate_pinned(kPatternBytes);
  const core::Memory source = from.allocate(kPatternBytes);
  const core::Memory destination = to.allocate(kPatternBytes);
  const auto sender = from.create_stream(core::StreamRole::copy);
  const auto receiver = to.create_stream(core::StreamRole::copy);
  const std::span words(reinterpret_cast<std::uint64_t*>(sent.get()), kPatternBytes / 8);
  for (std::size_t index = 0; index < words.size(); ++index) {
    words[index] = core::random_bits(from.gpu().ordinal, index);
  }
  sender->upload(source.get(), sent.get(), kPatternBytes);
  sender->synchronize();
  for (core::Stream* carrier : {sender.get(), receiver.get()}) {
    receiver->fill_zero(destination.get(), kPatternBytes);
    receiver->synchronize();
    carrier->copy(to, destination.get(), from, source.get(), kPatternBytes);
    carrier->synchronize();
    receiver->download(received.get(), destination.get(), kPatternBytes);
    receiver->synchronize();
    if (!std::equal(sent.get(), sent.get() + kPatternBytes, received.get())) {
      return false;
    }
  }
  return true;
}

}  // namespace

Route open_link(CudaDevice& first, CudaDevice& second, bool direct) {
  const auto sound = [&] { return delivers(first, second) && delivers(second, first); };
  // Tried even if access is not wanted, because nothing else tells whether it is on already.
  const Access there = enable_access(first, second);
  const Access back = enable_access(second, first);
  const bool tried = direct && there != Access::off && back != Access::off;
  if (tried && sound()) {
    return Route::direct;
  }
  disable_access(first, second, there);
  disable_access(second, first, back);
  const std::string pair = fmt::format("{} and {}", first.info().name, second.info().name);
  const bool stays_on = there == Access::someone_elses || back == Access::someone_elses;
  if (!sound()) {
    support::fail<DeviceError>(
        "copies between {} deliver wrong bytes {}", pair,
        stays_on ? "over the peer link that this process has enabled; leave peer access off, or "
                   "turn off the IOMMU or PCIe ACS"
                 : "even through the host; check the GPUs and their driver, or use one of them");
  }
  if (tried) {
    first.warn(fmt::format(
        "the peer link between {} corrupts data, so their copies go through the host; turn off the "
        "IOMMU or PCIe ACS",
        pair));
    return Route::around_corrupt_link;
  }
  if (stays_on && !direct) {
    first.warn(fmt::format(
        "this process has already enabled peer access between {}, so their copies use it", pair));
  }
  return stays_on ? Route::direct : Route::through_host;
}

}  // namespace millrace::cuda
