// The microbenchmarks must not time a wrong result.

#include "bench/suite.hpp"

#include <cmath>

#include <gmock/gmock.h>

#include "backend/faulty_device.hpp"
#include "backend/reference.hpp"
#include "bench/primitive.hpp"
#include "support/support.hpp"

namespace millrace::test {
namespace {

int run_with(Fault fault, std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), {"device_bench", "--tiny", "--devices=cpu:0,cpu:1"});
  std::vector<char*> argv;
  argv.reserve(arguments.size());
  for (std::string& argument : arguments) {
    argv.push_back(argument.data());
  }
  const auto wrap = [fault](std::shared_ptr<core::Device> device) {
    return with_fault(std::move(device), fault);
  };
  return bench::run_suite(static_cast<int>(argv.size()), argv.data(), {.wrap = wrap});
}

// Google Benchmark keeps its flags in globals, so each run has a process of its own.
void expect_run(Fault fault, const std::string& argument, int status, const char* message) {
  EXPECT_EXIT(std::exit(run_with(fault, {argument})), testing::ExitedWithCode(status), message);
}

TEST(MicrobenchmarkDeathTest, AWrongResultFailsTheRun) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const std::pair<Fault, std::string> faults[] = {{Fault::wrong_epsilon, "batch_norm_relu/"},
                                                  {Fault::missed_tail, "/relu_backward"},
                                                  {Fault::short_sum, "all_reduce"}};
  for (const auto& [fault, name] : faults) {
    expect_run(Fault::none, "--benchmark_filter=" + name, 0, "");
    expect_run(fault, "--benchmark_filter=" + name, 1, "the result is wrong");
  }
}

TEST(MicrobenchmarkDeathTest, TheUsersOwnShapesAreCheckedAndTimed) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  for (const char* shape : {"--conv=2,9,8,6,4,3,2,2", "--linear=3,7,5", "--norm=2,5,6,7"}) {
    expect_run(Fault::none, shape, 0, "");
  }
  expect_run(Fault::wrong_epsilon, "--norm=2,5,6,7", 1, "2x5x6x7: the result is wrong");
}

TEST(MicrobenchmarkDeathTest, AWrongRequestIsRefused) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  expect_run(Fault::none, "--rows=0", 2, "from 1 to 4096");
  expect_run(Fault::none, "--precision=bf16", 2, "no precision 'bf16'");
  expect_run(Fault::none, "--conv=2,8,8,6,4,3,1,4", 2, "4 groups do not divide");
  expect_run(Fault::none, "--norm=2,8", 2, "wrong number of sizes");
  expect_run(Fault::none, "--fast", 2, "--help lists");
  expect_run(Fault::none, "--benchmark_filter=nothing", 2, "nothing matches");
}

TEST(Microbenchmark, TheCheckOfAProductSeesAnyOneWrongElement) {
  using core::PassKind;
  for (const PassKind pass :
       {PassKind::forward, PassKind::input_gradient, PassKind::weight_gradient}) {
    const checks::Case entries[] = {checks::ConvCase{{{2, 4, 3, 3}, 5, {3, 2, 2, 1, 1, 0}}, pass},
                                    checks::LinearCase{{3, 7, 4}, pass}};
    for (const checks::Case& entry : entries) {
      const checks::Call call = checks::make_call(entry, Precision::fp32);
      checks::Buffers outputs;
      checks::Values& result = outputs["result"].values = reference(entry, call).at("result");
      bench::check_outputs(entry, call, outputs);
      for (double& value : result) {
        value += 0.001;
        EXPECT_ERROR(bench::check_outputs(entry, call, outputs), DeviceError, "result is wrong");
        value -= 0.001;
      }
      for (const double wrong : {NAN, INFINITY}) {
        result.back() = wrong;
        EXPECT_ERROR(bench::check_outputs(entry, call, outputs), DeviceError, "result is wrong");
      }
    }
  }
}

TEST(Microbenchmark, TheRateIsTakenAtTheMedianTime) {
  EXPECT_EQ((bench::Measurement{{9, 1, 2}, bench::Unit::bytes, 10}.rate()), 5);
  // 2 x 4 x 4 outputs of 5 channels, each a sum of 3 x 3 x 3 products.
  EXPECT_EQ(bench::product_flops(checks::ConvCase{{{2, 8, 8, 3}, 5, {3, 3, 2, 2, 1, 1}}}), 8640);
}

}  // namespace
}  // namespace millrace::test
