#include "check/selftest/links.hpp"

#include <algorithm>
#include <cstring>

#include "check/selftest/call.hpp"
#include "support/text.hpp"

namespace millrace::checks {
namespace {

/// Many pages, and not a whole number of vectors.
constexpr std::int64_t kLinkFloats = (1 << 18) + 3;
constexpr std::int64_t kLinkBytes = kLinkFloats * 4;

/// Floats on a device, with the means to write and read them. Both wait.
class Endpoint {
 public:
  Endpoint(core::Device& device, core::StreamRole role)
      : memory_(device.allocate(kLinkBytes)),
        pinned_(device.allocate_pinned(kLinkBytes)),
        stream_(device.create_stream(role)) {}

  [[nodiscard]] float* data() const { return reinterpret_cast<float*>(memory_.get()); }
  [[nodiscard]] core::Stream& stream() const { return *stream_; }

  /// Returns the random values that it wrote.
  Values write(const std::string& seed) {
    const Values drawn = normal(seed, kLinkFloats);
    std::copy(drawn.begin(), drawn.end(), host());
    stream_->upload(data(), host(), kLinkBytes);
    stream_->synchronize();
    return {host(), host() + kLinkFloats};
  }

  [[nodiscard]] Values read() {
    std::memset(host(), 0xFF, kLinkBytes);
    stream_->download(host(), data(), kLinkBytes);
    stream_->synchronize();
    return {host(), host() + kLinkFloats};
  }

 private:
  [[nodiscard]] float* host() const { return reinterpret_cast<float*>(pinned_.get()); }

  core::Memory memory_;
  core::Memory pinned_;
  std::unique_ptr<core::Stream> stream_;
};

}  // namespace

void check_link(core::Device& from, core::Device& to) {
  from.connect(to);
  Endpoint source(from, core::StreamRole::copy);
  Endpoint destination(to, core::StreamRole::copy);
  for (const bool push : {true, false}) {
    const Values sent = source.write(from.info().name + to.info().name + (push ? "push" : "pull"));
    core::Stream& carrier = (push ? source : destination).stream();
    carrier.copy(to, destination.data(), from, source.data(), kLinkBytes);
    carrier.synchronize();
    if (destination.read() != sent) {
      support::fail<DeviceError>("a copy delivered wrong bytes; turn peer access off");
    }
  }
}

double all_reduce_error(std::span<core::Device* const> ranks) {
  std::vector<Endpoint> ends;
  ends.reserve(ranks.size());
  std::vector<core::Collective::Part> parts;
  Values expected(kLinkFloats);
  for (core::Device* rank : ranks) {
    Endpoint& end = ends.emplace_back(*rank, core::StreamRole::communication);
    const Values part = end.write(rank->info().name);
    std::transform(part.begin(), part.end(), expected.begin(), expected.begin(), std::plus());
    parts.push_back({&end.stream(), end.data()});
  }
  const std::unique_ptr<core::Collective> collective = ranks.front()->create_collective(ranks);
  collective->run(core::Exchange::all_reduce, parts, kLinkFloats);
  for (const Endpoint& end : ends) {
    end.stream().synchronize();
  }
  const Buffer first{Role::output, DType::float32, ends.front().read()};
  for (std::size_t rank = 1; rank < ranks.size(); ++rank) {
    if (ends[rank].read() != first.values) {
      support::fail<DeviceError>("{} and {} got different sums", ranks.front()->info().name,
                                 ranks[rank]->info().name);
    }
  }
  return error_beyond_rounding(first, expected);
}

}  // namespace millrace::checks
