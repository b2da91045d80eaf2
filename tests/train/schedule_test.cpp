// Whatever the schedule, the weights are those of one device.

#include <algorithm>

#include "train/schedules.hpp"

namespace millrace::test {
namespace {

constexpr std::array kScheduleFiles{"lowered.csv", "overlapped_v.csv", "uneven.csv"};

PlanOptions from_file(const std::string& name) {
  return {.schedule = name,
          .custom_schedule = read_schedule(MILLRACE_TESTS_DIR "/plan/schedules/" + name)};
}

/// Batch norm's running statistics follow the order of the forward passes, so they are left out.
void expect_unpipelined_parameters(int seed, int replicas) {
  const Model model = random_dag(seed);
  const Schedule schedule = random_schedule(1 + seed % 3, seed);
  Recipe run{{.replicas = replicas,
              .batch = 3 * replicas * schedule.micro_batches + 1,
              .micro_batches = schedule.micro_batches,
              .bucket_bytes = 600},
             Sgd{.lr = 0.1},
             {},
             1};
  const auto parameters = [&] {
    TensorMap weights = train(model, run);
    std::erase_if(weights, [](const auto& entry) {
      return entry.first.find(".running_") != std::string::npos;
    });
    // One vector, since a bias before batch norm moves by nothing but rounding errors.
    std::vector<float> values;
    for (const auto& entry : weights) {
      if (entry.second.dtype() == DType::float32) {
        const auto part = entry.second.values<float>();
        values.insert(values.end(), part.begin(), part.end());
      }
    }
    return values;
  };
  const std::vector<float> expected = parameters();
  run.plan.custom_schedule = schedule;
  run.plan.split_before = random_cuts(model, schedule.stages - 1, seed);
  run.plan.recompute = seed % 2 == 1;
  EXPECT_LT(relative_error(parameters(), expected), 1e-6) << "seed " << seed;
}

TEST_F(Training, EveryBuiltInScheduleGivesTheBitsOfOneDevice) {
  for (const std::string& name : schedule_names()) {
    expect_unpipelined_bits(small_resnet(), {.stages = 3, .micro_batches = 7, .schedule = name});
  }
  expect_unpipelined_bits(
      small_resnet(), {.stages = 2, .micro_batches = 1, .schedule = "interleaved", .chunks = 5});
  expect_unpipelined_bits(unet(), {.stages = 1, .micro_batches = 3, .schedule = "zb-v"});
}

TEST_F(Training, EveryScheduleFileGivesTheBitsOfOneDevice) {
  for (const char* name : kScheduleFiles) {
    expect_unpipelined_bits(small_resnet(), from_file(name));
  }
}

TEST_F(Replicas, EveryScheduleReducesCompleteGradients) {
  std::vector<PlanOptions> requests{from_file("overlapped_v.csv"), from_file("uneven.csv")};
  for (const std::string& name : schedule_names()) {
    requests.push_back({.stages = 2, .micro_batches = 4, .schedule = name});
  }
  for (PlanOptions& request : requests) {
    request.replicas = 2;
    request.bucket_bytes = 1;
    expect_unpipelined_bits(chain(6), request);
  }
}

TEST_F(Replicas, ThoseWithUnequalNumbersOfMicroBatchesRunEverySchedule) {
  Recipe run{{.replicas = 2, .batch = 13, .micro_batch_size = 2}};
  const TensorMap expected = train(chain(6), run);
  run.plan.stages = 2;
  for (const std::string& name : schedule_names()) {
    run.plan.schedule = name;
    EXPECT_TRUE(same_bits(train(chain(6), run), expected)) << name;
  }
}

TEST_F(Training, RandomSchedulesAgreeWithOneDeviceToRounding) {
  for (int seed = 0; seed < (std::string(kDeviceKind) == "cpu" ? 100 : 12); ++seed) {
    expect_unpipelined_parameters(seed, 1);
  }
}

TEST_F(Replicas, RandomSchedulesAgreeWithNoPipelineToRounding) {
  for (int seed = 0; seed < (std::string(kDeviceKind) == "cpu" ? 30 : 6); ++seed) {
    expect_unpipelined_parameters(1000 + seed, 2);
  }
}

}  // namespace
}  // namespace millrace::test
