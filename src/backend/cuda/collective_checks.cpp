#include "backend/cuda/collective_checks.hpp"

#include <algorithm>
#include <map>

#include "core/peers.hpp"
#include "core/random.hpp"
#include "support/text.hpp"

namespace millrace::cuda {
namespace {

constexpr int kFirstNcclWithMig = NCCL_VERSION(2, 31, 0);
/// NCCL moves small messages and large ones by different protocols.
constexpr std::int64_t kSummedCounts[] = {256, 1 << 20};
constexpr const char* kAvoidPeerLinks =
    "turn off the IOMMU or PCIe ACS, or set NCCL_P2P_DISABLE=1 to go through the host";

/// Each rank's key, in rank order. Keys hold no white space.
template <typename Key>
std::vector<std::string> keys_of_ranks(const std::vector<CudaDevice*>& devices, core::Peers* peers,
                                       Key key) {
  std::string own;
  for (const CudaDevice* device : devices) {
    own += key(device->gpu()) + " ";
  }
  std::string all;
  for (const std::string& part : peers != nullptr ? peers->gather(own) : std::vector{own}) {
    all += part;
  }
  return support::words_of(all);
}

/// "0 and 2", for the first two with one key; empty if all differ.
std::string first_twins(const std::vector<std::string>& keys) {
  std::map<std::string, std::size_t> ranks;
  for (std::size_t rank = 0; rank < keys.size(); ++rank) {
    if (const auto [first, is_new] = ranks.emplace(keys[rank], rank); !is_new) {
      return fmt::format("{} and {}", first->second, rank);
    }
  }
  return {};
}

/// Rank r contributes this plus r, so every sum is a whole number that a float holds exactly.
float summand(std::int64_t element) {
  return static_cast<float>(core::random_bits(0, element) % 1024);
}

}  // namespace

void require_distinct_gpus(const std::vector<CudaDevice*>& devices, core::Peers* peers) {
  // NCCL takes processes with different values for different hosts, and then lets them share a GPU.
  const std::string host_id = support::environment("NCCL_HOSTID");
  const auto digest = [](const std::string& text) {
    return std::to_string(std::hash<std::string>()(text));
  };
  std::string twins = first_twins(keys_of_ranks(
      devices, peers, [&](const Gpu& gpu) { return digest(host_id) + gpu.info.uuid; }));
  if (!twins.empty()) {
    support::fail(
        "NCCL's ranks {} are on the same GPU (this process has one on {}), which it forbids; give "
        "each replica and each process GPUs of its own. Only stages of a replica that lies in one "
        "process can share a GPU",
        twins, devices.front()->info().name);
  }
  const std::string host = digest(host_id + (peers != nullptr ? peers->locality.host_name : ""));
  twins = first_twins(
      keys_of_ranks(devices, peers, [&](const Gpu& gpu) { return host + "/" + gpu.bus_id; }));
  int version = 0;
  tolerate(ncclGetVersion(&version));
  if (!twins.empty() && version < kFirstNcclWithMig) {
    support::fail(
        "NCCL's ranks {} are on MIG slices of one card, which it cannot join before version 2.31; "
        "use the slices as stages of one process or for an ensemble, or use different cards",
        twins);
  }
}

void require_sound_links(const std::vector<CudaDevice*>& devices) {
  for (std::size_t first = 0; first < devices.size(); ++first) {
    for (std::size_t second = first + 1; second < devices.size(); ++second) {
      devices[first]->connect(*devices[second]);
    }
  }
  if (support::environment("NCCL_P2P_DISABLE") == "1" ||
      support::environment("NCCL_P2P_LEVEL") == "LOC") {
    return;
  }
  for (const CudaDevice* device : devices) {
    if (!device->corrupting_peer().empty()) {
      support::fail(
          "the peer link between {} and {} corrupts data, and NCCL may send gradients over "
          "it; {}",
          device->info().name, device->corrupting_peer(), kAvoidPeerLinks);
    }
  }
}

void require_right_sums(core::Collective& collective, const std::vector<CudaDevice*>& devices,
                        core::Peers* peers) {
  constexpr std::int64_t kBytes = kSummedCounts[1] * sizeof(float);
  const core::Place process = peers != nullptr ? peers->place() : core::Place{};
  const std::int64_t ranks = process.count * std::ssize(devices);
  const core::Memory pinned = devices.front()->allocate_pinned(kBytes);
  auto* const host = reinterpret_cast<float*>(pinned.get());
  std::vector<core::Memory> memory;
  std::vector<std::unique_ptr<core::Stream>> streams;
  std::vector<core::Collective::Part> parts;
  for (CudaDevice* device : devices) {
    memory.push_back(device->allocate(kBytes));
    streams.push_back(device->create_stream(core::StreamRole::communication));
    parts.push_back({streams.back().get(), reinterpret_cast<float*>(memory.back().get())});
  }
  bool right = true;
  for (const std::int64_t count : kSummedCounts) {
    const std::int64_t bytes = count * size_of(DType::float32);
    std::int64_t rank = process.index * std::ssize(devices);
    for (const core::Collective::Part& part : parts) {
      for (std::int64_t i = 0; i < count; ++i) {
        host[i] = summand(i) + static_cast<float>(rank);
      }
      part.stream->upload(part.data, host, bytes);
      part.stream->synchronize();
      ++rank;
    }
    collective.run(core::Exchange::all_reduce, parts, count);
    const auto total = static_cast<float>(ranks);
    for (const core::Collective::Part& part : parts) {
      part.stream->download(host, part.data, bytes);
      part.stream->synchronize();
      for (std::int64_t i = 0; i < count; ++i) {
        right = right && host[i] == total * summand(i) + total * (total - 1) / 2;
      }
    }
  }
  const std::vector<std::string> verdicts = keys_of_ranks(
      devices, peers, [&](const Gpu&) { return std::string(right ? "right" : "wrong"); });
  if (std::count(verdicts.begin(), verdicts.end(), "wrong") > 0) {
    support::fail("a test all-reduce gave wrong sums, so a link between the GPUs corrupts data; {}",
                  kAvoidPeerLinks);
  }
}

}  // namespace millrace::cuda
