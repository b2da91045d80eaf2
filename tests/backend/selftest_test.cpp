// That the self-test, and the checks that it shares with the suite, notice what is wrong.

#include <millrace/selftest.hpp>

#include <cmath>

#include <gmock/gmock.h>

#include "backend/faulty_device.hpp"
#include "backend/suite.hpp"
#include "support/support.hpp"

namespace millrace::test {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

std::vector<std::string> failures_of(const std::vector<SelftestRow>& rows) {
  std::vector<std::string> failures;
  for (const SelftestRow& row : rows) {
    EXPECT_EQ(row.passed(), row.error <= row.tolerance) << row.check;
    if (!row.passed()) {
      failures.push_back(row.check + " on " + row.device + ": " + row.failure);
    }
  }
  return failures;
}

std::vector<std::string> failures_with(const std::vector<Fault>& faults) {
  DeviceList devices = open_first(faults.size());
  for (std::size_t i = 0; i < faults.size(); ++i) {
    devices[i] = with_fault(devices[i], faults[i]);
  }
  return failures_of(selftest(Devices(devices)));
}

TEST(Selftest, PassesSoundDevicesAndChecksEachOnce) {
  std::vector<std::string> seen;
  const auto on_row = [&](const SelftestRow& row) { seen.push_back(row.check + " " + row.device); };
  const std::vector<SelftestRow> rows =
      selftest(open_devices("cpu:0,cpu:1,cpu:0", {.threads = 2}), {on_row});
  EXPECT_THAT(failures_of(rows), IsEmpty());
  EXPECT_EQ(rows.size(), 2 * checks::primitives().size() + 3);
  EXPECT_EQ(seen.size(), rows.size());
  EXPECT_THAT(seen, testing::IsSupersetOf({"conv_weight_gradient cpu:1", "update cpu:0",
                                           "peer_copy cpu:1>cpu:0", "all_reduce cpu:0,cpu:1"}));
}

TEST(Selftest, NamesEachFaultyPrimitiveAndNoOther) {
  EXPECT_THAT(
      failures_with({Fault::none, Fault::wrong_epsilon, Fault::overrun, Fault::missed_tail}),
      ElementsAre(StartsWith("batch_norm_forward on cpu:1: 1031x64"),
                  StartsWith("fused_norm_forward on cpu:1"),
                  StartsWith("add on cpu:2: 70003 elements, two terms, ReLU: the call "
                             "wrote outside 'result'"),
                  StartsWith("relu_backward on cpu:3")));
}

TEST(Selftest, NamesAFaultyLinkAndCollective) {
  EXPECT_THAT(failures_with({Fault::short_sum, Fault::broken_link}),
              ElementsAre("peer_copy on cpu:1>cpu:0: the link is down",
                          "all_reduce on cpu:0,cpu:1: cpu:0 and cpu:1 got different sums"));
}

TEST(Selftest, ADeviceThatCannotStartFailsEveryRow) {
  const std::vector<std::string> failures = failures_with({Fault::no_ops});
  EXPECT_EQ(failures.size(), checks::primitives().size());
  EXPECT_THAT(failures, Contains(HasSubstr("the library did not load")));
}

TEST(Selftest, RefusesAnEmptyListAndEndsWhenTheCallbackThrows) {
  EXPECT_ERROR(selftest(Devices({})), InvalidArgument, "no device");
  const auto stop = [](const SelftestRow&) { throw DataError("enough"); };
  EXPECT_ERROR(selftest(open_devices("cpu"), {stop}), DataError, "enough");
}

TEST(Rig, NoticesAChangedInputAndAWriteBeforeABuffer) {
  const DeviceList devices = open_first(1);
  checks::Runner runner(*devices[0], Precision::fp32);
  checks::Call call = checks::make_call(checks::SumCase{64}, Precision::fp32);
  call.launch = [](core::Ops& ops, const checks::Addresses& at) {
    ops.run(core::Add{64, {at("result")}, false, at("term1")});
  };
  EXPECT_ERROR(runner.run(call), DeviceError, "changed its input 'term1'");
  call.launch = [](core::Ops& ops, const checks::Addresses& at) {
    ops.run(core::Add{64, at.terms(), false, static_cast<float*>(at("result")) - 64});
  };
  EXPECT_ERROR(runner.run(call), DeviceError, "wrote before 'result'");
}

TEST(ErrorBeyondRounding, ForgivesOnlyTheNearestBfloat16) {
  const auto error = [](DType dtype, double out, double reference) {
    return checks::error_beyond_rounding({checks::Role::output, dtype, {out}}, {reference});
  };
  // From 256 to 512 the format holds the even integers.
  EXPECT_EQ(error(DType::bfloat16, 258, 257.1), 0);
  EXPECT_DOUBLE_EQ(error(DType::bfloat16, 256, 257.5), 0.5 / 257.5);
  EXPECT_DOUBLE_EQ(error(DType::float32, 258, 257), 1.0 / 257);
  EXPECT_TRUE(std::isinf(error(DType::bfloat16, NAN, 1)));
  EXPECT_TRUE(std::isinf(error(DType::int32, 1000001, 1000000)));
}

}  // namespace
}  // namespace millrace::test
