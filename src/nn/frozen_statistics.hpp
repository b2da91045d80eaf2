#pragma once

#include <string>
#include <vector>

#include "nn/network.hpp"

namespace millrace::nn {

/// Makes the batch norms that the patterns name use and keep their running statistics. A pattern
/// may name other layers too, so that one list can also freeze parameters. Throws InvalidArgument
/// if one names nothing, or if none names a batch norm.
Network freeze_statistics(Network network, const std::vector<std::string>& patterns);

}  // namespace millrace::nn
