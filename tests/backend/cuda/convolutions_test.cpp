// Convolutions whose first choice of engine does not fit, does not load or does not run.

#include <algorithm>
#include <numeric>

#include <algorithm>
#include <random>

#include "backend/cuda/conv_plans.hpp"
#include "backend/cuda/simulated.hpp"

namespace millrace::cuda {
namespace {

using core::PassKind;

std::int64_t convolutions_since(simgpu::OperationId first) {
  const std::vector<simgpu::Operation> operations = simgpu::operations(first);
  return std::count_if(operations.begin(), operations.end(), [](const auto& operation) {
    return operation.kind == simgpu::Kind::convolution;
  });
}

/// A tensor in which every element of row r is r + 1.
std::vector<float> numbered_rows(const core::ImageShape& shape) {
  std::vector<float> values;
  for (std::int64_t row = 0; row < shape.rows; ++row) {
    values.insert(values.end(), shape.elements() / shape.rows, static_cast<float>(row + 1));
  }
  return values;
}

using ConvolutionPieces = Simulated;

TEST_F(ConvolutionPieces, TheTf32StemKeepsItsTensorCoresAtBatch256) {
  const Gpus gpus = open_gpus({0});
  ConvPlans& plans = CudaDevice::of(*gpus[0]).conv_plans();
  for (const PassKind pass : {PassKind::forward, PassKind::weight_gradient}) {
    ConvProblem problem{
        {{256, 224, 224, 8}, 64, {7, 7, 2, 2, 3, 3}}, pass, Precision::tf32, 256 << 20};
    problem.shape.input.rows = plans.rows_at_once(problem);
    EXPECT_GE(problem.shape.input.rows, 32);
    EXPECT_LE(plans.favourite(problem).workspace_bytes, problem.workspace_bytes);
    EXPECT_THAT(plans.favourite(problem).notes,
                testing::Contains(CUDNN_NUMERICAL_NOTE_TENSOR_CORE));
  }
}

TEST_F(ConvolutionPieces, RowsStayTogetherIfTheyFitOrWouldNotFillTheGpu) {
  const Gpus gpus = open_gpus({0});
  ConvPlans& plans = CudaDevice::of(*gpus[0]).conv_plans();
  const core::ConvShape stem{{256, 224, 224, 8}, 64, {7, 7, 2, 2, 3, 3}};
  EXPECT_EQ(plans.rows_at_once({stem, PassKind::weight_gradient, Precision::bf16, 256 << 20}), 256);
  EXPECT_EQ(plans.rows_at_once({stem, PassKind::weight_gradient, Precision::tf32, 1 << 20}), 256);
  const core::ConvShape last{{256, 7, 7, 512}, 2048, {}};
  EXPECT_EQ(plans.rows_at_once({last, PassKind::forward, Precision::fp32, 64 << 20}), 256);
}

TEST_F(ConvolutionPieces, UnevenPiecesCoverEveryRowOnce) {
  const Gpus gpus = open_gpus({0});
  Bench bench(*gpus[0], {Precision::tf32}, 4 << 20);
  const core::ConvShape shape{{20, 64, 64, 4}, 16, {3, 3, 1, 1, 1, 1}};
  bench.ops().prepare_conv(shape, PassKind::input_gradient);
  bench.ops().prepare_conv(shape, PassKind::weight_gradient);
  const float* dy = bench.upload(numbered_rows(shape.output()));
  const float* x = bench.upload(numbered_rows(shape.input));
  const float* w = bench.upload(std::vector(shape.weight_elements(), 1.0F));
  float* dx = bench.zeros(shape.input.elements());
  float* dw = bench.zeros(shape.weight_elements());

  simgpu::OperationId first = simgpu::next_operation();
  bench.ops().run(core::Convolution{shape, core::PassKind::input_gradient, dy, w, dx});
  EXPECT_GT(convolutions_since(first), 1);
  const std::vector<float> input_gradient = bench.download(dx, shape.input.elements());
  for (std::int64_t row = 0; row < 20; ++row) {
    // A row's first and last pixels are corners, which four windows hold.
    EXPECT_EQ(input_gradient[row * 64 * 64 * 4], 4 * 16 * (row + 1));
    EXPECT_EQ(input_gradient[(row + 1) * 64 * 64 * 4 - 1], 4 * 16 * (row + 1));
  }

  first = simgpu::next_operation();
  bench.ops().run(core::Convolution{shape, core::PassKind::weight_gradient, x, dy, dw});
  EXPECT_GT(convolutions_since(first), 1);
  // The window's centre meets every pixel, and the squares of 1 to 20 add up to 2870.
  EXPECT_EQ(bench.download(dw, shape.weight_elements())[4 * 4], 64 * 64 * 2870);
}

class FailingEngines : public Simulated {
 protected:
  static constexpr core::ConvShape kShape{{1, 3, 3, 8}, 2, {3, 3, 1, 1, 0, 0}};

  static std::vector<float> convolve(Bench& bench) {
    float* y = bench.zeros(2);
    bench.ops().run(core::Convolution{kShape, core::PassKind::forward,
                                      bench.upload(std::vector(72, 2.0F)),
                                      bench.upload(std::vector(144, 0.25F)), y});
    return bench.download(y, 2);
  }
};

TEST_F(FailingEngines, OneThatFailsToLoadIsPassedOverWithAWarning) {
  const Gpus gpus = open_gpus({0});
  Bench bench(*gpus[0], {Precision::tf32});
  // Three tensors, the window, the operation, the graph and the heuristics come before a plan.
  simgpu::fail_call(8, "cudnnBackendFinalize");
  bench.ops().prepare_conv(kShape, PassKind::forward);
  EXPECT_THAT(warnings, testing::ElementsAre(testing::HasSubstr("passed over")));
  EXPECT_THAT(convolve(bench), testing::ElementsAre(36, 36));
}

TEST_F(FailingEngines, OneThatFailsToExecuteIsPassedOverAtTheStart) {
  const Gpus gpus = open_gpus({0});
  Bench bench(*gpus[0], {Precision::tf32});
  simgpu::refuse_convolutions(3);
  bench.ops().prepare_conv(kShape, PassKind::forward);
  EXPECT_THAT(warnings, testing::ElementsAre(testing::HasSubstr("passed over")));
  EXPECT_THAT(convolve(bench), testing::ElementsAre(36, 36));
  simgpu::refuse_convolutions(1000);
  EXPECT_ERROR(bench.ops().prepare_conv(kShape, PassKind::input_gradient), DeviceError, "cuda:0",
               "no engine works", "1x3x3x8");
}

TEST_F(FailingEngines, OneThatIsWrongNeverReachesTheModel) {
  for (const bool autotune : {false, true}) {
    simgpu::reset(h100s());
    const Gpus gpus = open_gpus({0});
    Bench bench(*gpus[0], {.precision = Precision::tf32, .autotune = autotune});
    simgpu::spoil_engines(1);
    warnings.clear();
    bench.ops().prepare_conv(kShape, PassKind::forward);
    EXPECT_THAT(warnings, testing::ElementsAre(testing::HasSubstr("gives a wrong result")));
    EXPECT_THAT(convolve(bench), testing::ElementsAre(36, 36));
  }
}

TEST_F(FailingEngines, TheCheckPassesRightResultsAndFindsOneWrongElementAtAnyShape) {
  std::mt19937 random(1);
  const auto upto = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  for (int trial = 0; trial < 30; ++trial) {
    const core::Window window{upto(4), upto(4), upto(3), upto(3), upto(2) - 1, upto(2) - 1};
    const core::ConvShape shape{{upto(5), 3 + upto(9), 3 + upto(9), upto(40)}, upto(40), window};
    const auto pass = static_cast<PassKind>(trial % 3);
    const auto precision = static_cast<Precision>(trial / 3 % 3);
    SCOPED_TRACE(name_of({shape, pass, precision}));
    const auto prepare = [&](std::int64_t spoiled) {
      simgpu::reset(h100s());
      simgpu::spoil_engines(spoiled);
      const Gpus gpus = open_gpus({0});
      Bench(*gpus[0], {precision}).ops().prepare_conv(shape, pass);
    };
    prepare(0);
    EXPECT_THAT(warnings, testing::IsEmpty());
    EXPECT_ERROR(prepare(1000), DeviceError, "gives a wrong result");
  }
}

TEST_F(FailingEngines, TheLibrariesOwnFailuresNameARemedy) {
  EXPECT_ERROR(check(CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED, 1, "cudnnCreate"), DeviceError,
               "cuda:1", "LD_LIBRARY_PATH");
  EXPECT_ERROR(check(CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED, 1, "cudnnCreate"),
               DeviceError, "free some");
  EXPECT_ERROR(check(CUBLAS_STATUS_ALLOC_FAILED, 1, "cublasCreate"), DeviceError, "free some");
}

TEST_F(FailingEngines, AFoldedNormTakesOneCallOfCudnnOrElseFollowsAsAKernel) {
  const auto last_kernel = [&](std::int64_t refused_calls) {
    simgpu::reset(h100s());
    const Gpus gpus = open_gpus({0});
    Bench bench(*gpus[0], {Precision::bf16});
    const core::ConvShape shape{{2, 14, 14, 16}, 32, {}};
    simgpu::refuse_convolutions(refused_calls);
    bench.ops().prepare_normalised_conv(shape, {true, true, true});
    const auto tensor = [&] { return bench.zeros(shape.output().elements()); };
    bench.ops().run(
        core::NormalisedConvolution{shape,
                                    true,
                                    {0, 1, tensor(), tensor(), tensor(), tensor(), tensor()},
                                    tensor(),
                                    tensor(),
                                    tensor(),
                                    tensor(),
                                    tensor(),
                                    tensor()});
    bench.stream().synchronize();
    return simgpu::operations().back().name;
  };
  EXPECT_EQ(last_kernel(0), "convolution_forward");
  EXPECT_THAT(warnings, testing::IsEmpty());
  // Refusing more and more calls must at some point leave no engine with an epilogue.
  std::int64_t refused = 1;
  while (last_kernel(refused) == "convolution_forward") {
    ASSERT_LT(++refused, 100);
  }
  EXPECT_THAT(warnings, testing::Contains(testing::HasSubstr("a norm is not folded")));
}

using Overlap = Simulated;

TEST_F(Overlap, WeightGradientsThatWaitAreAddedTogetherWithTheSameBits) {
  constexpr int kLayers = 40;
  constexpr std::int64_t kRoom = 8 << 20;
  const std::int64_t weights = kSmallConv.weight_elements();
  const Gpus gpus = open_gpus({0});
  const core::Memory room = gpus[0]->allocate(kRoom);
  Bench bench(*gpus[0], {.branch_workspace = {room.get(), kRoom}});
  bench.ops().prepare_conv(kSmallConv, core::PassKind::weight_gradient);
  std::vector<float> values(kSmallConv.output().elements() + std::int64_t{64} * kLayers);
  std::iota(values.begin(), values.end(), 0.0F);
  const float* data = bench.upload(values);
  const auto enqueue = [&](float* sums) {
    for (std::int64_t layer = 0; layer < kLayers; ++layer) {
      bench.ops().run(core::Convolution{kSmallConv, core::PassKind::weight_gradient,
                                        data + 64 * layer, data, sums + layer * weights});
    }
  };
  float* alone = bench.zeros(kLayers * weights);
  float* together = bench.zeros(kLayers * weights);
  enqueue(alone);

  const auto failing = [&] {
    enqueue(together);
    throw DeviceError("a layer failed");
  };
  EXPECT_ERROR(bench.stream().capture([&] { bench.ops().overlap(failing); }), DeviceError,
               "failed");
  const std::unique_ptr<core::Graph> graph =
      bench.stream().capture([&] { bench.ops().overlap([&] { enqueue(together); }); });
  const simgpu::OperationId first = simgpu::next_operation();
  bench.stream().launch(*graph);
  EXPECT_EQ(bench.download(together, kLayers * weights), bench.download(alone, kLayers * weights));
  EXPECT_EQ(
      std::ranges::count(simgpu::operations(first), simgpu::Kind::kernel, &simgpu::Operation::kind),
      2);  // For 32 gradients, and for 8.
}

}  // namespace
}  // namespace millrace::cuda
