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

  /// Checks the passes over a tensor that the kernels make, and that each of them that does fills
  /// the GPU with a bounded grid.
  void expect_passes(double reads, double writes, const std::function<void(core::Ops&)>& enqueue) {
    const simgpu::OperationId first = simgpu::next_operation();
    enqueue(bench->ops());
    bench->stream().synchronize();
    double read = 0;
    double written = 0;
    for (const simgpu::Operation& kernel : simgpu::operations(first)) {
      read += static_cast<double>(kernel.bytes_read) / static_cast<double>(tensor_bytes);
      written += static_cast<double>(kernel.bytes_written) / static_cast<double>(tensor_bytes);
      if (kernel.bytes_read + kernel.bytes_written >= tensor_bytes) {
        EXPECT_GE(kernel.blocks, 132) << kernel.name;
        EXPECT_LE(kernel.blocks, 12 * 132) << kernel.name;
      }
    }
    EXPECT_GE(read, reads);
    EXPECT_GE(written, writes);
    EXPECT_LE(read + written, reads + writes + GetParam().overhead);
  }

  const core::ImageShape shape = GetParam().shape;
  const std::int64_t element_bytes = size_of(core::activation_dtype(GetParam().precision));
  const std::int64_t tensor_bytes = shape.elements() * element_bytes;
  std::unique_ptr<Bench> bench;

 private:
  Gpus gpus_;
};

TEST_P(Traffic, BatchNormReadsItsInputTwiceGoingForward) {
  core::BatchNormForward args{.shape = {shape.pixels(), shape.channels},
                              .relu = true,
                              .epsilon = 1e-5F,
                              .x = tensor(),
                              .scale = per_channel(),
                              .shift = per_channel(),
                              .running_mean = per_channel(),
                              .running_variance = per_channel(),
                              .mean = per_channel(),
                              .inverse_deviation = per_channel(),
                              .y = tensor()};
  const auto forward = [&](core::Ops& ops) { ops.run(args); };
  expect_passes(2, 1, forward);
  args.residual = tensor();
  expect_passes(3, 1, forward);
  args.mode = Mode::evaluate;
  expect_passes(2, 1, forward);
}

TEST_P(Traffic, BatchNormReadsEachOperandAtMostTwiceGoingBackward) {
  core::BatchNormBackward args{.shape = {shape.pixels(), shape.channels},
                               .relu = true,
                               .dy = {tensor()},
                               .x = tensor(),
                               .scale = per_channel(),
                               .shift = per_channel(),
                               .mean = per_channel(),
                               .inverse_deviation = per_channel(),
                               .dx = tensor(),
                               .dscale = per_channel(),
                               .dshift = per_channel()};
  const auto backward = [&](core::Ops& ops) { ops.run(args); };
  expect_passes(4, 1, backward);
  args.dy.second = tensor();
  args.y = tensor();
  args.dresidual = tensor();
  expect_passes(6, 2, backward);
}

TEST_P(Traffic, StreamingKernelsTouchEachOperandOnce) {
  const core::Terms terms{tensor(), tensor()};
  void* y = tensor();
  expect_passes(2, 1, [&](core::Ops& ops) {
    ops.run(core::Add{shape.elements(), terms, true, y});
  });
  const core::PoolShape global{
      shape, {static_cast<int>(shape.height), static_cast<int>(shape.width), 1, 1, 0, 0}};
  if (shape.channels > 64) {
    expect_passes(1, 0, [&](core::Ops& ops) {
      ops.run(core::AveragePoolForward{global, terms.first, y});
    });
    expect_passes(0, 1, [&](core::Ops& ops) {
      ops.run(core::AveragePoolBackward{global, terms, y});
    });
  }
}

INSTANTIATE_TEST_SUITE_P(ResNet50AtEightRows, Traffic,
                         testing::Values(TrafficCase{Precision::bf16, {8, 112, 112, 64}, 0.1},
                                         TrafficCase{Precision::bf16, {8, 7, 7, 2048}, 0.45},
                                         TrafficCase{Precision::fp32, {8, 7, 7, 2048}, 0.2}));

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
                                    .epsilon = 12,
                                    .x = bench.upload(x),
                                    .scale = bench.zeros(kChannels),
                                    .shift = bench.zeros(kChannels),
                                    .mean = bench.zeros(kChannels),
                                    .inverse_deviation = bench.zeros(kChannels),
                                    .y = bench.zeros(kChannels)};
  bench.ops().run(args);
  EXPECT_THAT(bench.download(args.mean + kChannels - 2, 2), ElementsAre(1, 3));
  EXPECT_THAT(bench.download(args.inverse_deviation + kChannels - 1, 1), ElementsAre(0.25F));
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
                                    .momentum = 0.5F,
                                    .epsilon = 1,
                                    .x = bench.upload(x),
                                    .scale = bench.zeros(kChannels),
                                    .shift = bench.zeros(kChannels),
                                    .running_mean = bench.zeros(kChannels),
                                    .running_variance = bench.zeros(kChannels),
                                    .mean = bench.zeros(3 * kChannels),
                                    .inverse_deviation = bench.zeros(3 * kChannels),
                                    .y = bench.zeros(kRows * kChannels)};
  bench.ops().run(args);
  EXPECT_THAT(bench.download(args.mean + 2 * kChannels - 1, 2), ElementsAre(2.5F, 4.5F));
  EXPECT_THAT(bench.download(args.running_mean + kChannels - 1, 1),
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
