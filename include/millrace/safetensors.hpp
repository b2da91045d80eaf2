#pragma once

#include <map>
#include <string>

#include <millrace/tensor.hpp>

namespace millrace {

struct Safetensors {
  TensorMap tensors{};
  std::map<std::string, std::string> metadata{};
};

/// Reads a whole file. Throws DataError if it is missing, truncated or inconsistent.
[[nodiscard]] Safetensors read_safetensors(const std::string& path);

/// Replaces `path` atomically: after a failure or a crash the old file is still whole.
void write_safetensors(const std::string& path, const Safetensors& contents);

/// Throws DataError now if write_safetensors could not create `path` later. Leaves nothing behind.
void require_writable(const std::string& path);

}  // namespace millrace
