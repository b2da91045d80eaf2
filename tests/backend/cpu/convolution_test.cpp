// How a convolution is cut depends on its shape, the threads and the scratch. Every cut must give
// the float64 result.

#include <fmt/core.h>

#include "backend/cpu/kernel_rig.hpp"
#include "support/support.hpp"

namespace millrace::cpu {
namespace {

using std::int64_t;

struct ConvProblem {
  explicit ConvProblem(const core::ConvShape& conv)
      : shape(conv),
        x(random_floats(conv.input.elements(), 1)),
        w(random_floats(conv.weight_elements(), 2)),
        dy(random_floats(conv.output().elements(), 3)),
        earlier_dw(random_floats(conv.weight_elements(), 4)),
        y(dy.size()),
        dx(x.size()),
        dw(earlier_dw.begin(), earlier_dw.end()) {
    const core::ImageShape out = shape.output();
    const core::Window& window = shape.window;
    for (int64_t p = 0; p < out.pixels(); ++p) {
      for (int tap = 0; tap < window.height * window.width; ++tap) {
        const int64_t row = p / out.width % out.height * window.stride_height - window.pad_height +
                            tap / window.width;
        const int64_t column =
            p % out.width * window.stride_width - window.pad_width + tap % window.width;
        if (row >= 0 && row < shape.input.height && column >= 0 && column < shape.input.width) {
          const int64_t line = p / (out.width * out.height) * shape.input.height + row;
          connect(p, tap, line * shape.input.width + column);
        }
      }
    }
  }

  void connect(int64_t position, int tap, int64_t pixel) {
    const int64_t channels = shape.input.channels;
    for (int64_t k = 0; k < shape.out_channels; ++k) {
      const int64_t output = position * shape.out_channels + k;
      const int64_t filter = (k * shape.window.height * shape.window.width + tap) * channels;
      const double gradient = dy[output];
      double sum = 0;
      for (int64_t c = 0; c < channels; ++c) {
        sum += static_cast<double>(x[pixel * channels + c]) * w[filter + c];
        dx[pixel * channels + c] += gradient * w[filter + c];
        dw[filter + c] += gradient * x[pixel * channels + c];
      }
      y[output] += sum;
    }
  }

  core::ConvShape shape;
  std::vector<float> x, w, dy, earlier_dw;
  std::vector<double> y, dx, dw;
};

void expect_float64_result(KernelRig& rig, const ConvProblem& problem) {
  const auto& [in, filters, window, groups] = problem.shape;
  const Context context = rig.context();
  SCOPED_TRACE(fmt::format("{} threads, {}x{}x{}x{} to {}, window {}x{} stride {},{} pad {},{}",
                           context.team->size(), in.rows, in.height, in.width, in.channels, filters,
                           window.height, window.width, window.stride_height, window.stride_width,
                           window.pad_height, window.pad_width));
  std::vector<float> y(problem.y.size(), NAN);
  std::vector<float> dx(problem.dx.size(), NAN);
  std::vector<float> dw = problem.earlier_dw;
  run(context, core::Convolution{problem.shape, core::PassKind::forward, problem.x.data(),
                                 problem.w.data(), y.data()});
  run(context, core::Convolution{problem.shape, core::PassKind::input_gradient, problem.dy.data(),
                                 problem.w.data(), dx.data()});
  run(context, core::Convolution{problem.shape, core::PassKind::weight_gradient, problem.x.data(),
                                 problem.dy.data(), dw.data()});
  EXPECT_LT(test::relative_error(y, problem.y), 1e-6);
  EXPECT_LT(test::relative_error(dx, problem.dx), 1e-6);
  EXPECT_LT(test::relative_error(dw, problem.dw), 1e-6);
  EXPECT_TRUE(rig.stayed_in_scratch());
}

TEST(CpuConvolution, LargeShapesFitTheSmallestScratchWithAnyThreadCount) {
  constexpr core::Window kSame3{3, 3, 1, 1, 1, 1};
  const std::vector<ConvProblem> problems{ConvProblem({{3, 61, 58, 3}, 64, {7, 7, 2, 2, 3, 3}}),
                                          ConvProblem({{9, 28, 28, 1}, 16, kSame3}),
                                          ConvProblem({{9, 14, 14, 16}, 32, kSame3}),
                                          ConvProblem({{3, 33, 31, 64}, 72, kSame3}),
                                          ConvProblem({{9, 4, 4, 296}, 280, kSame3}),
                                          ConvProblem({{2, 9, 9, 100}, 70, kSame3}),
                                          ConvProblem({{1, 2, 3, 900}, 200, kSame3}),
                                          ConvProblem({{5, 17, 16, 130}, 100, {3, 3, 2, 2, 1, 1}}),
                                          ConvProblem({{3, 40, 41, 70}, 90, {1, 1, 2, 2, 0, 0}}),
                                          ConvProblem({{3, 30, 31, 70}, 90, {}}),
                                          ConvProblem({{5, 1, 1, 2100}, 1001, {}})};
  for (const int threads : {1, 2, 3, 7, 32}) {
    KernelRig rig(threads);
    for (const ConvProblem& problem : problems) {
      expect_float64_result(rig, problem);
    }
  }
}

TEST(CpuConvolution, PackedWeightsAreReadOnceUntilTheCacheIsReset) {
  ConvProblem problem({{2, 4, 4, 32}, 32, {}});
  KernelRig rig(1);
  PanelCache cache;
  std::vector<float> memory(problem.w.size());
  Context context = rig.context();
  context.packed_weights = &cache;
  const auto forward = [&] {
    std::vector<float> y(problem.y.size());
    run(context, core::Convolution{problem.shape, core::PassKind::forward, problem.x.data(),
                                   problem.w.data(), y.data()});
    return y;
  };
  cache.reset(memory);
  EXPECT_LT(test::relative_error(forward(), problem.y), 1e-6);
  std::ranges::fill(problem.w, 0.0F);
  EXPECT_LT(test::relative_error(forward(), problem.y), 1e-6);
  cache.reset(std::span(memory).first(16));  // Too small to keep anything.
  EXPECT_EQ(forward(), std::vector<float>(problem.y.size()));
}

TEST(CpuConvolution, RandomShapesMatchFloat64) {
  std::mt19937 engine(7);
  const auto pick = [&](int low, int high) {
    return low + static_cast<int>(engine() % (high - low + 1));
  };
  KernelRig alone(1);
  KernelRig shared(5);
  for (int trial = 0; trial < 200; ++trial) {
    const core::Window window = trial % 4 == 0 ? core::Window{3, 3, 1, 1, pick(0, 3), pick(0, 3)}
                                               : core::Window{pick(1, 5), pick(1, 5), pick(1, 4),
                                                              pick(1, 4), pick(0, 3), pick(0, 3)};
    const auto size = [&](int taps, int pad) { return std::max(1, taps - 2 * pad) + pick(0, 12); };
    const int many = trial % 2 == 0 ? 8 * pick(1, 10) : pick(5, 90);
    const int channels = trial % 3 == 0 ? pick(1, 4) : many;
    const core::ImageShape input{pick(1, 4), size(window.height, window.pad_height),
                                 size(window.width, window.pad_width), channels};
    const ConvProblem problem({input, trial % 2 == 0 ? 8 * pick(1, 10) : pick(2, 90), window});
    expect_float64_result(alone, problem);
    expect_float64_result(shared, problem);
  }
}

}  // namespace
}  // namespace millrace::cpu
