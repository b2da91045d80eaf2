#pragma once

// Neighbouring elements that move in one memory access.

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/cuda/launchers.hpp"
#include "kernels/cuda/platform.cuh"

namespace millrace::cuda::kernels {

template <typename To, typename From>
__device__ __forceinline__ To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(To));
  return to;
}

/// N elements of type float, __nv_bfloat16 or std::uint8_t. They are held as whole words and
/// decoded only when used, so that a load is one instruction and nothing waits for it early.
template <typename T, int N>
struct alignas(sizeof(T) * N) Pack {
  static constexpr int kWidth = N;
  static constexpr int kPerWord = N == 1 ? 1 : 4 / sizeof(T);
  using Element = T;
  using Value = std::conditional_t<sizeof(T) == 1, int, float>;
  using Word = std::conditional_t<sizeof(T) * N == 1, std::uint8_t,
                                  std::conditional_t<sizeof(T) * N == 2, std::uint16_t, unsigned>>;
  /// nvcc keeps an access to one of its own vector types whole, but may split that of a struct.
  using Access = std::conditional_t<sizeof(T) * N == 16, uint4,
                                    std::conditional_t<sizeof(T) * N == 8, uint2, Word>>;

  Word words[N / kPerWord];

  __device__ __forceinline__ Value operator[](int i) const {
    const unsigned word = words[i / kPerWord];
    if constexpr (sizeof(T) == 1) {
      return static_cast<int>((word >> (8 * (i % kPerWord))) & 0xFFU);
    } else if constexpr (sizeof(T) == 2) {
      return bits_as<float>(i % kPerWord == 0 ? word << 16U : word & 0xFFFF0000U);
    } else {
      return bits_as<float>(word);
    }
  }

  /// Rounds value(0), value(1)... to the element type. Calls `value` once for each, in that order.
  template <typename Function>
  static __device__ __forceinline__ Pack generate(Function value) {
    Pack pack;
#pragma unroll
    for (int w = 0; w < N / kPerWord; ++w) {
      Value values[kPerWord];
#pragma unroll
      for (int i = 0; i < kPerWord; ++i) {
        values[i] = value(w * kPerWord + i);
      }
      pack.words[w] = encode(values);
    }
    return pack;
  }

  static __device__ __forceinline__ Word encode(const Value (&values)[kPerWord]) {
    if constexpr (sizeof(T) == 4) {
      return bits_as<Word>(values[0]);
    } else if constexpr (N == 1 && sizeof(T) == 2) {
      return bits_as<Word>(__float2bfloat16_rn(values[0]));
    } else if constexpr (sizeof(T) == 2) {
      return bits_as<Word>(__floats2bfloat162_rn(values[0], values[1]));
    } else if constexpr (N == 1) {
      return static_cast<Word>(values[0]);
    } else {
      return values[0] | values[1] << 8 | values[2] << 16 | static_cast<Word>(values[3]) << 24U;
    }
  }

  /// `offset` counts elements and is a multiple of N.
  static __device__ __forceinline__ Pack load(const void* base, std::int64_t offset) {
    return bits_as<Pack>(
        load_global(reinterpret_cast<const Access*>(static_cast<const T*>(base) + offset)));
  }

  /// Zeros if `base` is null.
  static __device__ __forceinline__ Pack load_optional(const void* base, std::int64_t offset) {
    return base != nullptr ? load(base, offset) : Pack{};
  }

  __device__ __forceinline__ void store(void* base, std::int64_t offset) const {
    store_global(reinterpret_cast<Access*>(static_cast<T*>(base) + offset), bits_as<Access>(*this));
  }
};

/// One element of a pack's type.
template <typename P>
using ScalarOf = Pack<typename P::Element, 1>;

/// One byte for each element of a pack.
template <typename P>
using BytesOf = Pack<std::uint8_t, P::kWidth>;

/// One fp32 parameter for each element of a pack.
template <typename P>
struct Floats {
  static constexpr int kEach = P::kWidth < 4 ? P::kWidth : 4;
  Pack<float, kEach> parts[P::kWidth / kEach];

  static __device__ __forceinline__ Floats load(const float* base, std::int64_t offset) {
    Floats floats;
#pragma unroll
    for (int part = 0; part < P::kWidth / kEach; ++part) {
      floats.parts[part] = Pack<float, kEach>::load(base, offset + part * kEach);
    }
    return floats;
  }

  __device__ __forceinline__ float operator[](int i) const {
    return parts[i / kEach][i % kEach];
  }
};

/// Both parts of a gradient, as loaded.
template <typename P>
struct TermPacks {
  P first;
  P second;

  static __device__ __forceinline__ TermPacks load(core::Terms terms, std::int64_t offset) {
    return {P::load(terms.first, offset), P::load_optional(terms.second, offset)};
  }

  __device__ __forceinline__ P total(core::Terms terms) const {
    if (terms.second == nullptr) {
      return first;
    }
    return P::generate([&](int i) { return first[i] + second[i]; });
  }
};

/// Keeps a NaN, which fmaxf would drop.
__device__ __forceinline__ float rectify(float value) {
  return value < 0.0F ? 0.0F : value;
}

/// Calls `function` with a 16-byte pack of the activation type.
template <typename Function>
cudaError_t with_wide_pack(const Queue& queue, Function function) {
  return queue.dtype == DType::bfloat16 ? function(Pack<__nv_bfloat16, 8>{})
                                        : function(Pack<float, 4>{});
}

/// Likewise, but with a single element unless `run` elements are a whole number of wide packs.
template <typename Function>
cudaError_t with_pack(const Queue& queue, std::int64_t run, Function function) {
  return with_wide_pack(queue, [&]<typename P>(P wide) {
    return run % P::kWidth == 0 ? function(wide) : function(ScalarOf<P>{});
  });
}

}  // namespace millrace::cuda::kernels
