// The operands on which engines and variants are checked and timed, and the checks. They run
// only at start-up, with the mapping of elementwise.cuh and one element at a time.

#include "core/random.hpp"
#include "kernels/cuda/elementwise.cuh"

namespace millrace::cuda::kernels {
namespace {

__device__ float element_of(const Separable& tensor, std::int64_t offset) {
  auto rest = static_cast<unsigned>(offset);
  float value = tensor.scale;
#pragma unroll
  for (int axis = 3; axis >= 0; --axis) {
    value *= load_global(tensor.factors[axis] + rest % tensor.sizes[axis]);
    rest /= tensor.sizes[axis];
  }
  return tensor.relu ? rectify(value + tensor.shift) : value + tensor.shift;
}

/// Writes y once.
struct FillSeparable {
  Separable tensor;
  void* y;

  template <typename P>
  __device__ float load(std::int64_t offset) const {
    return element_of(tensor, offset);
  }
  template <typename P>
  __device__ void finish(std::int64_t offset, float value) const {
    P::generate([&](int /*i*/) { return value; }).store(y, offset);
  }
};

/// Writes y once.
struct FillNoise {
  void* y;

  template <typename P>
  __device__ float load(std::int64_t offset) const {
    return 2 * core::random_uniform(0, static_cast<std::uint64_t>(offset)) - 1;
  }
  template <typename P>
  __device__ void finish(std::int64_t offset, float value) const {
    P::generate([&](int /*i*/) { return value; }).store(y, offset);
  }
};

/// Reads y once. Threads that find a mismatch all store the same value.
struct FindMismatch {
  Separable expected;
  const void* y;
  float tolerance;
  std::int32_t* found;

  template <typename P>
  __device__ float load(std::int64_t offset) const {
    return P::load(y, offset)[0] - element_of(expected, offset);
  }
  template <typename P>
  __device__ void finish(std::int64_t /*offset*/, float error) const {
    if (!(fabsf(error) <= tolerance)) {
      store_global(found, 1);
    }
  }
};

/// Reads both tensors once.
struct FindDifference {
  const std::uint32_t* first;
  const std::uint32_t* second;
  std::int32_t* found;

  template <typename P>
  __device__ bool load(std::int64_t offset) const {
    return load_global(first + offset) != load_global(second + offset);
  }
  template <typename P>
  __device__ void finish(std::int64_t /*offset*/, bool differs) const {
    if (differs) {
      store_global(found, 1);
    }
  }
};

template <typename Operation>
cudaError_t launch_scalars(const Queue& queue, std::int64_t count, const Operation& operation) {
  return with_wide_pack(queue, [&]<typename P>(P) {
    return launch_elementwise<ScalarOf<P>>(queue, count, operation);
  });
}

}  // namespace

cudaError_t fill_separable(const Queue& queue, const Separable& tensor, void* y) {
  return launch_scalars(queue, tensor.elements(), FillSeparable{tensor, y});
}

cudaError_t fill_noise(const Queue& queue, std::int64_t count, void* y) {
  return launch_scalars(queue, count, FillNoise{y});
}

cudaError_t find_difference(const Queue& queue, std::int64_t words, const void* first,
                            const void* second, std::int32_t* found) {
  return launch_elementwise<Pack<float, 1>>(
      queue, words,
      FindDifference{static_cast<const std::uint32_t*>(first),
                     static_cast<const std::uint32_t*>(second), found});
}

cudaError_t find_mismatch(const Queue& queue, const Separable& expected, const void* y,
                          float tolerance, std::int32_t* found) {
  return launch_scalars(queue, expected.elements(), FindMismatch{expected, y, tolerance, found});
}

}  // namespace millrace::cuda::kernels
