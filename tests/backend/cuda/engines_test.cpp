// What the real cuDNN plans for the five described GPUs.

#include <algorithm>
#include <set>

#include "backend/cuda/engine_chooser.hpp"
#include "backend/cuda/simulated.hpp"
#include "check/selftest/cases.hpp"
#include "check/selftest/runner.hpp"

namespace millrace::cuda {
namespace {

using core::PassKind;
using testing::Contains;
using testing::Not;

constexpr std::int64_t kAmpleWorkspace = 256 << 20;
constexpr PassKind kPasses[] = {PassKind::forward, PassKind::input_gradient,
                                PassKind::weight_gradient};

/// The distinct convolutions of torchvision's ResNet-18 and ResNet-50 at 224 px, the stem first.
std::vector<core::ConvShape> resnet_convolutions(std::int64_t rows, std::int64_t stem_channels) {
  std::vector<core::ConvShape> shapes;
  const auto add = [&](std::int64_t size, std::int64_t in, std::int64_t out, int kernel,
                       int stride) {
    const core::ConvShape shape{
        {rows, size, size, in}, out, {kernel, kernel, stride, stride, kernel / 2, kernel / 2}};
    if (std::find(shapes.begin(), shapes.end(), shape) == shapes.end()) {
      shapes.push_back(shape);
    }
  };
  // In bf16 the image is folded.
  shapes.push_back(stem_channels == 8
                       ? core::ConvShape{{rows, 115, 115, 16}, 64, {4, 4}}
                       : core::ConvShape{{rows, 224, 224, stem_channels}, 64, {7, 7, 2, 2, 3, 3}});
  for (std::int64_t width = 64, size = 56; width <= 512; width *= 2, size /= 2) {
    add(size, width, width, 3, 1);
    add(size, width, 4 * width, 1, 1);
    add(size, 4 * width, width, 1, 1);
    if (width == 64) {
      add(size, 64, 64, 1, 1);
      continue;
    }
    add(2 * size, width / 2, width, 3, 2);
    add(2 * size, width / 2, width, 1, 2);
    add(2 * size, 2 * width, width, 1, 1);
    add(2 * size, width, width, 3, 2);
    add(2 * size, 2 * width, 4 * width, 1, 2);
  }
  return shapes;
}

/// Those of MobileNetV2 and ResNeXt-50 at 224 px and 32 rows, less ResNeXt's stem, which is
/// ResNet's.
std::vector<core::ConvShape> grouped_networks_convolutions() {
  std::vector<core::ConvShape> shapes{{{32, 113, 113, 16}, 32, {2, 2}}};  // The folded stem.
  std::int64_t size = 112;
  std::int64_t channels = 32;
  const auto add = [&](std::int64_t out, int kernel, int stride, std::int64_t groups) {
    const core::ConvShape shape{{32, size, size, std::exchange(channels, out)},
                                out,
                                {kernel, kernel, stride, stride, kernel / 2, kernel / 2},
                                groups};
    size /= stride;
    if (std::find(shapes.begin(), shapes.end(), shape) == shapes.end()) {
      shapes.push_back(shape);
    }
  };
  // {expansion, channels, blocks, stride}.
  constexpr int kStages[][4] = {{1, 16, 1, 1}, {6, 24, 2, 2},  {6, 32, 3, 2}, {6, 64, 4, 2},
                                {6, 96, 3, 1}, {6, 160, 3, 2}, {6, 320, 1, 1}};
  for (const auto& [expansion, out, blocks, stride] : kStages) {
    for (int block = 0; block < blocks; ++block) {
      add(channels * expansion, 1, 1, 1);
      add(channels, 3, block == 0 ? stride : 1, channels);
      add(out, 1, 1, 1);
    }
  }
  add(1280, 1, 1, 1);
  size = 56;
  channels = 64;
  for (std::int64_t width = 128; width <= 1024; width *= 2) {
    const auto [size_before, channels_before] = std::pair(size, channels);
    add(2 * width, 1, width == 128 ? 1 : 2, 1);
    size = size_before;
    channels = channels_before;
    for (const int stride : {width == 128 ? 1 : 2, 1}) {
      add(width, 1, 1, 1);
      add(width, 3, stride, 32);
      add(2 * width, 1, 1, 1);
    }
  }
  return shapes;
}

/// Images are padded for the tensor cores.
std::int64_t stored_channels(std::int64_t channels, Precision precision) {
  return precision == Precision::fp32 ? channels : precision == Precision::tf32 ? 4 : 8;
}

void expect_fit(const Engine& engine, const ConvProblem& problem) {
  SCOPED_TRACE(name_of(problem));
  EXPECT_LE(engine.workspace_bytes, problem.workspace_bytes);
  EXPECT_THAT(engine.notes, Not(Contains(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC)));
  EXPECT_THAT(engine.notes, Not(Contains(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS)));
  if (problem.precision == Precision::fp32) {
    EXPECT_THAT(engine.notes, Not(Contains(CUDNN_NUMERICAL_NOTE_TENSOR_CORE)));
  }
}

class ResNetEngines : public Simulated, public testing::WithParamInterface<const char*> {};

TEST_P(ResNetEngines, ExistForEveryPassAndAreDeterministic) {
  simgpu::reset({.devices = 1, .profile = GetParam()});
  const Gpus gpus = open_gpus({0});
  const EngineChooser chooser(CudaDevice::of(*gpus[0]).context());
  int planned = 0;
  for (const Precision precision : gpus[0]->info().precisions) {
    for (const std::int64_t rows : {1, 8, 32, 256}) {
      for (const auto& shape : resnet_convolutions(rows, stored_channels(3, precision))) {
        for (const PassKind pass : kPasses) {
          const ConvProblem problem{shape, pass, precision, kAmpleWorkspace};
          const Engine engine = chooser.candidates(problem, 1).at(0);
          expect_fit(engine, problem);
          ++planned;
        }
      }
    }
  }
  // ResNet-50 has 23 distinct convolutions, and ResNet-18 six more.
  EXPECT_EQ(planned, (std::string(GetParam()) == "t4" ? 1 : 3) * 4 * 29 * 3);
}

/// Runs by itself, with tests/simgpu/driver.cpp, as cuDNN compiles some of these engines.
TEST_P(ResNetEngines, DISABLED_ExistForMobileNetV2AndResNeXt) {
  simgpu::reset({.devices = 1, .profile = GetParam()});
  const Gpus gpus = open_gpus({0});
  const EngineChooser chooser(CudaDevice::of(*gpus[0]).context());
  const Precision precision = gpus[0]->info().precisions.back();
  for (const core::ConvShape& shape : grouped_networks_convolutions()) {
    for (const PassKind pass : kPasses) {
      const ConvProblem problem{shape, pass, precision, kAmpleWorkspace};
      const Engine engine = chooser.candidates(problem, 1).at(0);
      expect_fit(engine, problem);
      // Engine 0 computes any convolution, without tensor cores. The T4 has only fp32.
      EXPECT_TRUE(engine.name() != "eng0" || precision == Precision::fp32) << name_of(problem);
    }
  }
}

TEST_P(ResNetEngines, ThatAreCompiledAlreadyAddABiasAResidualAndAReluOnTensorCores) {
  simgpu::reset({.devices = 1, .profile = GetParam()});
  const Gpus gpus = open_gpus({0});
  const EngineChooser chooser(CudaDevice::of(*gpus[0]).context());
  const Precision precision = gpus[0]->info().precisions.back();
  for (const auto& shape : resnet_convolutions(32, stored_channels(3, precision))) {
    for (const core::Epilogue& epilogue :
         {core::Epilogue{true}, {true, false, true}, {true, true, true}}) {
      const ConvProblem problem{shape, PassKind::forward, precision, kAmpleWorkspace, epilogue};
      const Engine engine = chooser.candidates(problem, 1).at(0);
      expect_fit(engine, problem);
      EXPECT_FALSE(engine.from_fallback) << name_of(problem);
    }
  }
}

TEST_P(ResNetEngines, AndThoseOfTheSmallCnnAreAllRunByTheSelfTest) {
  simgpu::reset({.devices = 1, .profile = GetParam(), .execution = simgpu::Execution::no_kernels});
  const Gpus gpus = open_gpus({0});
  const EngineChooser chooser(CudaDevice::of(*gpus[0]).context());
  const auto number_in = [](const std::string& name) { return name.substr(0, name.find(' ')); };
  for (const Precision precision : gpus[0]->info().precisions) {
    checks::Runner runner(*gpus[0], precision);
    std::set<std::pair<PassKind, std::string>> tested;
    for (const checks::PrimitiveCases& primitive : checks::primitives()) {
      for (const checks::Case& entry : primitive.cases) {
        if (const auto* conv = std::get_if<checks::ConvCase>(&entry); conv && conv->every_engine) {
          runner.ops().prepare_conv(conv->shape, conv->pass);
          while (const auto engine = runner.ops().next_conv_engine(conv->shape, conv->pass)) {
            tested.emplace(conv->pass, number_in(engine->name));
          }
        }
      }
    }
    for (const std::int64_t rows : {8, 32, 256}) {
      std::vector<core::ConvShape> shapes =
          resnet_convolutions(rows, stored_channels(3, precision));
      shapes.push_back({{rows, 28, 28, stored_channels(1, precision)}, 16, kSmallConv.window});
      shapes.push_back({{rows, 14, 14, 16}, 32, kSmallConv.window});
      for (const core::ConvShape& shape : shapes) {
        for (const PassKind pass : kPasses) {
          const ConvProblem problem{shape, pass, precision, kAmpleWorkspace};
          const std::string used = number_in(chooser.candidates(problem, 1).at(0).name());
          const bool of_images =
              pass == PassKind::input_gradient && (shape.input.channels <= 8 || shape == shapes[0]);
          EXPECT_TRUE(of_images || tested.contains({pass, used}))
              << used << ": " << name_of(problem);
        }
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Profiles, ResNetEngines,
                         testing::Values("t4", "a100", "rtx4090", "h100", "b200"),
                         [](const auto& profile) { return std::string(profile.param); });

using Engines = Simulated;

TEST_F(Engines, T4RefusesBf16AndTf32) {
  simgpu::reset({.devices = 1, .profile = "t4"});
  const Gpus gpus = open_gpus({0});
  EXPECT_THAT(gpus[0]->info().precisions, testing::ElementsAre(Precision::fp32));
  EXPECT_ERROR(Bench(*gpus[0], {Precision::bf16}), InvalidArgument, "T4", "bf16", "use fp32");
  EXPECT_ERROR(Bench(*gpus[0], {Precision::tf32}), InvalidArgument, "T4", "tf32", "use fp32");
  const EngineChooser chooser(CudaDevice::of(*gpus[0]).context());
  EXPECT_ERROR(
      chooser.candidates({kSmallConv, PassKind::forward, Precision::bf16, kAmpleWorkspace}, 1),
      InvalidArgument, "bf16 forward pass", "precision");
}

TEST_F(Engines, FastPrecisionsGetTensorCores) {
  const Gpus gpus = open_gpus({0});
  const EngineChooser chooser(CudaDevice::of(*gpus[0]).context());
  for (const Precision precision : {Precision::tf32, Precision::bf16}) {
    for (const PassKind pass : kPasses) {
      const ConvProblem problem{resnet_convolutions(32, 8).at(1), pass, precision, kAmpleWorkspace};
      EXPECT_THAT(chooser.candidates(problem, 1).at(0).notes,
                  Contains(CUDNN_NUMERICAL_NOTE_TENSOR_CORE))
          << name_of(problem);
    }
  }
}

TEST_F(Engines, ATightWorkspaceGivesASmallerEngineThenTheFallbackListThenAnError) {
  const Gpus gpus = open_gpus({0});
  const EngineChooser chooser(CudaDevice::of(*gpus[0]).context());
  int smaller = 0;
  int fallen_back = 0;
  for (const auto& shape : resnet_convolutions(32, 3)) {
    for (const PassKind pass : kPasses) {
      ConvProblem problem{shape, pass, Precision::bf16, kAmpleWorkspace};
      smaller += chooser.candidates(problem, 1).at(0).workspace_bytes > 0 ? 1 : 0;
      problem.workspace_bytes = 0;
      const Engine engine = chooser.candidates(problem, 1).at(0);
      expect_fit(engine, problem);
      fallen_back += engine.from_fallback ? 1 : 0;
    }
  }
  EXPECT_GT(fallen_back, 0);
  EXPECT_GT(smaller, fallen_back);
  // Each of those has an engine that needs no workspace, so only this cap excludes them all.
  EXPECT_ERROR(chooser.candidates({kSmallConv, PassKind::forward, Precision::fp32, -1}, 1),
               InvalidArgument, "2x6x6x8", "raise the workspace");
}

TEST_F(Engines, ImpossibleConvolutionsAreRefused) {
  const Gpus gpus = open_gpus({0});
  Bench bench(*gpus[0], {});
  core::Ops& ops = bench.ops();
  const core::Window window = kSmallConv.window;
  EXPECT_ERROR(ops.prepare_conv({{1024, 256, 256, 32}, 8, window}, PassKind::forward),
               InvalidArgument, "2147483648 elements", "too large for cuDNN", "micro-batches");
  EXPECT_ERROR(ops.prepare_conv({{1, 4, 4, 512}, 512, window}, PassKind::weight_gradient),
               InvalidArgument, "9.0 MiB", "raise the workspace");
  EXPECT_ERROR(ops.prepare_conv({{0, 4, 4, 8}, 8, window}, PassKind::forward), InvalidArgument,
               "cuDNN refuses", "0x4x4x8");
  EXPECT_ERROR(
      ops.run(core::Convolution{kSmallConv, core::PassKind::forward, nullptr, nullptr, nullptr}),
      InvalidArgument, "prepare_conv");
}

TEST_F(Engines, EqualShapesShareAPlanWithinADevice) {
  const Gpus gpus = open_gpus({0, 0, 1});
  Bench first(*gpus[0], {});
  Bench second(*gpus[1], {});
  Bench elsewhere(*gpus[2], {});
  first.ops().prepare_conv(kSmallConv, PassKind::forward);
  const std::int64_t plans = simgpu::counters(0).convolution_plans;
  first.ops().prepare_conv(kSmallConv, PassKind::forward);
  second.ops().prepare_conv(kSmallConv, PassKind::forward);
  elsewhere.ops().prepare_conv(kSmallConv, PassKind::forward);
  EXPECT_GT(plans, 0);
  EXPECT_EQ(simgpu::counters(0).convolution_plans, plans);
  EXPECT_EQ(simgpu::counters(1).convolution_plans, plans);
}

}  // namespace
}  // namespace millrace::cuda
