#include <algorithm>
#include <array>

#include <millrace/error.hpp>

#include "plan/program.hpp"
#include "plan/schedule/check.hpp"
#include "support/networks.hpp"
#include "support/support.hpp"

namespace millrace::planning {
namespace {

std::string row_of(const Schedule& schedule, int device) {
  std::string text;
  for (const Action& action : schedule.devices[device]) {
    text += to_string(action) + " ";
  }
  return text;
}

/// The idle share of a step, from the time of F, I and W on one stage and of a transfer.
double idle_share(const Schedule& schedule, double f, double i, double w, double transfer = 0) {
  const std::vector<int> placement = schedule.placement();
  const std::array cost{f, i + w, i, w};
  std::vector<double> clock(schedule.devices.size(), 0);
  // A micro-batch's passes other than W form one chain: when and where its last link ended.
  std::vector<std::pair<double, int>> link(schedule.micro_batches, {0, placement[0]});
  for (const Action& action : issue_order(schedule)) {
    const int device = placement[action.stage];
    auto& [end, from] = link[action.micro_batch];
    const double time = cost[static_cast<int>(action.kind)];
    if (action.kind == ActionKind::weight_gradient) {
      clock[device] += time;
    } else {
      end = clock[device] = std::max(clock[device], end + (from == device ? 0 : transfer)) + time;
      from = device;
    }
  }
  const double work = (f + i + w) * schedule.stages * schedule.micro_batches;
  return 1 -
         work / static_cast<double>(clock.size()) / *std::max_element(clock.begin(), clock.end());
}

/// For each device, the slots of its stages.
std::vector<int> slots_by_device(const PlanOptions& options) {
  std::vector<int> slots(options.stages, 0);
  for (const StageInfo& stage : plan(test::chain(8), options).stages()) {
    slots[stage.device] += stage.slots;
  }
  return slots;
}

void expect_valid_and_ascending(const Schedule& schedule) {
  const std::optional<ScheduleFault> fault = find_fault(schedule);
  ASSERT_FALSE(fault) << fault.value_or(ScheduleFault{}).cause;
  std::vector<std::array<int, 4>> next(schedule.stages);
  for (const std::vector<Action>& actions : schedule.devices) {
    for (const Action& action : actions) {
      ASSERT_EQ(action.micro_batch, next[action.stage][static_cast<int>(action.kind)]++);
    }
  }
}

TEST(Schedule, BuiltInOnesHaveThePapersOrders) {
  EXPECT_EQ(row_of(make_schedule("sequential", 2, 2), 0), "0F0 0B0 0F1 0B1 ");
  EXPECT_EQ(row_of(make_schedule("gpipe", 2, 3), 1), "1F0 1F1 1F2 1B0 1B1 1B2 ");
  EXPECT_EQ(row_of(make_schedule("1f1b", 3, 4), 0), "0F0 0F1 0F2 0B0 0F3 0B1 0B2 0B3 ");
  EXPECT_EQ(row_of(make_schedule("1f1b", 3, 4), 2), "2F0 2B0 2F1 2B1 2F2 2B2 2F3 2B3 ");
  EXPECT_EQ(row_of(make_schedule("interleaved", 2, 4), 1),
            "1F0 1F1 3F0 3B0 3F1 3B1 1F2 1B0 1F3 1B1 3F2 3B2 3F3 3B3 1B2 1B3 ");
  EXPECT_EQ(row_of(make_schedule("zb-h1", 3, 3), 1), "1F0 1F1 1I0 1F2 1I1 1W0 1I2 1W1 1W2 ");
  EXPECT_EQ(make_schedule("interleaved", 2, 4, 3).placement(), (std::vector{0, 1, 0, 1, 0, 1}));
  EXPECT_EQ(make_schedule("zb-v", 3, 4).placement(), (std::vector{0, 1, 2, 2, 1, 0}));
  EXPECT_EQ(make_schedule("interleaved", 3, 5, 1), make_schedule("1f1b", 3, 5));
}

TEST(Schedule, BuiltInOnesRunAnyNumberOfMicroBatchesInAscendingOrder) {
  for (const int devices : {1, 2, 3, 4, 5, 8, 13}) {
    for (int count = 1; count <= 4 * devices + 1; ++count) {
      SCOPED_TRACE(testing::Message() << devices << " devices, " << count << " micro-batches");
      for (const std::string& name : schedule_names()) {
        SCOPED_TRACE(name);
        expect_valid_and_ascending(make_schedule(name, devices, count));
      }
      expect_valid_and_ascending(make_schedule("interleaved", devices, count, 3 + count % 3));
    }
  }
}

TEST(Schedule, BubblesFollowTheFormulas) {
  for (const int p : {1, 2, 3, 4, 8}) {
    for (int m = p; m <= 4 * p; ++m) {
      SCOPED_TRACE(testing::Message() << p << " devices, " << m << " micro-batches");
      const auto share = [&](int work) { return (p - 1.0) / (work + p - 1); };
      EXPECT_NEAR(idle_share(make_schedule("gpipe", p, m), 1, 1, 1), share(m), 1e-12);
      EXPECT_NEAR(idle_share(make_schedule("1f1b", p, m), 1, 1, 1), share(m), 1e-12);
      EXPECT_NEAR(idle_share(make_schedule("zb-h1", p, m), 1, 1, 1), share(3 * m), 1e-12);
      for (const int v : {2, 3, 4}) {
        EXPECT_NEAR(idle_share(make_schedule("interleaved", p, m, v), 1, 1, 1), share(v * m),
                    1e-12);
      }
      // The last device cannot start before p - 1 forward passes, so no schedule does better.
      if (m >= 2 * p - 1) {
        EXPECT_NEAR(idle_share(make_schedule("zb-v", p, m), 1, 1, 1), share(6 * m), 1e-12);
      }
    }
  }
}

TEST(Schedule, ZbH1HasTheZeroBubblePapersBubbles) {
  EXPECT_NEAR(idle_share(make_schedule("zb-h1", 8, 24), 18.522, 18.086, 9.337, 0.601), 0.1585,
              5e-5);
  EXPECT_NEAR(idle_share(make_schedule("zb-h1", 16, 64), 11.307, 11.254, 8.101, 0.379), 0.1088,
              5e-5);
}

TEST(Schedule, SlotsDoNotFollowTheMicroBatches) {
  for (const int count : {8, 32}) {
    const auto slots = [&](const char* name) {
      return slots_by_device({.stages = 4, .micro_batches = count, .schedule = name});
    };
    EXPECT_EQ(slots("1f1b"), (std::vector{4, 3, 2, 1}));
    EXPECT_EQ(slots("zb-h1"), (std::vector{4, 4, 4, 4}));
    EXPECT_EQ(slots("zb-v"), (std::vector{8, 8, 8, 8}));  // Of half the size.
    for (int device = 0; device < 4; ++device) {
      // Stages do not share slots, and a device's stages do not peak at the same moment.
      const int in_flight = 2 * (3 - device) + 4 + 1;
      EXPECT_GE(slots("interleaved")[device], in_flight);
      EXPECT_LT(slots("interleaved")[device], in_flight + 4);
    }
  }
}

TEST(Schedule, ADeadlockIsShownAsItsCycle) {
  Schedule schedule = make_schedule("sequential", 2, 2);
  schedule.devices[1] = make_schedule("gpipe", 2, 2).devices[1];
  EXPECT_ERROR(plan(test::chain(2), {.custom_schedule = schedule}), InvalidArgument, "deadlock",
               "0B0 needs 1B0, which device 1 runs after 1F1",
               "1F1 needs 0F1, which device 0 runs after 0B0");
}

TEST(Schedule, OneBuiltInCodeIsChecked) {
  const auto planned = [](const std::function<void(Schedule&)>& damage) {
    Schedule schedule = make_schedule("1f1b", 2, 2);
    damage(schedule);
    return plan(test::chain(2), {.custom_schedule = schedule});
  };
  const auto refused = [&](const std::function<void(Schedule&)>& damage, const char* cause) {
    EXPECT_ERROR(planned(damage), InvalidArgument, cause);
  };
  refused([](Schedule& s) { s = {}; }, "0 devices");
  refused([](Schedule& s) { s.stages = -1; }, "-1 stages");
  refused([](Schedule& s) { s.stages = 1; }, "device 1 of the schedule, action 0: 1F0 is not");
  refused([](Schedule& s) { s.stages = 3; }, "no device runs stage 2");
  refused([](Schedule& s) { s.micro_batches = 3; }, "0F2 is missing");
  refused([](Schedule& s) { s.micro_batches = 2'000'000'000; }, "from 1 to 32768");
  refused([](Schedule& s) { s.devices.emplace_back(); }, "device 2 has no actions");
  refused([](Schedule& s) { s.devices[0][1].micro_batch = -1; }, "0F-1 is not an action");
  refused([](Schedule& s) { s.devices[0][1].kind = ActionKind{9}; }, "0?1 is not an action");
  refused([](Schedule& s) { s.devices[1].pop_back(); }, "1F1 has no backward pass");
}

TEST(Chunks, TheCutsNameAllOfThemAndGiveTheDevices) {
  const Model model = test::chain(6);
  const Plan planned = plan(model, {.split_before = {"fc1", "fc2", "fc4"}, .schedule = "zb-v"});
  EXPECT_EQ(planned.options().stages, 2);
  EXPECT_EQ(planned.options().chunks, 2);
  EXPECT_EQ(planned.options().micro_batches, 8);
  EXPECT_EQ(planned.device_count(), 2);
  EXPECT_EQ(planned.stages()[3].first_layer, "fc4");
  EXPECT_EQ(planned.stages()[3].device, 0);
  EXPECT_EQ(plan(model, {.schedule = "interleaved"}).micro_batch_rows().size(), 1);
}

TEST(Chunks, ResolvedOptionsGiveThePlanAgain) {
  std::vector<PlanOptions> requests{
      {.stages = 2, .schedule = "interleaved", .chunks = 3},
      {.custom_schedule = make_schedule("zb-v", 2, 5)},
      {.micro_batch_size = 7, .custom_schedule = make_schedule("gpipe", 3, 5)}};
  for (const std::string& name : schedule_names()) {
    requests.push_back({.stages = 3, .schedule = name});
  }
  for (const PlanOptions& request : requests) {
    const Plan first = plan(test::small_resnet(), request);
    const Plan second = plan(test::small_resnet(), first.options());
    EXPECT_EQ(second.schedule(), first.schedule());
    EXPECT_EQ(second.options().split_before, first.options().split_before);
    EXPECT_EQ(second.memory()[1].total(), first.memory()[1].total());
  }
}

TEST(Chunks, WrongNumbersAreRefused) {
  const Model model = test::chain(6);
  EXPECT_ERROR(plan(model, {.stages = 2, .chunks = 2}), InvalidArgument, "'1f1b'", "interleaved");
  EXPECT_ERROR(plan(model, {.schedule = "zb-v", .chunks = 3}), InvalidArgument, "'zb-v'", "at 2");
  EXPECT_ERROR(plan(model, {.chunks = -1}), InvalidArgument, "chunks is -1");
  EXPECT_ERROR(plan(model, {.stages = 2, .split_before = {"fc3"}, .schedule = "zb-v"}),
               InvalidArgument, "name all 3 cuts");
  EXPECT_ERROR(plan(model, {.split_before = {"fc1", "fc3"}, .schedule = "interleaved"}),
               InvalidArgument, "name all 3 cuts");
  EXPECT_ERROR(plan(model, {.stages = 64, .schedule = "interleaved", .chunks = 5}), InvalidArgument,
               "limit of 256");
  EXPECT_ERROR(
      plan(model, {.stages = 2, .batch = 20'000, .micro_batch_size = 1, .schedule = "zb-v"}),
      InvalidArgument, "4 stages", "limit");
}

TEST(CustomSchedule, OptionsThatContradictItAreRefusedByName) {
  const auto with = [](PlanOptions options) {
    options.custom_schedule = make_schedule("zb-v", 2, 4);
    return plan(test::chain(6), options);
  };
  EXPECT_EQ(with({.stages = 2, .micro_batches = 4, .chunks = 2}).stages().size(), 4);
  EXPECT_ERROR(with({.stages = 4}), InvalidArgument, "'stages'", "at 2");
  EXPECT_ERROR(with({.micro_batches = 8}), InvalidArgument, "number of micro-batches at 4");
  EXPECT_ERROR(with({.micro_batch_size = 4}), InvalidArgument, "micro-batch size of 4 makes 8");
  EXPECT_ERROR(with({.replicas = 2, .batch = 13, .micro_batch_size = 2}), InvalidArgument,
               "makes 3");
  EXPECT_ERROR(with({.chunks = 1}), InvalidArgument, "chunks at 2");
  EXPECT_ERROR(with({.split_before = {"fc3"}}), InvalidArgument, "name 3 cuts");
  EXPECT_ERROR(with({.replicas = 2, .batch = 7}), InvalidArgument, "at least 8");
}

TEST(ZeroBubble, TheFirstStageRunsItsWeightGradientsApartOnlyIfSomethingComesBetween) {
  const auto apart = [](const Schedule& schedule) {
    const Plan planned = plan(test::chain(8), {.custom_schedule = schedule});
    std::vector<bool> split;
    for (const StageCode& code : planned.program().training) {
      split.push_back(!code.instructions(Phase::weights).empty());
    }
    return split;
  };
  Schedule schedule = make_schedule("zb-h1", 2, 4);
  EXPECT_EQ(apart(schedule), (std::vector{false, true}));
  std::vector<Action>& first = schedule.devices[0];  // It ends with I2 W2 I3 W3.
  std::swap(first[first.size() - 3], first[first.size() - 2]);
  EXPECT_EQ(apart(schedule), (std::vector{true, true}));
}

TEST(ZeroBubble, GradientsAreReducedAfterTheLastWeightPassThatWritesThem) {
  for (const char* name : {"zb-h1", "zb-v"}) {
    const Plan planned =
        plan(test::chain(8),
             {.stages = 2, .replicas = 2, .micro_batches = 4, .schedule = name, .bucket_bytes = 1});
    std::vector<Range> reduced;
    int weight_passes = 0;
    for (const Command& command :
         planned.program().segment(SegmentKind::forward_backward).commands) {
      weight_passes += command.kind == CommandKind::compute && command.phase == Phase::weights;
      for (const Range& write : command.writes) {
        EXPECT_TRUE(std::none_of(reduced.begin(), reduced.end(), [&](const Range& done) {
          return done.device == write.device && done.begin < write.end && write.begin < done.end;
        })) << name;
      }
      if (command.kind == CommandKind::collective) {
        reduced.push_back(command.writes[0]);
      }
    }
    EXPECT_GE(weight_passes, 2 * 4 * (planned.schedule().stages - 1));  // Not the first stage's.
    std::int64_t unreduced = 0;
    for (const StageLayout& stage : planned.program().stages) {
      unreduced += 2 * stage.parameters * size_of(DType::float32);
    }
    for (const Range& range : reduced) {
      unreduced -= range.bytes();
    }
    EXPECT_EQ(unreduced, 0) << name;
  }
}

}  // namespace
}  // namespace millrace::planning
