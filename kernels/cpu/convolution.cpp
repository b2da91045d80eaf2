#include "kernels/cpu/convolution.hpp"

#include <array>

#include "kernels/cpu/loops.hpp"

namespace millrace::cpu {
namespace {

void conv_forward(const Context& context, const core::ConvShape& shape, const float* x,
                  const float* w, float* y) {
  if (direct::suits(context, shape)) {
    direct::forward(context, shape, x, w, y);
  } else if (winograd::suits(context, shape)) {
    winograd::forward(context, shape, x, w, y);
  } else {
    im2col::forward(context, shape, x, w, y);
  }
}

void conv_input_gradient(const Context& context, const core::ConvShape& shape, const float* dy,
                         const float* w, float* dx) {
  if (winograd::suits(context, shape)) {
    winograd::input_gradient(context, shape, dy, w, dx);
  } else {
    im2col::input_gradient(context, shape, dy, w, dx);
  }
}

void conv_weight_gradient(const Context& context, const core::ConvShape& shape, const float* x,
                          const float* dy, float* dw) {
  if (direct::suits(context, shape)) {
    direct::weight_gradient(context, shape, x, dy, dw);
  } else if (winograd::suits(context, shape)) {
    winograd::weight_gradient(context, shape, x, dy, dw);
  } else {
    im2col::weight_gradient(context, shape, x, dy, dw);
  }
}

}  // namespace

void run(const Context& context, const core::Convolution& args) {
  if (args.shape.groups > 1 || args.shape.window.dilated()) {
    grouped::run(context, args);
    return;
  }
  if (args.folding.height > 0) {
    const Index count = args.shape.weight_elements();
    const std::span<float> folded = context.scratch.last(count);
    std::ranges::fill(folded, 0.0F);
    run({context.team, context.scratch.first(context.scratch.size() - count)},
        core::Convolution{args.shape, args.pass, args.first, args.second, folded.data()});
    for (Index i = 0; i < count; ++i) {
      if (const Index source = args.folding.source(i); source >= 0) {
        static_cast<float*>(args.result)[source] += folded[i];
      }
    }
    return;
  }
  constexpr std::array kPasses{conv_forward, conv_input_gradient, conv_weight_gradient};
  kPasses[static_cast<std::size_t>(args.pass)](
      context, args.shape, static_cast<const float*>(args.first),
      static_cast<const float*>(args.second), static_cast<float*>(args.result));
}

}  // namespace millrace::cpu
