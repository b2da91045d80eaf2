#pragma once

// A user's layer or loss behind the interface of the built-in ones.

#include <millrace/layer.hpp>

#include "nn/network.hpp"

namespace millrace::nn {

/// `id` sets its random numbers apart from other layers'. Throws InvalidArgument if the description
/// is not valid.
LayerPointer make_custom_layer(const std::string& name,
                               std::shared_ptr<const millrace::Layer> layer,
                               const std::vector<Shape>& inputs, std::uint32_t id);
/// Throws InvalidArgument likewise.
LayerPointer make_custom_loss(const std::string& name, std::shared_ptr<const millrace::Loss> loss,
                              const Shape& prediction, const Field& target, float weight);

/// Both throw InvalidArgument, naming the first layer that lacks the support.
void require_runs_in(const Network& network, Precision precision);
void require_runs_on(const Network& network, const DeviceInfo& device);

/// The signatures of valid descriptions. Throw InvalidArgument for others.
Signature signature_of(const LayerDescription& description, std::size_t inputs);
Signature signature_of(const LossDescription& description, const Shape& prediction);

}  // namespace millrace::nn
