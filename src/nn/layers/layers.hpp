#pragma once

// What a layer's file needs to add its node to a model. A layer's constructor throws
// InvalidArgument for a wrong option, and these functions put the layer's name into the message.

#include <functional>

#include "nn/network.hpp"

namespace millrace::nn {

/// Appends the node that `build` fills in, once its name and sizes have been checked.
Value append(Network& network, const std::string& name, NodeKind kind,
             const std::vector<Value>& inputs, const std::function<void(Node&)>& build);

/// Appends the layer that `make` builds from the shapes of its inputs.
Value append_layer(Network& network, const std::string& name, const std::vector<Value>& inputs,
                   const std::function<LayerPointer(const std::vector<Shape>&)>& make);

/// Appends a layer with one input, constructed as Kind(the input's shape, options...).
template <typename Kind, typename... Options>
Value append_layer(Network& network, const std::string& name, Value x, const Options&... options) {
  return append_layer(network, name, {x}, [&](const std::vector<Shape>& inputs) {
    return std::make_shared<Kind>(inputs[0], options...);
  });
}

/// Appends the loss that `make` builds from its name, the prediction's shape and the target. A loss
/// writes a RowScore for each row. Its forward pass also writes the prediction's gradient, which
/// frees the target's buffer for the next upload.
void append_loss(
    Network& network, LossKind kind, Value prediction, Value target, float weight,
    const std::function<LayerPointer(const std::string&, const Shape&, const Field&)>& make);

/// Sets the random numbers of the layer that is appended next apart from those of all others.
inline std::uint32_t next_random_id(const Network& network) {
  return static_cast<std::uint32_t>(network.size());
}

void require_sizes(const Shape& shape);

// The layers that `fuse` builds again in another form.

/// How an image lies in memory for the convolutions that read it.
struct ImageLayout {
  std::int64_t channels = 0;  ///< Those past the shape's are zero. Weights have as many.
  core::Folding folding{};    ///< Optional, and then the image has its channels instead.
};

/// The layout that suits the precision's tensor cores. Only an image with one reader can be folded.
ImageLayout layout_for(const Shape& image, Precision precision, const Conv2dOptions* only_reader);

LayerPointer make_input(const Shape& shape, const ImageLayout& layout, const InputOptions& options);
LayerPointer make_conv2d(const Shape& input, const ImageLayout& layout,
                         const Conv2dOptions& options);
LayerPointer make_batch_norm(const Shape& input, const NormRecipe& recipe);
LayerPointer make_normalised_conv(const Shape& input, const Node& conv, const NormRecipe& norm);
LayerPointer make_sum(const Shape& input, int inputs, bool relu);

}  // namespace millrace::nn
