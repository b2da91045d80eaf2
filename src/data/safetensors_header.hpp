#pragma once

// The part of a safetensors file that precedes the tensors' bytes.

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <millrace/safetensors.hpp>

#include "support/file.hpp"

namespace millrace::data {

struct StoredTensor {
  std::string name;
  DType dtype = DType::float32;
  Shape shape;
  std::int64_t offset = 0;  ///< From the start of the file. `encode_header` ignores it.
  /// The file's name for a type that is no DType. The tensor is then described as raw bytes.
  std::string foreign_type{};

  [[nodiscard]] std::int64_t bytes() const { return element_count(shape) * size_of(dtype); }
};

struct SafetensorsHeader {
  std::vector<StoredTensor> tensors;  ///< In the order of their bytes.
  std::map<std::string, std::string> metadata;
};

/// Whether the file starts as a safetensors file does.
bool looks_like_safetensors(const support::InputFile& file);

/// Throws DataError unless the tensors fill the rest of the file exactly.
SafetensorsHeader read_header(const support::InputFile& file);

/// Tensors of foreign types are named in `left_out`, and not read.
Safetensors read_known_tensors(const std::string& path, std::vector<std::string>& left_out);

/// The start of a file. The tensors' bytes must follow it in order and without gaps.
std::string encode_header(const SafetensorsHeader& header);

}  // namespace millrace::data
