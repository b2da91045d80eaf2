#pragma once

// The one rule for every file that the program writes.

#include <memory>
#include <string>
#include <vector>

#include "cli/request.hpp"
#include "support/file.hpp"

namespace millrace::cli {

/// "cnn.2.safetensors" for member 2 of "cnn.safetensors".
std::string member_path(const std::string& path, int member);
/// Where the latest checkpoint that is known to be sound is kept.
inline std::string good_path(const std::string& checkpoint) {
  return checkpoint + ".good";
}

/// Refuses, before the work, an output that cannot be written, or that would replace an input,
/// another output or a file of another kind. While the result lives, other runs are refused them.
[[nodiscard]] std::vector<std::unique_ptr<support::HeldFile>> claim_outputs(const Request& request);

}  // namespace millrace::cli
