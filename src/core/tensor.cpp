#include <millrace/tensor.hpp>

#include <array>
#include <cstring>

#include "core/float16.hpp"
#include "support/text.hpp"

namespace millrace {
namespace {

struct DTypeEntry {
  const char* name;
  std::int64_t size;
};

constexpr std::array<DTypeEntry, 7> kDTypes{{{"float32", 4},
                                             {"bfloat16", 2},
                                             {"float16", 2},
                                             {"float64", 8},
                                             {"uint8", 1},
                                             {"int32", 4},
                                             {"int64", 8}}};

template <typename T, typename Convert>
void convert_all(const void* source, std::span<float> values, Convert convert) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    T element;  // The caller's memory need not be aligned.
    std::memcpy(&element, static_cast<const std::byte*>(source) + i * sizeof(T), sizeof(T));
    values[i] = convert(element);
  }
}

const std::byte* host_bytes_of(const TensorView& view) {
  if (view.residence == Residence::gpu) {
    support::fail("a tensor on cuda:{} cannot be read by the host; copy it there first", view.gpu);
  }
  return static_cast<const std::byte*>(view.data);
}

}  // namespace

std::int64_t size_of(DType dtype) {
  return kDTypes.at(static_cast<std::size_t>(dtype)).size;
}

std::string to_string(DType dtype) {
  return kDTypes.at(static_cast<std::size_t>(dtype)).name;
}

std::string to_string(Precision precision) {
  constexpr std::array kNames{"fp32", "tf32", "bf16"};
  return kNames.at(static_cast<std::size_t>(precision));
}

std::int64_t element_count(const Shape& shape) {
  constexpr std::int64_t kLimit = std::int64_t{1} << 56;
  std::int64_t count = 1;
  for (const std::int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(count, size, &count) || count > kLimit) {
      support::fail("the shape {} is not possible; sizes are 0 or more, with a product below 2^56",
                    to_string(shape));
    }
  }
  return count;
}

std::string to_string(const Shape& shape) {
  std::string text = "[";
  for (std::size_t i = 0; i < shape.size(); ++i) {
    text += (i == 0 ? "" : ", ") + std::to_string(shape[i]);
  }
  return text + "]";
}

TensorView TensorView::slice(std::int64_t first, std::int64_t count) const {
  if (shape.empty() || first < 0 || count < 0 || count > shape[0] - first) {
    support::fail("{} rows from row {} do not lie in a tensor of shape {}", count, first,
                  to_string(shape));
  }
  TensorView part = *this;
  part.shape[0] = 1;
  part.data = static_cast<const std::byte*>(data) + first * part.bytes();
  part.shape[0] = count;
  return part;
}

Tensor::Tensor(DType dtype, Shape shape)
    : dtype_(dtype), shape_(std::move(shape)), bytes_(element_count(shape_) * size_of(dtype)) {}

Tensor::Tensor(const TensorView& view)
    : dtype_(view.dtype),
      shape_(view.shape),
      bytes_(host_bytes_of(view), host_bytes_of(view) + view.bytes()) {}

void Tensor::require(DType dtype) const {
  if (dtype != dtype_) {
    support::fail("a {} tensor was read as {}; read it as its own type or call to_float32",
                  to_string(dtype_), to_string(dtype));
  }
}

Tensor to_float32(const TensorView& view) {
  if (view.dtype == DType::float32) {
    return Tensor(view);
  }
  const std::byte* data = host_bytes_of(view);
  Tensor result(DType::float32, view.shape);
  const std::span<float> values = result.values<float>();
  const auto cast = [](auto element) { return static_cast<float>(element); };
  switch (view.dtype) {
    case DType::bfloat16:
      convert_all<std::uint16_t>(data, values, core::from_bfloat16);
      break;
    case DType::float16:
      convert_all<std::uint16_t>(data, values, core::from_float16);
      break;
    case DType::float64:
      convert_all<double>(data, values, cast);
      break;
    case DType::uint8:
      convert_all<std::uint8_t>(data, values, cast);
      break;
    case DType::int32:
      convert_all<std::int32_t>(data, values, cast);
      break;
    default:
      convert_all<std::int64_t>(data, values, cast);
  }
  return result;
}

Batch views_of(const TensorMap& tensors) {
  Batch views;
  for (const auto& [name, tensor] : tensors) {
    views.emplace(name, tensor.view());
  }
  return views;
}

}  // namespace millrace
