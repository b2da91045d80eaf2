// Uploads, downloads, peer copies and all-reduces. Their ceiling is a large copy over the same
// link.

#include "bench/copies.hpp"

#include <cstring>
#include <numeric>

#include "bench/families.hpp"
#include "support/text.hpp"

namespace millrace::bench {
namespace {

/// The last is the ceiling's, and the one before it that of a gradient bucket.
std::vector<std::int64_t> copy_sizes(const Target& target) {
  if (target.tiny()) {
    return {256, 16 << 10};
  }
  return {4 << 10, 1 << 20, 25 << 20, 256 << 20};
}

std::string size_text(std::int64_t bytes) {
  std::string text = support::format_bytes(bytes);
  std::erase(text, ' ');
  return text;
}

/// Registers each size. Returns what gives the largest one's rate, and measures it at most once.
std::function<double()> add_route(Target& target, const std::string& name, const Route& route) {
  const std::vector<std::int64_t> sizes = copy_sizes(target);
  const auto kept = std::make_shared<std::optional<Measurement>>();
  const auto largest = [&target, route, kept, bytes = sizes.back()] {
    if (!*kept) {
      *kept = measure_copy(target, route, bytes);
    }
    return **kept;
  };
  for (const std::int64_t bytes : sizes) {
    const bool last = bytes == sizes.back();
    target.registry().add(name + "/" + size_text(bytes), [&target, route, largest, bytes, last] {
      Measurement measured = last ? largest() : measure_copy(target, route, bytes);
      measured.ceiling = largest().rate();
      return measured;
    });
  }
  return [largest] { return largest().rate(); };
}

/// Whole numbers, whose sums are exact in any order.
float summand(std::int64_t index, std::int64_t rank) {
  return static_cast<float>((index % 251 + 1) * (rank + 1));
}

void check_sums(const std::vector<Staged>& ranks, std::int64_t count) {
  const std::int64_t size = std::ssize(ranks);
  const std::int64_t weight = size * (size + 1) / 2;
  for (const Staged& rank : ranks) {
    rank.download();
    const float* sums = rank.host<float>();
    for (std::int64_t i = 0; i < count; ++i) {
      if (sums[i] != summand(i, weight - 1)) {
        support::fail<DeviceError>("the result is wrong: {} has {} for element {}, and not {}",
                                   rank.device().info().name, sums[i], i, summand(i, weight - 1));
      }
    }
  }
}

/// Counts the bytes that each rank of a ring sends, so that the rate compares with a link's.
Measurement measure_all_reduce(Target& target, const Devices& devices, std::int64_t bytes) {
  const std::int64_t count = bytes / size_of(DType::float32);
  std::vector<core::Device*> members;
  std::vector<Staged> ranks;
  std::vector<core::Collective::Part> parts;
  std::vector<std::unique_ptr<core::Event>> ends;
  for (const std::shared_ptr<core::Device>& device : devices.entries()) {
    const Staged& rank = ranks.emplace_back(*device, bytes, core::StreamRole::communication);
    float* values = rank.host<float>();
    const std::int64_t number = std::ssize(members);
    for (std::int64_t i = 0; i < count; ++i) {
      values[i] = summand(i, number);
    }
    rank.upload();
    members.push_back(device.get());
    parts.push_back({&rank.stream(), reinterpret_cast<float*>(rank.data())});
    ends.push_back(device->create_event(core::EventKind::ordering));
  }
  const std::unique_ptr<core::Collective> collective = members.front()->create_collective(members);
  const auto reduce = [&] {
    collective->run(core::Exchange::all_reduce, parts, count);
    for (std::size_t rank = 1; rank < ranks.size(); ++rank) {  // It ends when the last rank does.
      ranks[rank].stream().record(*ends[rank]);
      ranks.front().stream().wait(*ends[rank]);
    }
  };
  reduce();
  check_sums(ranks, count);
  for (const Staged& rank : ranks) {  // Repeated sums of anything else would overflow.
    rank.stream().fill_zero(rank.data(), bytes);
    rank.stream().synchronize();
  }
  const double size = devices.size();
  return {target.time(ranks.front().stream(), reduce), Unit::bytes,
          static_cast<double>(bytes) * 2 * (size - 1) / size};
}

}  // namespace

Staged::Staged(core::Device& device, std::int64_t bytes, core::StreamRole role)
    : device_(&device),
      bytes_(bytes),
      memory_(device.allocate(bytes)),
      pinned_(device.allocate_pinned(bytes)),
      stream_(device.create_stream(role)) {
  std::memset(host(), 0, bytes);
}

void Staged::upload() const {
  stream_->upload(data(), host(), bytes_);
  stream_->synchronize();
}

void Staged::download() const {
  stream_->download(host(), data(), bytes_);
  stream_->synchronize();
}

Measurement measure_copy(Target& target, const Route& route, std::int64_t bytes) {
  core::Device& from = route.from != nullptr ? *route.from : target.device();
  core::Device& to = route.to != nullptr ? *route.to : target.device();
  if (&from != &to) {
    from.connect(to);
  }
  const Staged source(from, bytes, core::StreamRole::copy);
  const Staged destination(to, bytes, core::StreamRole::copy);
  std::int64_t* const words = source.host<std::int64_t>();
  std::iota(words, words + bytes / size_of(DType::int64), std::int64_t{1});
  source.upload();
  destination.upload();

  core::Stream& stream = (&from == &target.device() ? source : destination).stream();
  const auto copy = [&] {
    if (route.from == nullptr) {
      stream.upload(destination.data(), source.host(), bytes);
    } else if (route.to == nullptr) {
      stream.download(destination.host(), source.data(), bytes);
    } else {
      stream.copy(to, destination.data(), from, source.data(), bytes);
    }
  };
  copy();
  stream.synchronize();
  if (route.to != nullptr) {
    destination.download();
  }
  if (std::memcmp(source.host(), destination.host(), bytes) != 0) {
    support::fail<DeviceError>("the result is wrong: the copy changed the bytes");
  }
  return {target.time(stream, copy), Unit::bytes, static_cast<double>(bytes)};
}

void add_copies(Target& target, const Devices& devices) {
  core::Device* const own = &target.device();
  const std::string name = own->info().name;
  add_route(target, name + "/upload", {nullptr, own});
  add_route(target, name + "/download", {own, nullptr});
  std::vector<std::function<double()>> links;
  for (int index = 1; index < devices.size(); ++index) {
    core::Device* const peer = devices.entries()[index].get();
    links.push_back(add_route(target, name + "/peer_copy/to_" + peer->info().name, {own, peer}));
  }
  if (links.empty()) {
    return;
  }
  for (const std::int64_t bytes : copy_sizes(target)) {
    target.registry().add(
        fmt::format("{}/all_reduce/{}_ranks/{}", name, devices.size(), size_text(bytes)),
        [&target, devices, bytes, link = links.front()] {
          Measurement measured = measure_all_reduce(target, devices, bytes);
          measured.ceiling = link();
          return measured;
        });
  }
}

}  // namespace millrace::bench
