#pragma once

// Weights between PyTorch's names and layouts and the stored ones.

#include <set>
#include <span>
#include <string>

#include "nn/network.hpp"

namespace millrace::nn {

/// "layer1.0.conv1.weight".
std::string state_name(const Node& node, const StateSpec& spec);

/// The name of the int64 scalar that PyTorch keeps beside a layer's running statistics.
std::string counter_name(const Node& node);

/// Whether `pattern` is that tensor's name, or a prefix of it up to a dot. `*` stands for any text.
bool name_matches(const std::string& pattern, const std::string& tensor);

/// Of the layers whose nodes are `wanted`; by default of all.
TensorMap initial_state(const Network& network, std::uint64_t seed,
                        const std::function<bool(int node)>& wanted = {});

/// The names of all parameters, statistics and counters.
std::set<std::string, std::less<>> state_names(const Network& network);

/// Throws a DataError that names each missing, extra or misshapen tensor. Counters may be missing.
void require_state_fits(const Network& network, const TensorMap& state);

/// `stored` has spec.stored elements, and those that are padding are left alone.
void pack(const StateSpec& spec, std::span<const float> values, std::span<float> stored);
Tensor unpack(const StateSpec& spec, std::span<const float> stored);

}  // namespace millrace::nn
