// Real runs on the CPU with one cause injected. Each delay is hundreds of times the model's own
// step, so a busy machine does not change which cause is the largest.

#include <chrono>
#include <thread>

#include <gmock/gmock.h>

#include <millrace/scaling.hpp>

#include "backend/faulty_device.hpp"
#include "support/support.hpp"

namespace millrace::test {
namespace {

/// Rows of one float. It sleeps over each row, or only over the first of all.
class SleepyRows : public Dataset {
 public:
  SleepyRows(std::int64_t rows, int every_row_ms, int first_row_ms = 0)
      : rows_(rows), every_row_ms_(every_row_ms), first_row_ms_(first_row_ms) {}

  [[nodiscard]] std::int64_t rows() const override { return rows_; }
  [[nodiscard]] std::vector<Field> fields() const override {
    return {{"x", DType::float32, {1}}, {"labels", DType::int64, {}}};
  }
  void read(const RowRequest& request,
            std::span<const std::span<std::byte>> destinations) const override {
    std::this_thread::sleep_for(
        std::chrono::milliseconds(every_row_ms_ + (request.row == 0 ? first_row_ms_ : 0)));
    for (const std::span<std::byte> bytes : destinations) {
      std::fill(bytes.begin(), bytes.end(), std::byte{0});
    }
  }

 private:
  std::int64_t rows_;
  int every_row_ms_;
  int first_row_ms_;
};

Scaling measure_with(const std::vector<Fault>& faults, const SleepyRows& rows = {64, 0},
                     const ScalingOptions& options = {.plan = {.batch = 1}, .steps = 5}) {
  Model model;
  model.cross_entropy(model.linear("fc", model.input("x", {1}), {.features = 2}),
                      model.labels("labels"));
  auto entries = open_devices(faults.size() == 1 ? "cpu:0" : "cpu:0,cpu:1").entries();
  for (std::size_t entry = 0; entry < entries.size(); ++entry) {
    entries[entry] = with_fault(entries[entry], faults[entry]);
  }
  return measure_scaling(model, Devices(entries), std::make_shared<SleepyRows>(rows), options);
}

void expect_first_cause(const Scaling& scaling, ScalingCause cause, const std::string& words) {
  ASSERT_FALSE(scaling.findings.empty());
  EXPECT_EQ(scaling.findings[0].cause, cause) << scaling.findings[0].text;
  EXPECT_THAT(scaling.findings[0].text, testing::HasSubstr(words));
  const ScalingRun& run = scaling.runs.back();
  EXPECT_NEAR(run.breakdown.total(), run.step_seconds.value, 1e-9);
}

TEST(Scaling, NamesASlowLoader) {
  expect_first_cause(measure_with({Fault::none, Fault::none}, {64, 100}), ScalingCause::data,
                     "lost to waiting for data");
}

TEST(Scaling, NamesASlowDevice) {
  expect_first_cause(measure_with({Fault::none, Fault::slow_kernel}), ScalingCause::slow_device,
                     "slow device: cpu:1");
}

TEST(Scaling, NamesASlowAllReduce) {
  expect_first_cause(measure_with({Fault::slow_sum, Fault::slow_sum}), ScalingCause::all_reduce,
                     "all-reduce");
}

TEST(Scaling, NamesAStallAtEachEpoch) {
  const Scaling scaling =
      measure_with({Fault::none}, {8, 0, 300},
                   {.plan = {.batch = 1}, .loader = {.shuffle = false}, .warmup = 1, .steps = 24});
  EXPECT_THAT(scaling.runs[0].epoch_starts, testing::ElementsAre(6, 14, 22));  // Steps 9, 17, 25.
  EXPECT_THAT(scaling.findings, testing::Contains(testing::Field(&ScalingFinding::cause,
                                                                 ScalingCause::epoch_boundaries)));
}

TEST(Scaling, CountsEveryStepOfALongRunOnce) {
  int calls = 0;
  const Scaling scaling = measure_with(
      {Fault::none}, {64, 0},
      {.plan = {.batch = 1}, .warmup = 2, .steps = 450, .on_step = [&](int) { ++calls; }});
  EXPECT_EQ(scaling.runs[0].step_times.size(), 450);
  EXPECT_EQ(calls, 2 + 450 + 3);  // One uncounted step starts each of three windows.
  EXPECT_EQ(scaling.runs[0].devices[0].readings.problem, "it is not a GPU");
  EXPECT_FALSE(scaling.runs[0].devices[0].readings.highest_celsius);
}

TEST(Scaling, RunsForAtLeastTheGivenTime) {
  const auto start = std::chrono::steady_clock::now();
  measure_with({Fault::none}, {64, 0}, {.plan = {.batch = 1}, .steps = 2, .seconds = 0.3});
  EXPECT_GE(std::chrono::steady_clock::now() - start, std::chrono::milliseconds(300));
}

TEST(Scaling, RefusesBeforeItTimesAnything) {
  const auto refuse = [](ScalingOptions options, std::int64_t rows = 64) {
    options.on_step = [](int) { ADD_FAILURE() << "a step was taken"; };
    return measure_with({Fault::none, Fault::none}, {rows, 0}, options);
  };
  EXPECT_ERROR(refuse({.replica_counts = {3}}), InvalidArgument, "3 replicas", "1 to 2");
  EXPECT_ERROR(refuse({.replica_counts = {0}}), InvalidArgument, "0 replicas");
  EXPECT_ERROR(refuse({.steps = 1}), InvalidArgument, "2 steps");
  EXPECT_ERROR(refuse({.seconds = -1}), InvalidArgument, "-1 seconds");
  EXPECT_ERROR(refuse({}, 63), DataError, "63 rows", "2 replicas");
}

}  // namespace
}  // namespace millrace::test
