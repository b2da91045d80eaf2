// The semantics of core/device.hpp.

#include <algorithm>
#include <cstring>
#include <numeric>

#include "backend/suite.hpp"
#include "support/support.hpp"

namespace millrace::test {
namespace {

using Floats = std::vector<float>;
using Backend = OnDevice;

/// A device buffer of floats with a stream, an event and a pinned buffer for each direction.
struct Lane {
  Lane(core::Device& owner, std::int64_t count, core::StreamRole role = core::StreamRole::compute)
      : device(owner),
        bytes(count * 4),
        memory(owner.allocate(bytes)),
        outgoing(owner.allocate_pinned(bytes)),
        incoming(owner.allocate_pinned(bytes)),
        event(owner.create_event(core::EventKind::ordering)),
        stream(owner.create_stream(role)) {}

  [[nodiscard]] float* data() const { return reinterpret_cast<float*>(memory.get()); }

  /// Enqueues an upload. The previous one has finished.
  void write(const Floats& values) const {
    std::memcpy(outgoing.get(), values.data(), bytes);
    stream->upload(memory.get(), outgoing.get(), bytes);
  }
  [[nodiscard]] Floats downloaded() const {
    const auto* first = reinterpret_cast<const float*>(incoming.get());
    return {first, first + bytes / 4};
  }
  [[nodiscard]] Floats read() const {
    stream->download(incoming.get(), memory.get(), bytes);
    stream->synchronize();
    return downloaded();
  }
  /// Keeps the stream busy, so that work which fails to wait for it gets ahead.
  void dawdle() const {
    for (int i = 0; i < 50; ++i) {
      stream->fill_zero(memory.get(), bytes);
    }
  }

  core::Device& device;
  std::int64_t bytes;
  core::Memory memory;
  core::Memory outgoing;
  core::Memory incoming;
  std::unique_ptr<core::Event> event;
  std::unique_ptr<core::Stream> stream;
};

Floats counting(std::int64_t count, float first = 1) {
  Floats values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

void check_hand_over(core::Device& from, core::Device& to, bool pull) {
  constexpr std::int64_t kCount = 50'001;
  const Lane producer(from, kCount);
  const Lane consumer(to, kCount);
  const Lane carrier(pull ? to : from, 1, core::StreamRole::copy);
  producer.dawdle();
  producer.write(counting(kCount));
  producer.stream->record(*producer.event);
  carrier.stream->wait(*producer.event);
  carrier.stream->copy(to, consumer.data(), from, producer.data(), producer.bytes);
  carrier.stream->record(*carrier.event);
  consumer.stream->wait(*carrier.event);
  EXPECT_TRUE(consumer.read() == counting(kCount));
}

TEST_F(Backend, DescribesItsDevice) {
  const DeviceList devices = open_first(1);
  const DeviceInfo& info = devices[0]->info();
  EXPECT_TRUE(info.name.ends_with(":" + std::to_string(subject().ordinals[0]))) << info.name;
  EXPECT_NE(info.description, "");
  EXPECT_EQ(info.problem, "");
  EXPECT_EQ(std::count(info.precisions.begin(), info.precisions.end(), Precision::fp32), 1);
  EXPECT_GT(devices[0]->free_bytes(), 0);
  EXPECT_LE(devices[0]->free_bytes(), info.total_bytes);
}

TEST_F(Backend, EqualOrdinalsShareADevice) {
  const int ordinal = subject().ordinals.back();
  const DeviceList devices = subject().open({ordinal, ordinal}, {});
  ASSERT_EQ(devices.size(), 2U);
  EXPECT_EQ(devices[0], devices[1]);
}

TEST_F(Backend, AllocationsAreAligned) {
  const DeviceList devices = open_first(1);
  for (const std::int64_t bytes : {1, 257, 100'003}) {
    const core::Memory memory = devices[0]->allocate(bytes);
    const core::Memory pinned = devices[0]->allocate_pinned(bytes);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(memory.get()) % core::kAlignment, 0U);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(pinned.get()) % core::kAlignment, 0U);
  }
}

TEST_F(Backend, RefusesAnImpossibleAllocationAndStaysUsable) {
  const DeviceList devices = open_first(1);
  EXPECT_ERROR(devices[0]->allocate(std::int64_t{1} << 55), OutOfMemory, "32.0 PiB");
  check_hand_over(*devices[0], *devices[0], false);
}

TEST_F(Backend, OffersExactlyThePrecisionsThatItLists) {
  const DeviceList devices = open_first(1);
  const std::vector<Precision>& listed = devices[0]->info().precisions;
  for (const Precision precision : {Precision::fp32, Precision::tf32, Precision::bf16}) {
    if (std::count(listed.begin(), listed.end(), precision) == 0) {
      EXPECT_ERROR(checks::Runner(*devices[0], precision), InvalidArgument, to_string(precision));
    } else {
      EXPECT_NO_THROW(checks::Runner(*devices[0], precision));
    }
  }
}

TEST_F(Backend, CopiesAndFillsTouchOnlyTheirBytes) {
  const DeviceList devices = open_first(1);
  const Lane lane(*devices[0], 8);
  lane.stream->begin_range("copies");
  lane.write(counting(8));
  lane.stream->copy(lane.device, lane.data() + 5, lane.device, lane.data() + 1, 8);
  lane.stream->fill_zero(lane.data() + 1, 12);
  lane.stream->end_range();
  EXPECT_EQ(lane.read(), (Floats{1, 0, 0, 0, 5, 2, 3, 8}));
}

TEST_F(Backend, AnEventFinishesAfterTheWorkBeforeIt) {
  const DeviceList devices = open_first(1);
  const Lane lane(*devices[0], 50'000);
  lane.dawdle();
  lane.write(counting(50'000));
  lane.stream->download(lane.incoming.get(), lane.data(), lane.bytes);
  lane.stream->record(*lane.event);
  lane.event->synchronize();
  EXPECT_TRUE(lane.event->finished());
  EXPECT_TRUE(lane.downloaded() == counting(50'000));
}

TEST_F(Backend, DestroyingAStreamWaitsForItsWork) {
  const DeviceList devices = open_first(1);
  Lane lane(*devices[0], 50'000);
  lane.dawdle();
  lane.write(counting(50'000));
  lane.stream->download(lane.incoming.get(), lane.data(), lane.bytes);
  lane.stream.reset();
  EXPECT_TRUE(lane.downloaded() == counting(50'000));
}

TEST_F(Backend, AWaitBindsToTheLatestRecordAsOfTheCall) {
  constexpr std::int64_t kCount = 50'000;
  const DeviceList devices = open_first(1);
  const Lane producer(*devices[0], kCount);
  const Lane consumer(*devices[0], kCount);
  producer.stream->record(*producer.event);
  producer.dawdle();
  producer.write(counting(kCount));
  producer.stream->record(*producer.event);
  consumer.stream->wait(*producer.event);
  consumer.stream->copy(consumer.device, consumer.data(), producer.device, producer.data(),
                        producer.bytes);
  consumer.stream->record(*consumer.event);
  // Binding to the first record would copy zeros, and binding to this third one would deadlock.
  producer.stream->wait(*consumer.event);
  producer.dawdle();
  producer.stream->record(*producer.event);
  EXPECT_TRUE(consumer.read() == counting(kCount));
  EXPECT_TRUE(producer.read() == Floats(kCount, 0));
}

TEST_F(Backend, TimingEventsAddUp) {
  const DeviceList devices = open_first(1);
  const Lane lane(*devices[0], 50'000);
  std::vector<std::unique_ptr<core::Event>> marks;
  for (int i = 0; i < 3; ++i) {
    lane.dawdle();
    lane.stream->record(*marks.emplace_back(lane.device.create_event(core::EventKind::timing)));
  }
  lane.stream->synchronize();
  const double first = marks[1]->seconds_since(*marks[0]);
  const double second = marks[2]->seconds_since(*marks[1]);
  EXPECT_GE(first, 0);
  EXPECT_GE(second, 0);
  EXPECT_NEAR(marks[2]->seconds_since(*marks[0]), first + second, 1e-5);
}

TEST_F(Backend, HandsDataOverBetweenDevices) {
  if (subject().ordinals.size() < 2) {
    GTEST_SKIP() << "it takes two devices";
  }
  for (const bool peer_access : {true, false}) {
    const DeviceList devices = open_first(2, {.peer_access = peer_access});
    devices[0]->connect(*devices[1]);
    for (const bool pull : {false, true}) {
      check_hand_over(*devices[0], *devices[1], pull);
      check_hand_over(*devices[1], *devices[0], pull);
      devices[1]->connect(*devices[0]);
    }
  }
}

/// Sums `count` values twice in a row, and leaves the one after them alone.
void check_all_reduce(core::Collective& collective, const std::vector<core::Device*>& ranks,
                      std::int64_t count) {
  std::vector<Lane> lanes;
  lanes.reserve(ranks.size());
  std::vector<core::Collective::Part> parts;
  std::vector<double> expected(count);
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    const Lane& lane = lanes.emplace_back(*ranks[rank], count + 1, core::StreamRole::communication);
    const Tensor values = random_tensor({count}, rank, 3);
    Floats contents(count + 1, static_cast<float>(rank));
    for (std::int64_t i = 0; i < count; ++i) {
      contents[i] = values.values<float>()[i];
      expected[i] += static_cast<double>(ranks.size()) * contents[i];
    }
    if (rank == 1) {
      lane.dawdle();
    }
    lane.write(contents);
    parts.push_back({lane.stream.get(), lane.data()});
  }
  collective.run(core::Exchange::all_reduce, parts, count);
  collective.run(core::Exchange::all_reduce, parts, count);
  Floats first;
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    Floats sums = lanes[rank].read();
    EXPECT_EQ(sums.back(), rank);
    sums.pop_back();
    first = rank == 0 ? sums : first;
    EXPECT_TRUE(sums == first) << "rank " << rank;
  }
  EXPECT_LE(relative_error(first, expected), checks::kFewOperations);
}

/// Calls check(collective, ranks, size) on the first two devices, then on three, and so on.
template <typename Check>
void for_each_group(const DeviceList& devices, const std::vector<std::int64_t>& sizes,
                    Check check) {
  std::vector<core::Device*> ranks{devices[0].get()};
  while (ranks.size() < devices.size()) {
    ranks.push_back(devices[ranks.size()].get());
    const std::unique_ptr<core::Collective> collective = ranks[0]->create_collective(ranks);
    for (const std::int64_t size : sizes) {
      SCOPED_TRACE(std::to_string(ranks.size()) + " ranks, size " + std::to_string(size));
      check(*collective, ranks, size);
    }
  }
}

TEST_F(Backend, AllReduceGivesEveryRankTheSameSum) {
  const DeviceList devices = open_first(4);
  if (devices.size() < 2) {
    GTEST_SKIP() << "it takes two devices";
  }
  for_each_group(devices, {1, 7, 20'011}, check_all_reduce);
}

/// Scatters sums of small integers, which are exact, and then gathers arbitrary bits.
void check_shares(core::Collective& collective, const std::vector<core::Device*>& ranks,
                  std::int64_t share) {
  const std::int64_t size = std::ssize(ranks);
  const std::int64_t count = share * size;
  std::vector<Lane> lanes;
  lanes.reserve(size);
  std::vector<core::Collective::Part> parts;
  for (std::int64_t rank = 0; rank < size; ++rank) {
    const Lane& lane = lanes.emplace_back(*ranks[rank], count + 1, core::StreamRole::communication);
    if (rank == 1) {
      lane.dawdle();
    }
    lane.write(counting(count + 1, static_cast<float>(2 * rank)));
    parts.push_back({lane.stream.get(), lane.data()});
  }
  collective.run(core::Exchange::reduce_scatter, parts, count);
  std::vector<std::uint32_t> patterns(count);
  std::iota(patterns.begin(), patterns.end(), 0x7f800001U);  // Arithmetic would quieten these NaNs.
  for (std::int64_t rank = 0; rank < size; ++rank) {
    Floats values = lanes[rank].read();
    for (std::int64_t i = rank * share; i < (rank + 1) * share; ++i) {
      ASSERT_EQ(values[i], size * (i + size - 1)) << "rank " << rank;
    }
    std::memcpy(&values[rank * share], &patterns[rank * share], share * 4);
    lanes[rank].write(values);
  }
  collective.run(core::Exchange::all_gather, parts, count);
  for (std::int64_t rank = 0; rank < size; ++rank) {
    const Floats values = lanes[rank].read();
    EXPECT_EQ(std::memcmp(values.data(), patterns.data(), count * 4), 0) << "rank " << rank;
    EXPECT_EQ(values.back(), count + 2 * rank);
  }
  EXPECT_ERROR(collective.run(core::Exchange::all_gather, parts, count - 1), InvalidArgument,
               "do not divide");
}

TEST_F(Backend, ReduceScatterAndAllGatherWorkOnEachRanksShare) {
  const DeviceList devices = open_first(4);
  if (devices.size() < 2) {
    GTEST_SKIP() << "it takes two devices";
  }
  for_each_group(devices, {1, 7, 2'051}, check_shares);
}

TEST_F(Backend, AGraphRunsOncePerLaunchAndAFailedCaptureLeavesNoTrace) {
  const DeviceList devices = open_first(1);
  if (!devices[0]->traits().graphs) {
    GTEST_SKIP() << "this kind of device has no graphs";
  }
  constexpr std::int64_t kWorkspace = 2 * core::kMinimumWorkspace;
  const core::Memory workspace = devices[0]->allocate(kWorkspace);
  const Lane bias(*devices[0], 3);
  const Lane lane(*devices[0], 3);
  const auto ops =
      lane.device.create_ops(*lane.stream, {.workspace = {workspace.get(), kWorkspace}});
  const auto add = [&] { ops->run(core::AddBias{1, 3, bias.data(), lane.data()}); };
  bias.write({1, 2, 3});
  bias.stream->synchronize();
  lane.write({0, 0, 0});
  add();

  EXPECT_THROW(static_cast<void>(lane.stream->capture([&] {
                 add();
                 throw DeviceError("a launch failed");
               })),
               DeviceError);
  const std::unique_ptr<core::Graph> graph = lane.stream->capture([&] {
    add();
    add();
  });
  EXPECT_EQ(lane.read(), (Floats{1, 2, 3}));
  lane.stream->launch(*graph);
  lane.stream->launch(*graph);
  EXPECT_EQ(lane.read(), (Floats{5, 10, 15}));
}

}  // namespace
}  // namespace millrace::test
