#pragma once

// The ways to compute a convolution. convolution.cpp chooses among them.

#include "kernels/cpu/kernels.hpp"

namespace millrace::cpu {

/// Straight from the image, eight channels at a time. It takes any shape, and is for those with
/// groups or a dilation, which the other methods do not take.
namespace grouped {
void run(const Context& context, const core::Convolution& args);
}

/// Products with the patch matrix.
namespace im2col {
void forward(const Context& context, const core::ConvShape& shape, const float* x, const float* w,
             float* y);
void input_gradient(const Context& context, const core::ConvShape& shape, const float* dy,
                    const float* w, float* dx);
void weight_gradient(const Context& context, const core::ConvShape& shape, const float* x,
                     const float* dy, float* dw);
}  // namespace im2col

/// F(2x2, 3x3) or F(2x4, 3x3), which need 4/9 or 3/9 of the multiplications.
namespace winograd {
/// Whether it can run this shape in the scratch, and faster than im2col.
bool suits(const Context& context, const core::ConvShape& shape);
void forward(const Context& context, const core::ConvShape& shape, const float* x, const float* w,
             float* y);
void input_gradient(const Context& context, const core::ConvShape& shape, const float* dy,
                    const float* w, float* dx);
void weight_gradient(const Context& context, const core::ConvShape& shape, const float* x,
                     const float* dy, float* dw);
}  // namespace winograd

/// Straight from the image, for a network's first layer: with so few channels, building and packing
/// patches takes longer than multiplying them.
namespace direct {
bool suits(const Context& context, const core::ConvShape& shape);
void forward(const Context& context, const core::ConvShape& shape, const float* x, const float* w,
             float* y);
void weight_gradient(const Context& context, const core::ConvShape& shape, const float* x,
                     const float* dy, float* dw);
}  // namespace direct

}  // namespace millrace::cpu
