#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

namespace millrace {

enum class DType : std::uint8_t { float32, bfloat16, float16, float64, uint8, int32, int64 };

[[nodiscard]] std::int64_t size_of(DType dtype);
[[nodiscard]] std::string to_string(DType dtype);

template <typename T>
[[nodiscard]] constexpr DType dtype_of() {
  using Plain = std::remove_const_t<T>;
  if constexpr (std::is_same_v<Plain, float>) {
    return DType::float32;
  } else if constexpr (std::is_same_v<Plain, double>) {
    return DType::float64;
  } else if constexpr (std::is_same_v<Plain, std::uint8_t>) {
    return DType::uint8;
  } else if constexpr (std::is_same_v<Plain, std::int32_t>) {
    return DType::int32;
  } else {
    static_assert(std::is_same_v<Plain, std::int64_t>, "no DType holds this type");
    return DType::int64;
  }
}

/// Sizes, outermost first. An image is {height, width, channels}.
using Shape = std::vector<std::int64_t>;

/// The product of the sizes. Throws InvalidArgument if one is negative or the product passes 2^56.
[[nodiscard]] std::int64_t element_count(const Shape& shape);
[[nodiscard]] std::string to_string(const Shape& shape);

/// Where a view's memory lies. A Trainer copies `host` memory before its call returns. It reads the
/// other two kinds later, in place: see StepResult::wait_for_batch.
enum class Residence : std::uint8_t { host, pinned, gpu };

/// A dense row-major array that someone else owns.
struct TensorView {
  const void* data = nullptr;
  DType dtype = DType::float32;
  Shape shape{};
  Residence residence = Residence::host;
  int gpu = 0;  ///< The CUDA ordinal, for Residence::gpu.
  /// Optional: keeps the memory alive and unchanged. A Trainer holds a copy while it reads.
  std::shared_ptr<const void> owner{};

  [[nodiscard]] std::int64_t bytes() const { return element_count(shape) * size_of(dtype); }

  /// `count` entries of the outermost dimension, from `first`.
  [[nodiscard]] TensorView slice(std::int64_t first, std::int64_t count) const;
};

/// A dense row-major array that owns its host memory.
class Tensor {
 public:
  Tensor() = default;
  /// Filled with zeros.
  Tensor(DType dtype, Shape shape);
  /// Copies the viewed elements. Throws InvalidArgument if they lie on a GPU.
  explicit Tensor(const TensorView& view);

  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] std::span<std::byte> bytes() { return bytes_; }
  [[nodiscard]] std::span<const std::byte> bytes() const { return bytes_; }
  [[nodiscard]] TensorView view() const { return {bytes_.data(), dtype_, shape_}; }

  /// The elements. Throws InvalidArgument if `T` is not the tensor's type.
  template <typename T>
  [[nodiscard]] std::span<T> values() {
    require(dtype_of<T>());
    return {reinterpret_cast<T*>(bytes_.data()), bytes_.size() / sizeof(T)};
  }
  template <typename T>
  [[nodiscard]] std::span<const T> values() const {
    require(dtype_of<T>());
    return {reinterpret_cast<const T*>(bytes_.data()), bytes_.size() / sizeof(T)};
  }

 private:
  void require(DType dtype) const;

  DType dtype_ = DType::float32;
  Shape shape_{0};
  std::vector<std::byte> bytes_;
};

/// A float32 copy of a tensor of any type.
[[nodiscard]] Tensor to_float32(const TensorView& view);

using TensorMap = std::map<std::string, Tensor>;

/// A model's inputs and targets by name. Each view's first dimension counts the rows.
using Batch = std::map<std::string, TensorView>;

/// Views of all the tensors, valid while they live.
[[nodiscard]] Batch views_of(const TensorMap& tensors);

/// One named entry of a batch.
struct Field {
  std::string name{};
  DType dtype = DType::float32;
  Shape shape{};  ///< Of one row.
};

/// The type of activations and of convolution and matrix arithmetic. Master weights, gradients,
/// optimizer state and statistics are fp32 in all three; `fp32` never uses TF32.
enum class Precision : std::uint8_t { fp32, tf32, bf16 };

[[nodiscard]] std::string to_string(Precision precision);

}  // namespace millrace
