#pragma once

// The built-in layers. Their constructors throw InvalidArgument, to which Model adds the name.

#include <memory>

#include <millrace/model.hpp>

#include "nn/layer.hpp"

namespace millrace::nn {

using LayerPointer = std::shared_ptr<const Layer>;

/// Checks a window against the image that it slides over.
core::Window make_window(const core::ImageShape& input, Size2d kernel, Size2d stride,
                         Size2d padding);

/// The input tensor has `stored_channels` channels, of which those past the shape's are zero.
LayerPointer make_conv2d(const Shape& input, std::int64_t stored_channels,
                         const Conv2dOptions& options);
LayerPointer make_linear(const Shape& input, const LinearOptions& options);
/// With `residual`, a second input is added before the ReLU.
LayerPointer make_batch_norm(const Shape& input, const BatchNormOptions& options, bool residual,
                             bool relu);
/// The sum of one or two inputs, through a ReLU if asked.
LayerPointer make_sum(const Shape& input, int inputs, bool relu);
LayerPointer make_dropout(const Shape& input, float probability, std::uint32_t id);

LayerPointer make_max_pool(const Shape& input, const PoolOptions& options);
LayerPointer make_average_pool(const Shape& input, const PoolOptions& options);
LayerPointer make_global_average_pool(const Shape& input);
LayerPointer make_upsample(const Shape& input, Size2d factor);

/// Turns a batch's field into activations.
LayerPointer make_input(const Shape& shape, std::int64_t stored_channels,
                        const InputOptions& options);
LayerPointer make_flatten(const Shape& input);
LayerPointer make_concat(const std::vector<Shape>& parts);

enum class LossKind : std::uint8_t { cross_entropy, mse, custom };

/// Its inputs are the prediction and the target, and its output is a core::RowScore. Its forward
/// pass also writes the prediction's gradient, which frees the target's buffer for the next upload.
LayerPointer make_loss(LossKind kind, const Shape& prediction, const Field& target, float weight);

}  // namespace millrace::nn
