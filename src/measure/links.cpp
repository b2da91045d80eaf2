#include <algorithm>

#include <millrace/profile.hpp>
#include <millrace/timeline.hpp>

#include "core/device.hpp"
#include "support/statistics.hpp"
#include "support/text.hpp"

namespace millrace {
namespace {

constexpr std::int64_t kLargeCopy = 16 << 20;
constexpr int kLinkRepeats = 5;

core::Device& entry_of(const Devices& devices, int entry) {
  return *devices.slice(entry, 1).entries()[0];
}

}  // namespace

Link measure_link(const Devices& devices, int from, int to) {
  if (from == kHostDevice && to == kHostDevice) {
    support::fail("both ends of the link are the host; name a device at one end or both");
  }
  core::Device& source = entry_of(devices, from == kHostDevice ? to : from);
  core::Device& target = entry_of(devices, to == kHostDevice ? from : to);
  if (&source != &target) {
    source.connect(target);
  }
  const auto buffer = [](core::Device& device, int entry) {
    core::Memory memory =
        entry == kHostDevice ? device.allocate_pinned(kLargeCopy) : device.allocate(kLargeCopy);
    if (entry == kHostDevice) {
      std::fill_n(memory.get(), kLargeCopy, std::byte{0});
    }
    return memory;
  };
  const core::Memory input = buffer(source, from);
  const core::Memory output = buffer(target, to);
  const auto start = source.create_event(core::EventKind::timing);
  const auto stop = source.create_event(core::EventKind::timing);
  const auto copied = target.create_event(core::EventKind::ordering);
  const auto producer = source.create_stream(core::StreamRole::copy);
  const auto carrier = target.create_stream(core::StreamRole::copy);
  const auto copy = [&](std::int64_t bytes) {
    if (from == kHostDevice) {
      carrier->upload(output.get(), input.get(), bytes);
    } else if (to == kHostDevice) {
      carrier->download(output.get(), input.get(), bytes);
    } else {
      carrier->copy(target, output.get(), source, input.get(), bytes);
    }
    carrier->record(*copied);
    producer->wait(*copied);
  };
  // The whole hand-over, from one stream through the copy to another. A large copy goes first, so
  // that the rest is already queued when the clock starts.
  const auto seconds_for = [&](std::int64_t bytes) {
    std::vector<double> times;
    for (int repeat = 0; repeat < kLinkRepeats; ++repeat) {
      copy(kLargeCopy / 4);
      producer->record(*start);
      carrier->wait(*start);
      copy(bytes);
      producer->record(*stop);
      stop->synchronize();
      times.push_back(stop->seconds_since(*start));
    }
    return support::median(times);
  };
  if (from != kHostDevice) {
    producer->fill_zero(input.get(), kLargeCopy);
    producer->synchronize();
  }
  const double large = seconds_for(kLargeCopy);
  const double latency = std::min(seconds_for(core::kAlignment), large / 2);
  return {latency, kLargeCopy / std::max(large - latency, 1e-9)};
}

}  // namespace millrace
