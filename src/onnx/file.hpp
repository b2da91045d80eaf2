#pragma once

// An ONNX file, and the numbers in its tensors. Failures are InvalidArgument or DataError.

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include <onnx/onnx_pb.h>

#include <millrace/tensor.hpp>

namespace millrace::onnx_io {

constexpr std::int64_t kMaxFileBytes = std::numeric_limits<int>::max();  ///< Protobuf's limit.
constexpr int kMaxNodes = 50'000;
constexpr int kMaxLayers = 5'000;
constexpr std::size_t kMaxRank = 8;

class File {
 public:
  explicit File(std::string path);

  [[nodiscard]] const onnx::ModelProto& model() const { return model_; }
  /// In the tensor's own type; booleans become uint8.
  [[nodiscard]] Tensor read(const onnx::TensorProto& tensor);
  /// Of the file, and of the external data that has been read.
  [[nodiscard]] std::string digest() const;

 private:
  void read_external(const onnx::TensorProto& proto, Tensor& tensor, DType dtype);

  std::string path_;
  onnx::ModelProto model_;
  std::uint32_t checksum_ = 0;
  std::map<std::string, std::uint32_t> external_checksums_;  ///< By the tensor's name.
};

[[nodiscard]] Shape shape_of(const onnx::TensorProto& tensor);
[[nodiscard]] bool is_real(std::int64_t onnx_type);

}  // namespace millrace::onnx_io
