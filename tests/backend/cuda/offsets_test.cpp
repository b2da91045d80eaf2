// Kernels on tensors of more than 2^32 elements, where an offset that is held in 32 bits goes
// wrong. Threads stride over the whole tensor, so the first block alone meets such offsets.

#include "backend/cuda/simulated.hpp"

namespace millrace::cuda {
namespace {

class HugeTensors : public Simulated {
 protected:
  static constexpr core::ImageShape kImages{4200, 128, 128, 64};
  static constexpr std::int64_t kElements = kImages.elements();
  static_assert(kElements > (std::int64_t{1} << 32) / 100 * 102);

  /// Runs `call` on three such tensors. Each kernel that touches one must get past element 2^32.
  void expect_whole_reach(const char* name,
                          const std::function<void(Bench&, void*, void*, void*)>& call) {
    SCOPED_TRACE(name);
    simgpu::reset({.devices = 1, .execution = simgpu::Execution::first_block});
    const Gpus gpus = open_gpus({0});
    Bench bench(*gpus[0], {Precision::bf16});
    const std::array tensors{bench.zeros<std::uint16_t>(kElements),
                             bench.zeros<std::uint16_t>(kElements),
                             bench.zeros<std::uint16_t>(kElements)};
    call(bench, tensors[0], tensors[1], tensors[2]);
    bench.stream().synchronize();
    int reaches = 0;
    for (const simgpu::Operation& kernel : simgpu::operations()) {
      for (const void* end : kernel.furthest) {
        for (const std::uint16_t* tensor : tensors) {
          const std::int64_t reach = static_cast<const std::uint16_t*>(end) - tensor;
          // Finishing a norm's statistics reads its first row alone.
          if (reach > kImages.channels && reach <= kElements) {
            EXPECT_GT(reach, std::int64_t{1} << 32) << kernel.name;
            ++reaches;
          }
        }
      }
    }
    EXPECT_GT(reaches, 0);
  }
};

TEST_F(HugeTensors, NormsAndBiasesReachTheirEnds) {
  const core::NormShape shape{128 * 128, 64, {kImages.rows, kImages.rows}};
  const core::PoolShape pool{{1, 128, 128, 64}, {}};
  for (const bool pools : {false, true}) {
    expect_whole_reach("batch_norm_forward", [&](Bench& bench, void* x, void* residual, void* y) {
      const auto vector = [&] { return bench.zeros(64); };
      auto* bytes = bench.zeros<std::uint8_t>(kElements);
      bench.ops().run(core::BatchNormForward{
          .shape = shape,
          .relu = true,
          .norm = {0.1F, 1e-5F, x, vector(), vector(), vector(), vector(), vector(), vector()},
          .residual = pools ? nullptr : residual,
          .pool = pools ? pool : core::PoolShape{},
          .y = y,
          .mask = bytes,
          .winners = bytes});
    });
    expect_whole_reach("batch_norm_backward", [&](Bench& bench, void* x, void* dy, void* dx) {
      const auto vector = [&] { return bench.zeros(64); };
      bench.ops().run(core::BatchNormBackward{
          .shape = shape,
          .relu = true,
          .dy = {dy},
          .norm = {x, vector(), vector(), vector(), vector(), dx, vector(), vector()},
          .pool = pools ? pool : core::PoolShape{},
          .winners = bench.zeros<std::uint8_t>(kElements)});
    });
  }
  expect_whole_reach("biases", [](Bench& bench, void* y, void* dy, void* /*unused*/) {
    bench.ops().run(core::AddBias{kImages.pixels(), 64, bench.zeros(64), y});
    bench.ops().run(core::BiasGradient{kImages.pixels(), 64, dy, bench.zeros(64)});
  });
}

TEST_F(HugeTensors, ElementwiseKernelsReachTheirEnds) {
  expect_whole_reach("sums", [](Bench& bench, void* a, void* b, void* c) {
    bench.ops().run(core::Add{kElements, {a, b}, true, c});
    bench.ops().run(core::ReluBackward{kElements, {a}, b, c});
  });
  expect_whole_reach("dropout", [](Bench& bench, void* x, void* y, void* /*unused*/) {
    auto* mask = bench.zeros<std::uint8_t>(kElements);
    bench.ops().run(core::DropoutForward{kImages.pixels(), 64, 0.5F, 0,
                                         bench.zeros<core::RandomKey>(1), x, y, mask});
    bench.ops().run(core::DropoutBackward{kElements, 0.5F, x, mask, y});
  });
  expect_whole_reach(
      "convert_input", [](Bench& bench, void* y, void* /*unused*/, void* /*unused*/) {
        bench.ops().run(core::InputConversion{.positions = kElements / 8,
                                              .channels = 1,
                                              .padded_channels = 8,
                                              .dtype = DType::uint8,
                                              .x = bench.zeros<std::uint8_t>(kElements / 8),
                                              .y = y});
      });
}

TEST_F(HugeTensors, KernelsThatMovePixelsReachTheirEnds) {
  expect_whole_reach("pooling", [](Bench& bench, void* x, void* y, void* /*unused*/) {
    const core::PoolShape shape{kImages, {}};
    auto* winners = bench.zeros<std::uint8_t>(kElements);
    bench.ops().run(core::MaxPoolForward{shape, x, y, winners});
    bench.ops().run(core::MaxPoolBackward{shape, {y}, winners, x});
    bench.ops().run(core::AveragePoolForward{shape, x, y});
    bench.ops().run(core::AveragePoolBackward{shape, {y}, x});
  });
  expect_whole_reach("copies", [](Bench& bench, void* x, void* y, void* /*unused*/) {
    bench.ops().run(core::UpsampleForward{{kImages}, x, y});
    bench.ops().run(core::UpsampleBackward{{kImages}, y, x});
    bench.ops().run(core::ColumnCopy{kImages.pixels(), 64, x, 64, 0, y, 64, 0});
    bench.ops().run(core::Transpose{kElements / 1024, 32, 32, x, y});
  });
}

}  // namespace
}  // namespace millrace::cuda
