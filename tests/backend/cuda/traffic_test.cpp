// The kernels' grids, and their bytes as the simulated GPU counts them, against
// docs/internals/kernels.md.

#include "backend/cuda/simulated.hpp"

namespace millrace::cuda {
namespace {

using testing::ElementsAre;

struct TrafficCase {
  Precision precision;
  core::ImageShape shape;
  /// The allowance for per-channel values and partial sums, in passes over the tensor.
  double overhead;
  int norm_blocks;
};

class Traffic : public Simulated, public testing::WithParamInterface<TrafficCase> {
 protected:
  void SetUp() override {
    Simulated::SetUp();
    gpus_ = open_gpus({0});
    bench = std::make_unique<Bench>(*gpus_[0], core::OpsOptions{GetParam().precision});
  }

  void TearDown() override {
    bench.reset();
    gpus_.clear();
    Simulated::TearDown();
  }

  void* tensor() { return bench->zeros<std::byte>(tensor_bytes); }
  float* per_channel() { return bench->zeros(shape.channels); }

  core::Norm norm() {
    return {0.1F,          1e-5F,         tensor(),      per_channel(), per_channel(),
            per_channel(), per_channel(), per_channel(), per_channel()};
  }
  core::NormGradient norm_gradient() {
    return {tensor(),      per_channel(), per_channel(), per_channel(),
            per_channel(), tensor(),      per_channel(), per_channel()};
  }
  std::uint8_t* bytes() { return bench->zeros<std::uint8_t>(shape.elements()); }

  /// Checks the kernels' grids, and their passes over a tensor. Each counts a byte once.
  void expect_passes(double passes, const core::Primitive& primitive,
                     std::int64_t least_blocks = 132, std::int64_t most_blocks = 12 * 132) {
    bench->stream().synchronize();
    const simgpu::OperationId first = simgpu::next_operation();
    const simgpu::Counters before = simgpu::counters();
    bench->ops().run(primitive);
    bench->stream().synchronize();
    for (const simgpu::Operation& kernel : simgpu::operations(first)) {
      EXPECT_GE(kernel.blocks, least_blocks) << kernel.name;
      EXPECT_LE(kernel.blocks, most_blocks) << kernel.name;
    }
    const double counted = static_cast<double>((simgpu::counters() - before).kernel_footprint) /
                           static_cast<double>(tensor_bytes);
    EXPECT_GE(counted, passes);
    EXPECT_LE(counted, passes + GetParam().overhead);
  }

  /// A norm's grid is one wave even while NCCL holds 32 multiprocessors.
  void expect_norm_passes(double passes, const core::Primitive& primitive) {
    expect_passes(passes, primitive, GetParam().norm_blocks, 2 * (132 - 32));
  }

  const core::ImageShape shape = GetParam().shape;
  const std::int64_t element_bytes = size_of(core::activation_dtype(GetParam().precision));
  const std::int64_t tensor_bytes = shape.elements() * element_bytes;
  const core::NormShape norm_shape{
      shape.height * shape.width, shape.channels, {shape.rows, shape.rows}};
  const core::PoolShape pool{{1, shape.height, shape.width, shape.channels}, {3, 3, 2, 2, 1, 1}};
  /// The sizes of a pooled tensor and of its winners, in passes.
  const double pooled = static_cast<double>(pool.output().pixels()) / pool.input.pixels();
  const double winners = pooled / element_bytes;
  std::unique_ptr<Bench> bench;

 private:
  Gpus gpus_;
};

constexpr double kMask = 1.0 / 16;

TEST_P(Traffic, BatchNormReadsItsInputTwiceGoingForward) {
  core::BatchNormForward args{.shape = norm_shape,
                              .relu = true,
                              .norm = norm(),
                              .y = tensor(),
                              .variant = core::NormVariant::two_launches};
  expect_norm_passes(3, args);
  args.pool = pool;
  args.winners = bytes();
  expect_norm_passes(2 + pooled + winners, args);
  args.pool = {};
  args.mask = bytes();
  args.shortcut = norm();
  expect_norm_passes(5 + kMask, args);
  args.shortcut = {};
  args.residual = tensor();
  expect_norm_passes(4 + kMask, args);
  args.mode = Mode::evaluate;
  args.mask = nullptr;
  expect_norm_passes(3, args);
}

TEST_P(Traffic, BatchNormReadsEachOperandAtMostTwiceGoingBackward) {
  core::BatchNormBackward args{.shape = norm_shape,
                               .relu = true,
                               .dy = {tensor()},
                               .norm = norm_gradient(),
                               .variant = core::NormVariant::two_launches};
  expect_norm_passes(5, args);
  args.dy.second = tensor();
  args.pool = pool;
  args.winners = bytes();
  expect_norm_passes(3 + 2 * (2 * pooled + winners), args);
  args.pool = {};
  args.mask = bytes();
  args.shortcut = norm_gradient();
  expect_norm_passes(10 + 2 * kMask, args);
  args.shortcut = {};
  args.dresidual = tensor();
  expect_norm_passes(7 + kMask, args);
}

TEST_P(Traffic, StreamingKernelsTouchEachOperandOnce) {
  const core::Terms terms{tensor(), tensor()};
  void* y = tensor();
  expect_passes(3, core::Add{shape.elements(), terms, true, y});
  const core::PoolShape global{
      shape, {static_cast<int>(shape.height), static_cast<int>(shape.width), 1, 1, 0, 0}};
  if (shape.channels > 64) {
    expect_passes(1, core::AveragePoolForward{global, terms.first, y});
    expect_passes(1, core::AveragePoolBackward{global, terms, y});
  }
}

INSTANTIATE_TEST_SUITE_P(ResNet50AtEightRows, Traffic,
                         testing::Values(TrafficCase{Precision::bf16, {8, 112, 112, 64}, 0.1, 158},
                                         TrafficCase{Precision::bf16, {8, 7, 7, 2048}, 0.45, 64},
                                         TrafficCase{Precision::fp32, {8, 7, 7, 2048}, 0.2, 128}));

using LargeShapes = Simulated;

TEST_F(LargeShapes, BatchNormTakesMoreChannelsThanOneLaunchCovers) {
  constexpr std::int64_t kChannels = 32768 + 24;
  const Gpus gpus = open_gpus({0});
  Bench bench(*gpus[0], {Precision::bf16}, core::kMinimumWorkspace);
  constexpr std::uint16_t kOne = 0x3F80;
  constexpr std::uint16_t kFive = 0x40A0;
  std::vector<std::uint16_t> x(2 * kChannels, kOne);
  x.back() = kFive;
  const core::BatchNormForward args{.shape = {2, kChannels},
                                    .mode = Mode::recompute,
                                    .norm = {.epsilon = 12,
                                             .x = bench.upload(x),
                                             .scale = bench.zeros(kChannels),
                                             .shift = bench.zeros(kChannels),
                                             .mean = bench.zeros(kChannels),
                                             .inverse_deviation = bench.zeros(kChannels)},
                                    .y = bench.zeros(kChannels)};
  bench.ops().run(args);
  EXPECT_THAT(bench.download(args.norm.mean + kChannels - 2, 2), ElementsAre(1, 3));
  EXPECT_THAT(bench.download(args.norm.inverse_deviation + kChannels - 1, 1), ElementsAre(0.25F));
}

TEST_F(LargeShapes, BatchNormTakesMoreRunsThanOneLaunchCovers) {
  constexpr std::int64_t kChannels = 16384;  // Two runs fill a launch.
  constexpr std::int64_t kRows = 6;
  const Gpus gpus = open_gpus({0});
  Bench bench(*gpus[0], {}, core::kMinimumWorkspace);
  std::vector<float> x;
  for (int row = 0; row < kRows; ++row) {
    x.insert(x.end(), kChannels, static_cast<float>(row));
  }
  const core::BatchNormForward args{.shape = {1, kChannels, {kRows, 2}},
                                    .norm = {.momentum = 0.5F,
                                             .epsilon = 1,
                                             .x = bench.upload(x),
                                             .scale = bench.zeros(kChannels),
                                             .shift = bench.zeros(kChannels),
                                             .running_mean = bench.zeros(kChannels),
                                             .running_variance = bench.zeros(kChannels),
                                             .mean = bench.zeros(3 * kChannels),
                                             .inverse_deviation = bench.zeros(3 * kChannels)},
                                    .y = bench.zeros(kRows * kChannels)};
  bench.ops().run(args);
  EXPECT_THAT(bench.download(args.norm.mean + 2 * kChannels - 1, 2), ElementsAre(2.5F, 4.5F));
  EXPECT_THAT(bench.download(args.norm.running_mean + kChannels - 1, 1),
              ElementsAre(0.5F / 8 + 2.5F / 4 + 4.5F / 2));
}

TEST_F(LargeShapes, ALossTakesMoreRowsThanAGridHolds) {
  constexpr std::int64_t kRows = 66000;
  const Gpus gpus = open_gpus({0});
  Bench bench(*gpus[0], {}, core::kMinimumWorkspace);
  std::vector<float> targets(kRows, 1.0F);
  targets.back() = 3;
  const core::LossOperands args{.rows = kRows,
                                .positions = 1,
                                .outputs = 1,
                                .prediction = bench.zeros(kRows),
                                .targets = bench.upload(targets),
                                .scores = bench.zeros<RowScore>(kRows)};
  bench.ops().run(core::MeanSquaredError{args});
  const std::vector<RowScore> scores = bench.download(args.scores, kRows);
  EXPECT_EQ(scores.front().loss, 1);
  EXPECT_EQ(scores.back().loss, 9);
}

}  // namespace
}  // namespace millrace::cuda
