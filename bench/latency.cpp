// The fixed costs: launching a kernel, and handing over to another stream through an event.

#include <algorithm>
#include <array>

#include "bench/copies.hpp"
#include "bench/families.hpp"
#include "check/selftest/runner.hpp"
#include "support/statistics.hpp"
#include "support/text.hpp"

namespace millrace::bench {
namespace {

/// Even, and a count that bfloat16 holds exactly.
constexpr int kLaunches = 200;
constexpr std::int64_t kLaunchElements = 64;
/// Even, and so few that the host enqueues them all during a cold start.
constexpr int kHops = 16;

/// Each kernel adds one to the result of the one before.
checks::Call counting_call(Precision precision) {
  checks::Call call{.precision = precision, .detail = "a chain of additions"};
  call.set("one", checks::Role::input, call.activation(), checks::Values(kLaunchElements, 1));
  call.set("even", checks::Role::updated, call.activation(), checks::Values(kLaunchElements));
  call.output("odd", kLaunchElements);
  call.launch = [](core::Ops& ops, const checks::Addresses& at) {
    void* const counts[] = {at("even"), at("odd")};
    const void* const one = at("one");
    for (int launch = 0; launch < kLaunches; ++launch) {
      ops.run(core::Add{kLaunchElements, {counts[launch % 2], one}, false, counts[1 - launch % 2]});
    }
  };
  return call;
}

Measurement measure_launches(Target& target, bool in_graph) {
  const checks::Call call = counting_call(target.precision());
  checks::Runner runner(target.device(), target.precision());
  if (runner.run(call, {.graph = in_graph}).at("even").values !=
      checks::Values(kLaunchElements, kLaunches)) {
    support::fail<DeviceError>("the result is wrong: the kernels did not count to {}", kLaunches);
  }
  const std::function<void()> launch = [&] { runner.repeat(call); };
  const std::unique_ptr<core::Graph> graph = in_graph ? runner.stream().capture(launch) : nullptr;
  std::vector<double> on_host;
  const auto enqueue = [&] {
    on_host.push_back(host_seconds([&] { graph ? runner.stream().launch(*graph) : launch(); }));
  };
  Measurement measured{target.time(runner.stream(), enqueue, Start::idle), Unit::items, kLaunches};
  measured.more["host us each"] = 1e6 * support::median(on_host) / kLaunches;
  return measured;
}

/// A word that is copied to and fro between two buffers, a slot further each time.
class Relay {
 public:
  Relay(core::Device& own, core::Device& other)
      : ends_{Staged(own, kBytes, core::StreamRole::compute),
              Staged(other, kBytes, core::StreamRole::compute)} {
    for (int hop = 0; hop < kHops; ++hop) {
      events_.push_back(ends_[hop % 2].device().create_event(core::EventKind::ordering));
    }
  }

  /// With `hand_over` each copy runs on its receiver's stream, else all on the first.
  Measurement measure(Target& target, bool hand_over) {
    for (const Staged& end : ends_) {
      std::fill_n(end.host(), kBytes, std::byte{0});
      *end.host<std::int64_t>() = kWord;
      end.upload();
    }
    enqueue(hand_over);
    ends_[0].download();
    if (*reinterpret_cast<std::int64_t*>(ends_[0].host() + kHops * core::kAlignment) != kWord) {
      support::fail<DeviceError>(
          "the result is wrong: a copy ran before the one that it waited for");
    }
    return {target.time(ends_[0].stream(), [&] { enqueue(hand_over); }), Unit::items, kHops};
  }

 private:
  static constexpr std::int64_t kBytes = (kHops + 1) * core::kAlignment;
  static constexpr std::int64_t kWord = 0x0123'4567'89AB'CDEF;

  void enqueue(bool hand_over) {
    for (int hop = 0; hop < kHops; ++hop) {
      const Staged& from = ends_[hop % 2];
      const Staged& to = ends_[1 - hop % 2];
      if (hand_over) {
        from.stream().record(*events_[hop]);
        to.stream().wait(*events_[hop]);
      }
      (hand_over ? to : ends_[0])
          .stream()
          .copy(to.device(), to.data() + (hop + 1) * core::kAlignment, from.device(),
                from.data() + hop * core::kAlignment, sizeof(kWord));
    }
  }

  std::vector<std::unique_ptr<core::Event>> events_;
  std::array<Staged, 2> ends_;
};

}  // namespace

void add_launches(Target& target) {
  target.add("launch", "direct", [&target] { return measure_launches(target, false); });
  if (target.device().traits().graphs) {
    target.add("launch", "graph", [&target] { return measure_launches(target, true); });
  }
}

void add_hand_overs(Target& target, const Devices& devices) {
  for (const std::shared_ptr<core::Device>& other : devices.entries()) {
    const std::string name = target.device().info().name + "/hand_over/to_" + other->info().name;
    target.registry().add(name, [&target, other] {
      if (other.get() != &target.device()) {
        target.device().connect(*other);
      }
      Relay relay(target.device(), *other);
      Measurement measured = relay.measure(target, true);
      measured.ceiling = relay.measure(target, false).rate();
      return measured;
    });
  }
}

}  // namespace millrace::bench
