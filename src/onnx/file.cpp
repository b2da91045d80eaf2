#include "onnx/file.hpp"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <filesystem>

#include <zlib.h>

#include "support/file.hpp"
#include "support/text.hpp"

namespace millrace::onnx_io {
namespace {

using onnx::TensorProto;

std::uint32_t checksum(std::span<const std::byte> bytes, std::uint32_t so_far = 0) {
  return crc32_z(so_far, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

DType dtype_of_proto(const TensorProto& tensor) {
  static const std::map<int, DType> types{
      {TensorProto::FLOAT, DType::float32},   {TensorProto::DOUBLE, DType::float64},
      {TensorProto::FLOAT16, DType::float16}, {TensorProto::BFLOAT16, DType::bfloat16},
      {TensorProto::INT64, DType::int64},     {TensorProto::INT32, DType::int32},
      {TensorProto::BOOL, DType::uint8}};
  if (!types.contains(tensor.data_type())) {
    support::fail("the tensor '{}' has ONNX's type {}; export the network in float32, unquantised",
                  tensor.name(), tensor.data_type());
  }
  return types.at(tensor.data_type());
}

/// ONNX keeps narrower types in the low bytes of a field's entries.
template <typename Field>
std::string low_bytes(const Field& field, std::int64_t width) {
  std::string bytes;
  for (const auto entry : field) {
    bytes.append(reinterpret_cast<const char*>(&entry), width);
  }
  return bytes;
}

std::string listed_bytes(const TensorProto& tensor, DType dtype) {
  switch (dtype) {
    case DType::float32:
      return low_bytes(tensor.float_data(), size_of(dtype));
    case DType::float64:
      return low_bytes(tensor.double_data(), size_of(dtype));
    case DType::int64:
      return low_bytes(tensor.int64_data(), size_of(dtype));
    default:
      return low_bytes(tensor.int32_data(), size_of(dtype));
  }
}

}  // namespace

Shape shape_of(const TensorProto& tensor) {
  if (std::cmp_greater(tensor.dims_size(), kMaxRank)) {
    support::fail("the tensor '{}' has over {} dimensions", tensor.name(), kMaxRank);
  }
  Shape shape(tensor.dims().begin(), tensor.dims().end());
  static_cast<void>(element_count(shape));
  return shape;
}

bool is_real(std::int64_t onnx_type) {
  return onnx_type == TensorProto::FLOAT || onnx_type == TensorProto::DOUBLE ||
         onnx_type == TensorProto::FLOAT16 || onnx_type == TensorProto::BFLOAT16;
}

File::File(std::string path) : path_(std::move(path)) {
  const support::InputFile file(path_);
  if (file.size() > kMaxFileBytes) {
    support::fail("it is larger than 2 GiB; export it with external data");
  }
  const std::string bytes = file.head(file.size());
  checksum_ = checksum(std::as_bytes(std::span(bytes)));
  if (!model_.ParseFromString(bytes) || model_.graph().node_size() == 0) {
    support::fail("it is no ONNX model, or is cut short; write one with torch.onnx.export");
  }
  if (model_.graph().node_size() > kMaxNodes) {
    support::fail("it has {} nodes, and the limit is {}", model_.graph().node_size(), kMaxNodes);
  }
}

Tensor File::read(const TensorProto& tensor) {
  const DType dtype = dtype_of_proto(tensor);
  Tensor result;
  if (tensor.data_location() == TensorProto::EXTERNAL) {
    read_external(tensor, result, dtype);
    return result;
  }
  const std::string listed = tensor.has_raw_data() ? "" : listed_bytes(tensor, dtype);
  const std::string& bytes = tensor.has_raw_data() ? tensor.raw_data() : listed;
  const TensorView view{bytes.data(), dtype, shape_of(tensor)};
  if (view.bytes() != std::ssize(bytes)) {
    support::fail("the tensor '{}' has {} bytes for the shape {}; export the network again",
                  tensor.name(), bytes.size(), to_string(view.shape));
  }
  return Tensor(view);
}

void File::read_external(const TensorProto& proto, Tensor& tensor, DType dtype) {
  namespace fs = std::filesystem;
  std::map<std::string, std::string> entries{{"offset", "0"}};
  for (const auto& entry : proto.external_data()) {
    entries[entry.key()] = entry.value();
  }
  const std::string& location = entries["location"];
  const fs::path folder = fs::absolute(path_).parent_path();
  const fs::path data = support::plain_path(folder / location);
  // A download cache links both files into one other folder.
  if (location.find('\0') != std::string::npos ||
      (data.parent_path() != support::plain_path(folder) &&
       data.parent_path() != fs::path(support::plain_path(path_)).parent_path())) {
    support::fail("its data is in '{}', which is not beside it; keep the two in one folder",
                  location);
  }
  if (!support::exists(data)) {
    support::fail("its weights are in '{}', which is missing; copy that beside it", location);
  }
  const support::InputFile file(data);
  const std::string& text = entries["offset"];
  std::int64_t offset = -1;
  std::from_chars(text.data(), text.data() + text.size(), offset);
  const Shape shape = shape_of(proto);
  if (offset < 0 || element_count(shape) * size_of(dtype) > file.size() - offset) {
    support::fail("'{}' is too short for the tensor '{}'; copy it again", location, proto.name());
  }
  tensor = Tensor(dtype, shape);
  file.read(offset, tensor.bytes());
  external_checksums_[proto.name()] = checksum(tensor.bytes());
}

std::string File::digest() const {
  std::uint32_t external = 0;
  for (const auto& [name, sum] : external_checksums_) {
    external = checksum(std::as_bytes(std::span(&sum, 1)), external);
  }
  return fmt::format("{:08x}{:08x}", checksum_, external);
}

}  // namespace millrace::onnx_io
