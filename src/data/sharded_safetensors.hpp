#pragma once

#include <string>
#include <vector>

#include <millrace/safetensors.hpp>

namespace millrace::data {

/// As read_known_tensors, from a file, from the JSON index of several, as Hugging Face writes it,
/// or from the folder that holds either.
Safetensors read_sharded_tensors(const std::string& path, std::vector<std::string>& left_out);

}  // namespace millrace::data
