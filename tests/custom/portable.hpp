#pragma once

// One body for the CPU and the simulated GPU. There every access is seen, so a pass that the
// program orders wrongly, or gives a dead tensor, fails the test.

#include <array>
#include <stdexcept>

#include <millrace/layer.hpp>

#include "core/float16.hpp"

#ifdef MILLRACE_SIMULATED
#include "kernels/cuda/platform.cuh"
#endif

namespace millrace::test {

template <typename T>
T load_from(const T* address, [[maybe_unused]] bool gpu) {
#ifdef MILLRACE_SIMULATED
  if (gpu) {
    return cuda::kernels::load_global(address);
  }
#endif
  return *address;
}

template <typename T>
void store_to(T* address, const T& value, [[maybe_unused]] bool gpu) {
#ifdef MILLRACE_SIMULATED
  if (gpu) {
    return cuda::kernels::store_global(address, value);
  }
#endif
  *address = value;
}

template <typename Item>
void for_each_item([[maybe_unused]] const PassContext& pass, std::int64_t count, Item item) {
#ifdef MILLRACE_SIMULATED
  if (pass.gpu >= 0) {
    void (*kernel)(Item) = [](Item own) { own(std::int64_t{blockIdx.x}); };
    const cudaError_t status =
        cuda::kernels::launch(kernel, dim3(static_cast<unsigned>(count)), 1, pass.stream, item);
    if (status != cudaSuccess) {
      throw std::runtime_error(cudaGetErrorName(status));
    }
    return;
  }
#endif
  for (std::int64_t i = 0; i < count; ++i) {
    item(i);
  }
}

/// An operand of float32 or bfloat16.
class Array {
 public:
  template <typename Void>
  Array(const PassContext& pass, const Operand<Void>& operand)
      : data_(const_cast<void*>(static_cast<const void*>(operand.data))),
        narrow_(operand.dtype == DType::bfloat16),
        gpu_(pass.gpu >= 0) {}

  [[nodiscard]] bool is_present() const { return data_ != nullptr; }

  float operator[](std::int64_t i) const {
    return narrow_ ? core::from_bfloat16(load_from(static_cast<std::uint16_t*>(data_) + i, gpu_))
                   : load_from(static_cast<float*>(data_) + i, gpu_);
  }

  void set(std::int64_t i, float value) const {
    narrow_ ? store_to(static_cast<std::uint16_t*>(data_) + i, core::to_bfloat16(value), gpu_)
            : store_to(static_cast<float*>(data_) + i, value, gpu_);
  }

 private:
  void* data_;
  bool narrow_;
  bool gpu_;
};

/// A random number for each element of the output.
class Draws {
 public:
  Draws() = default;
  explicit Draws(const LayerPass& pass)
      : random_(pass.random()), width_(pass.output.count / pass.rows), gpu_(pass.gpu >= 0) {}

  [[nodiscard]] bool is_present() const { return width_ > 0; }

  [[nodiscard]] float uniform(std::int64_t i) const {
    const std::array position{load_from(random_.position, gpu_),
                              load_from(random_.position + 1, gpu_)};
    return Random{position.data(), random_.layer}.uniform(i / width_, i % width_);
  }

 private:
  Random random_;
  std::int64_t width_ = 0;
  bool gpu_ = false;
};

}  // namespace millrace::test
