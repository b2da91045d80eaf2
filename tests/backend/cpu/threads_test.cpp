// The backends' common suite checks values. These check that sharing a kernel among threads does
// not change them, at sizes where it is shared.

#include <atomic>

#include "backend/cpu/kernel_rig.hpp"
#include "support/support.hpp"

namespace millrace::cpu {
namespace {

/// Named outputs, which start poisoned or, if a kernel adds to them, at zero.
class Outputs {
 public:
  float* make(const std::string& name, std::int64_t count, float initial = NAN) {
    const auto values = (tensors[name] = Tensor(DType::float32, {count})).values<float>();
    std::fill(values.begin(), values.end(), initial);
    return values.data();
  }

  TensorMap tensors;
};

/// Returns the outputs of one thread, after comparing those of several teams with them.
TensorMap expect_any_team_agrees(double tolerance,
                                 const std::function<void(const Context&, Outputs&)>& kernels) {
  const auto run = [&](int threads) {
    KernelRig rig(threads);
    Outputs outputs;
    kernels(rig.context(), outputs);
    EXPECT_TRUE(rig.stayed_in_scratch());
    return outputs.tensors;
  };
  TensorMap alone = run(1);
  for (const int threads : {2, 7}) {
    const TensorMap shared = run(threads);
    EXPECT_TRUE(test::all_close(shared, alone, tolerance)) << threads << " threads";
    EXPECT_TRUE(test::same_bits(run(threads), shared)) << threads << " threads";
  }
  return alone;
}

TEST(CpuThreads, ATeamRunsEachPartOnce) {
  std::atomic<int> prepared = 0;
  std::vector<int> calls(4);
  {
    Team team(4, [&] { ++prepared; });
    for (int job = 0; job < 400; ++job) {
      team.run(job % 4 + 1, [&](int part) { ++calls[part]; });
    }
  }
  EXPECT_EQ(calls, (std::vector{400, 300, 200, 100}));
  EXPECT_EQ(prepared, 3);
}

TEST(CpuThreads, BatchNormAgreesToRounding) {
  for (const std::int64_t channels : {3, 100, 1500}) {
    const std::int64_t positions = 130'000 / channels;
    const std::int64_t count = positions * channels;
    const auto x = random_floats(count, 1);
    const auto dy = random_floats(count, 2);
    const auto scale = random_floats(channels, 3);
    expect_any_team_agrees(1e-6, [&](const Context& context, Outputs& out) {
      const core::Norm norm{.momentum = 0.1F,
                            .epsilon = 1e-5F,
                            .x = x.data(),
                            .scale = scale.data(),
                            .shift = scale.data(),
                            .running_mean = out.make("running mean", channels, 1),
                            .running_variance = out.make("variance", channels, 1),
                            .mean = out.make("mean", channels),
                            .inverse_deviation = out.make("inverse", channels)};
      run(context, core::BatchNormForward{
                       .shape = {positions, channels}, .norm = norm, .y = out.make("y", count)});
      run(context, core::BatchNormBackward{.shape = {positions, channels},
                                           .dy = {dy.data(), x.data()},
                                           .norm = {.x = x.data(),
                                                    .scale = scale.data(),
                                                    .shift = scale.data(),
                                                    .mean = norm.mean,
                                                    .inverse_deviation = norm.inverse_deviation,
                                                    .dx = out.make("dx", count),
                                                    .dscale = out.make("dscale", channels, 0),
                                                    .dshift = out.make("dshift", channels, 0)}});
      out.tensors.erase("mean");  // Nearly zero, so its relative error says nothing.
    });
  }
}

TEST(CpuThreads, BatchNormSurvivesAnOutlierAmongItsSamples) {
  constexpr std::int64_t kPositions = 1'400'000;
  std::vector<float> x(kPositions, 1);
  x[kPositions / 2] = 1e6F + 1;
  const float one = 1;
  const TensorMap outputs = expect_any_team_agrees(1e-6, [&](const Context& context, Outputs& out) {
    run(context, core::BatchNormForward{.shape = {kPositions, 1},
                                        .mode = Mode::recompute,
                                        .norm = {.x = x.data(),
                                                 .scale = &one,
                                                 .shift = &one,
                                                 .mean = out.make("mean", 1),
                                                 .inverse_deviation = out.make("inverse", 1)},
                                        .y = std::vector<float>(kPositions).data()});
  });
  const double deviation = 1e6 * std::sqrt(kPositions - 1.0) / kPositions;
  EXPECT_NEAR(outputs.at("inverse").values<float>()[0] * deviation, 1, 1e-6);
}

TEST(CpuThreads, KernelsWithoutSharedSumsAgreeExactly) {
  const core::PoolShape pool{{3, 37, 41, 23}, {3, 3, 2, 2, 1, 1}};
  const std::int64_t count = pool.input.elements();
  const std::int64_t pooled = pool.output().elements();
  const auto x = random_floats(4 * count, 1);
  const core::RandomKey key{5, 6};
  std::vector<std::uint8_t> bytes(count);
  expect_any_team_agrees(0, [&](const Context& context, Outputs& out) {
    run(context, core::MaxPoolForward{pool, x.data(), out.make("max", pooled), bytes.data()});
    run(context, core::MaxPoolBackward{pool, {x.data()}, bytes.data(), out.make("dmax", count)});
    run(context, core::AveragePoolForward{pool, x.data(), out.make("average", pooled)});
    run(context, core::AveragePoolBackward{pool, {x.data()}, out.make("daverage", count)});
    run(context, core::UpsampleForward{{pool.input, 2, 2}, x.data(), out.make("up", 4 * count)});
    run(context, core::UpsampleBackward{{pool.input, 2, 2}, x.data(), out.make("dup", count)});
    run(context, core::Transpose{3, count / 3 / 23, 23, x.data(), out.make("transpose", count)});
    run(context, core::Add{count, {x.data(), x.data() + count}, true, out.make("add", count)});
    run(context, core::AddBias{count / 23, 23, x.data(), out.make("bias", count, 1)});
    run(context, core::DropoutForward{3, count / 3, 0.5F, 1, &key, x.data(),
                                      out.make("drop", count), bytes.data()});
  });
}

}  // namespace
}  // namespace millrace::cpu
